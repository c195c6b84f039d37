"""Train a language that has no language token under the token that language detection finds most probable for it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from rapidfuzz.distance import DamerauLevenshtein
from rapidfuzz.process import extractOne
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from asr_ft.data.corpus import Corpus
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError
from asr_ft.models.base import ModelSpec
from asr_ft.models.protocols import validate_language

log = logging.getLogger(__name__)

DETECTION_SAMPLE_COUNT = 32
# Shorter values are language codes, many of which differ by one letter.
MIN_LANGUAGE_NAME_LENGTH = 5
# A name of at least this length counts as misspelled at an edit distance of 2, and a shorter name at 1.
LONG_LANGUAGE_NAME_LENGTH = 8


@dataclass(frozen=True)
class LanguageFallbacks:
    fallback_by_language: dict[str, str]
    """Maps each language without a token to the supported language that replaces it."""
    default_language: str | None
    """The value of `model.language`, which applies to recordings without a language."""

    def apply_to_recordings(self, recordings: Sequence[Recording]) -> list[Recording]:
        updated_recordings = []
        for recording in recordings:
            fallback = self.fallback_by_language.get(recording.language or self.default_language or "")
            updated_recordings.append(replace(recording, language=fallback) if fallback else recording)
        return updated_recordings

    def apply_to_corpus(self, corpus: Corpus) -> Corpus:
        return replace(
            corpus,
            train=self.apply_to_recordings(corpus.train),
            held_out=self.apply_to_recordings(corpus.held_out),
            unaugmented_held_out=self.apply_to_recordings(corpus.unaugmented_held_out),
            out_of_domain=self.apply_to_recordings(corpus.out_of_domain),
        )


def resolve_language_fallbacks(
    spec: ModelSpec,
    corpus: Corpus,
    stored_fallbacks: Mapping[str, str],
    detect_language: Callable[[Sequence[Recording]], str],
) -> LanguageFallbacks:
    """Extend `stored_fallbacks` to every language of `corpus` that `spec` has no token for.

    `detect_language` is called once for each new language, with a sample of its recordings.
    """
    default_language = spec.model_config.language
    recordings_by_language: dict[str, list[Recording]] = {}
    for recording in _list_recordings(corpus):
        if language := recording.language or default_language:
            recordings_by_language.setdefault(language, []).append(recording)

    fallbacks = dict(stored_fallbacks)
    for language, recordings in sorted(recordings_by_language.items()):
        if language in fallbacks or _is_language_supported(spec, language):
            continue
        stride = 1 + len(recordings) // DETECTION_SAMPLE_COUNT
        fallbacks[language] = detect_language(recordings[::stride])
        message = "The model has no token for %s, so it is trained under %s, the closest detected language."
        log.warning(message, language, fallbacks[language])
    return LanguageFallbacks(fallbacks, default_language)


def reject_misspelled_languages(spec: ModelSpec, corpus: Corpus, accepted_languages: set[str]) -> None:
    """Raise UserError for a language at a small edit distance from a known name, except `accepted_languages`."""
    default_language = spec.model_config.language
    languages = {default_language, *(recording.language for recording in _list_recordings(corpus))}
    for language in sorted(filter(None, languages - accepted_languages)):
        if name := _find_similar_language_name(language):
            key = "model.language" if language == default_language else "language"
            raise UserError(
                f"{key}={language} is unknown. Did you mean {name.title()}? "
                "If it is a different language, specify its three-letter ISO 639-3 code."
            )


def _list_recordings(corpus: Corpus) -> list[Recording]:
    return corpus.train + corpus.held_out + corpus.out_of_domain


def _is_language_supported(spec: ModelSpec, language: str) -> bool:
    try:
        validate_language(spec, language)
    except UserError:
        return False
    return True


def _find_similar_language_name(language: str) -> str | None:
    name = language.lower()
    if len(name) < MIN_LANGUAGE_NAME_LENGTH or name in TO_LANGUAGE_CODE:
        return None
    max_distance = 2 if len(name) >= LONG_LANGUAGE_NAME_LENGTH else 1
    match = extractOne(name, list(TO_LANGUAGE_CODE), scorer=DamerauLevenshtein.distance, score_cutoff=max_distance)
    return match[0] if match else None
