"""Optional normalization of label text, so that the training targets have one spelling for each word."""

import unicodedata
from dataclasses import replace
from functools import cache

import regex
from opencc import OpenCC

from asr_ft.config.schema import TextNormalizationConfig
from asr_ft.data.recording import Recording

# Full-width letters, digits and spaces, and half-width kana. Chinese punctuation is correctly full-width.
_WIDTH_VARIANT_PATTERN = regex.compile(r"[０-９Ａ-Ｚａ-ｚｦ-ﾟ\u3000]+")
# Control and format characters, except ZWNJ and ZWJ, which Persian and Indic orthography requires.
_CONTROL_CHARACTER_PATTERN = regex.compile(r"(?![\u200c\u200d\s])[\p{Cc}\p{Cf}]")
_OPENCC_CONFIGS = {"simplified": "t2s", "traditional": "s2t"}


def normalize_recording(recording: Recording, config: TextNormalizationConfig) -> Recording:
    return replace(
        recording,
        segments=tuple(replace(segment, text=normalize_label(segment.text, config)) for segment in recording.segments),
        context=tuple(normalize_label(term, config) for term in recording.context),
    )


def normalize_label(text: str, config: TextNormalizationConfig) -> str:
    if config.control:
        text = " ".join(_CONTROL_CHARACTER_PATTERN.sub("", text).split())
    if config.width:
        text = _WIDTH_VARIANT_PATTERN.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    if config.script:
        text = convert_chinese_script(text, config.script)
    if config.case:
        text = text.lower() if config.case == "lower" else text.upper()
    return text


def convert_chinese_script(text: str, script: str) -> str:
    """Convert the Chinese characters of `text` to `script`, which is `simplified` or `traditional`."""
    return text if text.isascii() else _get_converter(script).convert(text)


@cache
def _get_converter(script: str) -> OpenCC:
    return OpenCC(_OPENCC_CONFIGS[script])
