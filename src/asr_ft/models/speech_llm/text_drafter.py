"""Predict the text of a speech LLM's segments from a draft transcript, the hotwords and the earlier output."""

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter

from asr_ft.data.recording import Segment
from asr_ft.models.speech_llm.draft_tokens import HitRate, Prediction
from asr_ft.models.speech_llm.draft_transcript import SENTENCE_END_PATTERN, TranscriptPredictor
from asr_ft.models.tokenization import PlainTextTokenizer
from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN
from asr_ft.text.terms import split_context

# The prior probability that a token follows an n-gram again, by n. Longer n-grams are looked up first.
OUTPUT_NGRAM_PRIORS = {3: 0.5, 2: 0.3, 1: 0.15}
HOTWORD_NGRAM_PRIORS = {3: 0.95, 2: 0.9, 1: 0.7}
# The lowest prior for a token that continues a word.
WORD_COMPLETION_PRIOR = 0.6
# The speaking rate in UTF-8 bytes is similar across languages: 15 English letters, or 5 Chinese characters.
BYTES_PER_S = 15
BYTES_PER_TOKEN = 5
# The shape parameter of the log-logistic distribution of a segment's length around its expected length.
LENGTH_DISTRIBUTION_SHAPE = 3
_SEGMENT_START_TOKENS = ("",) * max(OUTPUT_NGRAM_PRIORS)


class _NgramPredictor:
    """Predicts the token that followed the most recent occurrence of the longest matching n-gram."""

    def __init__(self, priors: dict[int, float]) -> None:
        self._lengths = tuple(priors)
        self._hit_rates = {length: HitRate(prior) for length, prior in priors.items()}
        self._word_hit_rates = {length: HitRate(max(prior, WORD_COMPLETION_PRIOR)) for length, prior in priors.items()}
        self._next_tokens: dict[tuple[str, ...], str] = {}

    def add_ngrams(self, previous_tokens: tuple[str, ...], token: str) -> None:
        for length in self._lengths:
            self._next_tokens[previous_tokens[-length:]] = token

    def record_outcome(self, previous_tokens: tuple[str, ...], token: str) -> None:
        if match := self._find_match(previous_tokens):
            predicted_token, hit_rate = match
            hit_rate.record_outcome(predicted_token == token)

    def predict_continuation(self, previous_tokens: tuple[str, ...]) -> Iterator[Prediction]:
        """Yield one prediction per token. The iterator is infinite if the n-grams form a cycle."""
        while match := self._find_match(previous_tokens):
            token, hit_rate = match
            yield Prediction(token, hit_rate.probability)
            previous_tokens = (*previous_tokens[1:], token)

    def _find_match(self, previous_tokens: tuple[str, ...]) -> tuple[str, HitRate] | None:
        for length in self._lengths:
            if token := self._next_tokens.get(previous_tokens[-length:]):
                is_inside_word = token[0].isalpha() and previous_tokens[-1][-1:].isalpha()
                return token, (self._word_hit_rates if is_inside_word else self._hit_rates)[length]
        return None


def _index_hotwords(tokenizer: PlainTextTokenizer, context: Sequence[str]) -> _NgramPredictor:
    """Return a predictor of each hotword's later tokens from its first, with and without a leading space."""
    predictor = _NgramPredictor(HOTWORD_NGRAM_PRIORS)
    terms, _ = split_context(context)
    # An n-gram that several terms share predicts the first of them.
    for term in reversed(terms):
        for text in (term, f" {term}"):
            # Byte tokens of one character have the same offset, and count as one token here.
            offsets = list(dict.fromkeys(tokenizer.get_token_offsets(text)))
            tokens = [text[start:end] for start, end in zip(offsets, [*offsets[1:], None], strict=False)]
            for index in range(1, len(tokens)):
                predictor.add_ngrams(tuple(tokens[:index]), tokens[index])
    return predictor


