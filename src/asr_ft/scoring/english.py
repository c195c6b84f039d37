"""English normalization: Whisper's contraction table and number parser, without the rules that delete words."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any

import regex

from asr_ft.runtime.compat import import_whisper_english_normalizer
from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN

_DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SYMBOL_WORDS = {"%": "percent", "&": "and", "+": "plus", "@": "at", "°": "degrees"}
_CURRENCY_WORDS = {"$": "dollars", "€": "euros", "£": "pounds", "¢": "cents"}
_SYMBOL_PATTERN = re.compile(f"[{''.join(_SYMBOL_WORDS)}]")
_FILLER_PATTERN = re.compile(r"\b(?:hmm|(?<!\d )mm|mhm|mmm|uh|um)\b")
_LATIN_WORD_PATTERN = regex.compile(r"[\p{Latin}\u0300-\u036f]+")
_UNSPACED_RUN_PATTERN = re.compile(f"{UNSPACED_SCRIPT_PATTERN.pattern}+")
_PUNCTUATION_PATTERN = regex.compile(r"(?![$€£¢]\d|(?<=\d)\.\d)[\p{P}\p{S}\p{Cc}]")
_DIGIT_PATTERN = re.compile(r"\d")
# Applied in order to text with digits, so that each written form matches the parser's result for the spoken form.
_DIGIT_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d),(?=\d{3}(?!\d))", ""),
        (r"(?<![\w.])\.(?=\d)", "0."),
        (r"(?<![^\s(])[-−](?=[$€£]?\d)", "minus "),
        (r"(?<![\d:])0?(\d{1,2}):(?:00|([0-5]\d))(?![\d:])", r"\1\2"),
        (r"(?<![\d-])(?:\(?(\d{3})\)?[ -])?(\d{3})-(\d{4})(?![\d-])", r"\1\2\3"),
        (r"(?<=[a-z])(?=[$€£]?\d)|(?<=\d)(?!(?:st|nd|rd|th|s)\b)(?=[a-z])", " "),
        (r"(?<=\d)'s\b", "s"),
    )
]
_TRAILING_CURRENCY_PATTERN = re.compile(r"(?<=\d) ?([$€£¢])(?!\d)")
# Digit strings that are read one digit at a time: `007` and `1 2 3`.
_DIGIT_SEQUENCE_PATTERN = re.compile(r"(?<!\S)(?:0\d+|\d(?: \d){2,})(?!\S)")
# In `one hundred and two hundred`, `and` separates two numbers.
_NUMBER_PAIR_PATTERN = re.compile(r"\b(hundred|thousand|million|billion) and (?=(?:\w+ ){1,2}\1\b)")
# Whisper's parser writes 1 as `one`, even in `$1` and `1.5`.
_EMBEDDED_ONE_PATTERN = re.compile(r"(?<=[$€£¢.])one|one(?=[.%])")
_DECIMAL_PATTERN = re.compile(r"(?<![\d.])(\d*)\.(\d*?)0*(?![\d.])")


def normalize_english_words(text: str) -> str:
    """Expand contractions and spoken symbols in case-folded text, and remove fillers, accents and punctuation."""
    if not text.isascii():
        text = _LATIN_WORD_PATTERN.sub(lambda match: _strip_diacritics(match[0]), text.replace("’", "'"))
        text = _UNSPACED_RUN_PATTERN.sub(r" \g<0> ", text)
    if _DIGIT_PATTERN.search(text):
        for pattern, replacement in _DIGIT_RULES:
            text = pattern.sub(replacement, text)
        text = _TRAILING_CURRENCY_PATTERN.sub(lambda match: f" {_CURRENCY_WORDS[match[1]]} ", text)
    text = _SYMBOL_PATTERN.sub(lambda match: f" {_SYMBOL_WORDS[match[0]]} ", text)
    text = " ".join(_FILLER_PATTERN.sub("", text).split()).replace(" '", "'")
    contraction_pattern, expansions = _compile_contractions()
    text = contraction_pattern.sub(lambda match: expansions[match[0]], text)
    return " ".join(_PUNCTUATION_PATTERN.sub(" ", text).split())


def normalize_english_numbers(text: str) -> str:
    """Write the numbers in a result of `normalize_english_words` as digits."""
    text = _DIGIT_SEQUENCE_PATTERN.sub(lambda match: _spell_digits(match[0]), text)
    text = _NUMBER_PAIR_PATTERN.sub(r"\1  and ", text)
    return " ".join(_compile_number_phrase().sub(lambda match: _parse_number_phrase(match[0]), text).split())


def _spell_digits(text: str) -> str:
    return " ".join(_DIGIT_WORDS[int(digit)] for digit in _DIGIT_PATTERN.findall(text))


def _parse_number_phrase(phrase: str) -> str:
    # The sign stays a word: the parser has one prefix for a number, and would overwrite it with a currency.
    if phrase.startswith("negative "):
        return f"minus {_parse_number_phrase(phrase.removeprefix('negative '))}"
    digits = _EMBEDDED_ONE_PATTERN.sub("1", _create_number_parser()(phrase.removeprefix("a ")))
    return _DECIMAL_PATTERN.sub(lambda match: f"{match[1] or 0}.{match[2]}".rstrip("."), digits)


@cache
def _compile_number_phrase() -> re.Pattern[str]:
    """Match the phrases that are safe to parse. In others the parser drops words, as in `the point and`."""
    parser = _create_number_parser()
    digit = _build_alternation([*_DIGIT_WORDS, "oh"])
    multiplier = _build_alternation(parser.multipliers)
    numeral = r"\d+(?:\.\d+)?"
    suffixed_words = [*parser.ones_suffixed, *parser.tens_suffixed, *parser.multipliers_suffixed]
    number_word = _build_alternation([*parser.ones, *parser.tens, *parser.multipliers, *suffixed_words, "zero"])
    fraction = rf"point (?:{_build_alternation(parser.decimals)}|\d+)"
    part = rf"(?:{fraction}|(?:double|triple) {digit}|{number_word}|[$€£¢]?{numeral})(?!\S)"
    first_part = rf"(?:a(?= {multiplier}(?!\S))|oh(?=(?: {digit}){{2}}(?!\S))|{part})"
    next_part = rf" (?:and a half(?!\S)|oh(?!\S)|(?:and )?{part})"
    unit = rf"(?: (?:{_build_alternation(parser.following_prefixers)}|percent|per cent)(?!\S))?"
    return re.compile(rf"(?<!\S)(?:negative )?{first_part}{unit}(?:{next_part}{unit})*")


def _build_alternation(words: Iterable[str]) -> str:
    return f"(?:{'|'.join(sorted(words))})"


@cache
def _compile_contractions() -> tuple[re.Pattern[str], dict[str, str]]:
    """Return Whisper's contraction patterns as one alternation, and the expansion of each match."""
    upstream_replacers = import_whisper_english_normalizer().EnglishTextNormalizer({}).replacers
    replacers = {r"\bo'clock\b": "oclock", r"\bo\b": "oh"} | upstream_replacers
    word_patterns = [pattern.removeprefix(r"\b") for pattern in replacers if pattern.startswith(r"\b")]
    suffix_patterns = [pattern for pattern in replacers if not pattern.startswith(r"\b")]
    expansions = {pattern.replace(r"\b", ""): expansion for pattern, expansion in replacers.items()}
    return re.compile(rf"\b(?:{'|'.join(word_patterns)})|{'|'.join(suffix_patterns)}"), expansions


def _strip_diacritics(word: str) -> str:
    if word.isascii():
        return word
    replacements = import_whisper_english_normalizer().ADDITIONAL_DIACRITICS | {"ı": "i"}
    letters = (letter for letter in unicodedata.normalize("NFD", word) if not unicodedata.combining(letter))
    return "".join(replacements.get(letter, letter) for letter in letters)


@cache
def _create_number_parser() -> Any:
    return import_whisper_english_normalizer().EnglishNumberNormalizer()
