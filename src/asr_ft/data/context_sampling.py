"""Sample hotword lists to train contextual biasing.

Each training sample gets a new list of positive terms, which occur in its transcript, and distractors, which do not.
The model thus learns to copy a term from the list only if the audio contains it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from rapidfuzz import fuzz, process

from asr_ft.config.schema import HotwordSamplingConfig
from asr_ft.data.recording import Recording
from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN
from asr_ft.text.terms import compile_term_pattern, contains_term, find_rare_words, split_context, tokenize_words

# The separators that users type, sampled uniformly, so the most common one is repeated. None means one term per line.
SEPARATORS = (", ", ", ", ", ", None, ",", "; ")
UNSPACED_SEPARATORS = ("、", "，", ", ", None, " ")
# A long recording has more rare words than a user would list.
MAX_MINED_TERMS = 30
# A hard negative is one of a word's NEIGHBOR_COUNT nearest neighbors among at most MAX_CANDIDATES terms.
NEIGHBOR_COUNT = 5
MAX_CANDIDATES = 2000
# Substitutions that approximately preserve the pronunciation, as pairs of a pattern and its replacement.
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"([b-df-hj-np-tv-z])\1", r"\1"), (r"(?<=[aeiou])([dflmnprstz])(?=[aeiouy]|$)", r"\1\1"),
        ("ck", "k"), ("c(?=[aoulr])", "k"), ("(?<!c)k", "c"), ("c(?=[ei])", "s"), ("ph", "f"), ("f", "ph"), ("x", "ks"),
        ("(?<=.)y$", "ie"), ("(?<=.)y", "i"), ("(?<=.)i", "y"), ("ee", "ea"), ("ea", "ee"), ("oo", "u"), ("ou", "ow"),
        ("ai", "ay"), ("er", "ur"), ("er$", "ar"), ("or", "our"), ("(?<=[aeiou])s", "z"), ("z", "s"), ("j", "g"),
        ("(?<=[ao])$", "h"), ("(?<=[dklmnpt])$", "e"), ("(?<=..)e$", ""), ("^w(?!h)", "wh"),
        ("(?<=.)[ae](?=[ln]$)", "o"),
    )
]  # fmt: skip

type WindowPredicate = Callable[[Recording], bool]


@dataclass(frozen=True)
class ContextSampler:
    """Replaces the context of a training window with a randomly sampled one."""

    config: HotwordSamplingConfig
    rare_words: frozenset[str]
    """The lowercase words that are used as positive terms for a recording whose label lists no hotwords."""
    terms_by_script: dict[bool, list[str]]
    """All terms of the corpus, keyed by whether their script is unspaced."""

    @classmethod
    def from_corpus(cls, recordings: Sequence[Recording], config: HotwordSamplingConfig) -> ContextSampler:
        term_lists = [split_context(recording.context)[0] for recording in recordings]
        terms = {term for term_list in term_lists for term in term_list}
        rare_words: set[str] = set()
        if config.mine and not all(term_lists):
            rare_words = find_rare_words(recording.text for recording in recordings)
            for recording in recordings:
                terms.update(word for word in tokenize_words(recording.text) if word.lower() in rare_words)
        terms_by_script: dict[bool, list[str]] = {False: [], True: []}
        for term in sorted(terms):
            terms_by_script[_has_unspaced_script(term)].append(term)
        return cls(config, frozenset(rare_words), terms_by_script)

    def __call__(self, window: Recording, rng: np.random.Generator, can_fit_context: WindowPredicate) -> Recording:
        """Return `window` with a sampled context that is empty or satisfies `can_fit_context`.

        A context that is too long is truncated: distractors first, then background sentences, then positive terms.
        """
        text = window.text
        label_terms, sentences = split_context(window.context)
        mode_random_value = rng.random()
        if mode_random_value < self.config.no_list:
            return replace(window, context=())
        if label_terms:
            reference_terms = [term for term in label_terms if contains_term(term, text)]
        else:
            reference_terms = self._sample_rare_words(text, rng)
        positive_terms = []
        if mode_random_value >= self.config.no_list + self.config.only_distractors:
            positive_terms = [term for term in reference_terms if rng.random() >= self.config.drop]
        for index, term in enumerate(positive_terms):
            if rng.random() < self.config.respell:
                window, positive_terms[index] = _respell_in_transcript(window, term, rng)
        distractors = self._sample_distractors([term for term in label_terms if term not in reference_terms], text, rng)
        separators = UNSPACED_SEPARATORS if _has_unspaced_script(text) else SEPARATORS
        separator = separators[rng.integers(len(separators))]
        while True:
            terms = _shuffle_terms(positive_terms + distractors, rng)
            lines = [separator.join(terms)] if separator and terms else terms
            sampled_window = replace(window, context=(*lines, *sentences))
            if not sampled_window.context or can_fit_context(sampled_window):
                return sampled_window
            items_to_truncate = distractors or sentences or positive_terms
            del items_to_truncate[len(items_to_truncate) * 2 // 3 :]

    def _sample_rare_words(self, text: str, rng: np.random.Generator) -> list[str]:
        words_by_lowercase = {word.lower(): word for word in tokenize_words(text) if word.lower() in self.rare_words}
        return _shuffle_terms(list(words_by_lowercase.values()), rng)[:MAX_MINED_TERMS]

    def _sample_distractors(self, label_distractors: list[str], text: str, rng: np.random.Generator) -> list[str]:
        """Return a random number of distinct terms that do not occur in `text`.

        `label_distractors` are the terms of the window's label that `text` lacks. They have priority, because they
        are the closest to what a user would list. Hard negatives and random terms of the corpus follow.
        """
        distractor_count = int(rng.integers(self.config.most_distractors + 1))
        is_unspaced = _has_unspaced_script(text) if text else rng.random() < 0.5
        corpus_terms = self.terms_by_script[is_unspaced] or self.terms_by_script[not is_unspaced]
        distractors = _shuffle_terms(label_distractors, rng)[:distractor_count]
        random_terms = []
        if corpus_terms:
            indices = rng.integers(len(corpus_terms), size=distractor_count - len(distractors))
            random_terms = [corpus_terms[index] for index in indices]
        hard_negative_count = rng.binomial(len(random_terms), self.config.lookalikes)
        hard_negatives = _sample_hard_negatives(text, corpus_terms, hard_negative_count, rng)
        for term in hard_negatives + random_terms:
            if len(distractors) < distractor_count and not contains_term(term, text):
                # Distractors are respelled too, or else an unusual spelling would identify a positive term.
                distractors.append(_sample_respelling(term, rng) if rng.random() < self.config.respell else term)
        return list(dict.fromkeys(distractors))


def _has_unspaced_script(text: str) -> bool:
    return bool(UNSPACED_SCRIPT_PATTERN.search(text))


def _shuffle_terms(terms: Sequence[str], rng: np.random.Generator) -> list[str]:
    return [terms[index] for index in rng.permutation(len(terms)).tolist()]


def _sample_hard_negatives(text: str, terms: Sequence[str], term_count: int, rng: np.random.Generator) -> list[str]:
    """Return `term_count` of `terms` that are similar to words of `text`, and thus likely to cause false positives."""
    if not term_count or not (words := list(tokenize_words(text))):
        return []
    stride = 1 + len(terms) // MAX_CANDIDATES
    candidates = terms[int(rng.integers(stride)) :: stride]
    hard_negatives = []
    for word in rng.choice(words, term_count):
        neighbors = process.extract(word, candidates, scorer=fuzz.ratio, limit=NEIGHBOR_COUNT)
        neighbor, _, _ = neighbors[rng.integers(len(neighbors))]
        hard_negatives.append(neighbor)
    return hard_negatives


def _respell_in_transcript(window: Recording, term: str, rng: np.random.Generator) -> tuple[Recording, str]:
    """Replace `term` in the transcript of `window` with a sampled respelling, and return both.

    The model can predict a memorized term without the hotword list, but must copy a respelled one from it.
    """
    respelling = _sample_respelling(term, rng)
    if respelling == term:
        return window, term
    pattern = compile_term_pattern(term)
    segments = (replace(segment, text=pattern.sub(lambda _: respelling, segment.text)) for segment in window.segments)
    return replace(window, segments=tuple(segments)), respelling


def _sample_respelling(term: str, rng: np.random.Generator) -> str:
    """Apply one random substitution to `term`, or return it unchanged if none matches."""
    substitutions = [(match, replacement) for pattern, replacement in _RESPELLINGS for match in pattern.finditer(term)]
    if not substitutions:
        return term
    match, replacement = substitutions[rng.integers(len(substitutions))]
    return term[: match.start()] + match.expand(replacement) + term[match.end() :]