class TextDrafter:
    """Receives the text of each generated segment token by token, and predicts how it continues.

    `draft_segments` is a small recognizer's transcript of the same audio, and may be empty. A format without
    segments is one segment from 0 to the duration. Every method takes constant time.
    """

    def __init__(
        self, tokenizer: PlainTextTokenizer, context: Sequence[str], draft_segments: Sequence[Segment]
    ) -> None:
        self._transcript = TranscriptPredictor(draft_segments)
        self._hotwords = _index_hotwords(tokenizer, context)
        self._output_ngrams = _NgramPredictor(OUTPUT_NGRAM_PRIORS)
        self._recent_tokens = _SEGMENT_START_TOKENS
        self._byte_count = 0
        self._expected_byte_count = 0.0
        self._punctuated_end_rate = HitRate(0.8)

    def start_segment(self, start_s: float, end_s: float) -> None:
        self._transcript.start_segment(start_s, end_s)
        self._recent_tokens = _SEGMENT_START_TOKENS
        self._byte_count = 0
        self._expected_byte_count = max(BYTES_PER_S * (end_s - start_s), 1)

    def append_text(self, token_text: str) -> None:
        """Append the non-empty text of one token to the current segment."""
        self._transcript.append_text(token_text)
        self._hotwords.record_outcome(self._recent_tokens, token_text)
        self._output_ngrams.record_outcome(self._recent_tokens, token_text)
        self._output_ngrams.add_ngrams(self._recent_tokens, token_text)
        self._recent_tokens = (*self._recent_tokens[1:], token_text)
        self._byte_count += len(token_text.encode())

    def end_segment(self) -> None:
        self._transcript.append_text(" ")
        self._punctuated_end_rate.record_outcome(not self._recent_tokens[-1][-1:].isalnum())

    def predict_segment(self, start_s: float, end_s: float) -> Iterator[Prediction]:
        """Predict the text of the next segment, before `start_segment` is called for it."""
        return self._transcript.predict_segment(start_s, end_s)

    def predict_continuations(self) -> list[Iterator[Prediction]]:
        """Return alternative continuations of the current segment, the most probable first. They can be infinite."""
        segment_end = self._predict_segment_end()
        candidates: list[tuple[float, Iterator[Prediction]]] = [(segment_end.probability, iter([segment_end]))]
        for predictions in (
            self._transcript.predict_continuation(),
            self._hotwords.predict_continuation(self._recent_tokens),
            self._output_ngrams.predict_continuation(self._recent_tokens),
        ):
            if first := next(predictions, None):
                # More words are possible only if the segment does not end.
                probability = first.probability * (1 if first.is_segment_end else 1 - segment_end.probability)
                candidates.append((probability, chain([first], predictions)))
        candidates.sort(key=itemgetter(0), reverse=True)
        return [predictions for _, predictions in candidates]

    def _predict_segment_end(self) -> Prediction:
        """Predict that the segment ends now, with the hazard rate of its length given its duration."""
        last_character = self._recent_tokens[-1][-1:]
        min_length = max(self._byte_count - BYTES_PER_TOKEN / 2, 0)
        probability = 1 - self._compute_survival(min_length + BYTES_PER_TOKEN) / self._compute_survival(min_length)
        punctuated_probability = self._punctuated_end_rate.probability
        if SENTENCE_END_PATTERN.match(last_character):
            return Prediction("", probability, is_segment_end=True)
        if not last_character.isalnum():
            return Prediction("", 0, is_segment_end=True)
        if punctuated_probability < 0.5:
            return Prediction("", probability * (1 - punctuated_probability), is_segment_end=True)
        punctuation = "。" if UNSPACED_SCRIPT_PATTERN.match(last_character) else "."
        return Prediction(punctuation, probability * punctuated_probability, is_segment_end=True)

    def _compute_survival(self, byte_count: float) -> float:
        """Return the probability that the current segment is longer than `byte_count`."""
        return 1 / (1 + (byte_count / self._expected_byte_count) ** LENGTH_DISTRIBUTION_SHAPE)
