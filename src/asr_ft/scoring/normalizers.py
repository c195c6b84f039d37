"""Text normalizers, which exclude case, character width, punctuation and number spelling from error counts."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import regex
from rapidfuzz.distance import Levenshtein

from asr_ft.data.text_normalization import convert_chinese_script
from asr_ft.scoring.chinese import NumberSpeller, spell_out_numbers
from asr_ft.scoring.english import normalize_english_numbers, normalize_english_words
from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN
from asr_ft.text.sound_tags import strip_annotations

_APOSTROPHE = regex.compile(r"(?<=\p{L})['’ʼ׳](?=\p{L})|(?<=\p{Hebrew})[\"״](?=\p{Hebrew})")
# Marks (\p{M}) are retained, since they are the vowels of Thai and Indic scripts.
_PUNCTUATION = regex.compile(r"[\p{P}\p{S}\p{Cc}]")
# Format characters, variation selectors, tatweel, and the optional diacritics: the vowel points of Hebrew,
# Arabic and Syriac, and Cyrillic stress accents.
_OPTIONAL_CHARACTER = regex.compile(
    r"[\p{Cf}\ufe00-\ufe0f\u0640]|(?=\p{Mn})[\u0591-\u074a\u08d3-\u08ff]|(?<=\p{Cyrillic})[\u0300\u0301]"
)
_NATIVE_DIGIT = re.compile(r"(?![0-9])\d")
_ARABIC_VARIANTS = str.maketrans("ٱ٫٬٪", "ا.,%")
_GROUPED_DIGITS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:([.,'’])\d{3}(?:\1\d{3})*| 0\d\d(?: \d{3})*)(?!\d)")
_GROUPING_SPACE = re.compile(r"(?<=\d)[\xa0\u2009\u202f](?=\d{3}(?!\d))")
# A number with its sign, or a symbol that is spoken next to a number.
_NUMERIC_TOKEN = regex.compile(r"((?:(?<!\S)[-−])?\d+(?:[.,]\d+)*|(?<=\d ?)[%‰°\p{Sc}]|[%\p{Sc}](?= ?\d))")
_DIGIT = re.compile(r"\d")
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_LATIN_WORD = regex.compile(r"\p{Latin}+")
_HAN = regex.compile(r"\p{Han}")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_TOKEN = re.compile(rf"{UNSPACED_SCRIPT_PATTERN.pattern}(?<!\s)|(?:(?!{UNSPACED_SCRIPT_PATTERN.pattern})\S)+")
# These words are frequent only in English, where they make up about 20% of a text.
_ENGLISH_STOPWORD = re.compile(
    "the|and|you|that|it|this|with|have|what|he|she|they|are|not|but|for|my|can|be|one|two|three|four|five|seven|eight"
    "|nine|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    "|hundred|thousand"
)
# A corpus is English if more than this fraction of its Latin-script words are stopwords.
ENGLISH_STOPWORD_THRESHOLD = 0.07
MAX_SAMPLED_TEXTS = 2000
# A text with a higher ratio of Han characters to kana is Chinese, not Japanese.
HAN_TO_KANA_THRESHOLD = 4


class Normalizer:
    """The normalization rules for one recording, which apply equally to its reference, hypothesis and hotwords."""

    def __init__(self, name: str, reference: str, hypothesis: str) -> None:
        self.name = name
        self.language = name if name in ("english", "none") else "basic"
        if name in ("english", "chinese") and _is_chinese(reference):
            self.language = "chinese"
        self.dotless_words = _find_dotless_words(f"{reference} {hypothesis}") if name != "none" else frozenset()
        self.speller = None
        if name == "chinese" or (name != "none" and not reference.isascii() and _HAN.search(reference)):
            self.speller = NumberSpeller(self._normalize_english_numbers(self._normalize_words(reference)))

    def __call__(self, text: str) -> str:
        return self._normalize_numbers(self._normalize_words(text))

    def normalize_sequence(self, texts: Sequence[str]) -> list[str]:
        """Normalize consecutive segments as one text. A number that spans two belongs to one of them."""
        word_texts = [self._normalize_words(text) for text in texts]
        separate_texts = [self._normalize_numbers(text) for text in word_texts]
        if len(texts) < 2 or self.name == "none":
            return separate_texts
        joined_words = self._normalize_numbers(" ".join(filter(None, word_texts))).split()
        return _distribute_words(joined_words, separate_texts)

    def _normalize_words(self, text: str) -> str:
        if self.name == "none":
            return text
        if self.dotless_words:
            text = _WORD.sub(self._lower_dotless_word, unicodedata.normalize("NFC", text))
        return _normalize_words(text, self.language, simplify=self.name != "basic")

    def _normalize_numbers(self, text: str) -> str:
        text = self._normalize_english_numbers(text)
        return self.speller.respell(text) if self.speller else text

    def _normalize_english_numbers(self, text: str) -> str:
        return _normalize_english_numbers_cached(text) if self.language == "english" else text

    def _lower_dotless_word(self, match: regex.Match[str]) -> str:
        lowered_word = _lower_turkish(match[0])
        return lowered_word if lowered_word in self.dotless_words else match[0]


def select_normalizer(references: Sequence[str]) -> str:
    """Return `english`, `chinese` or `basic`, according to the language of a sample of `references`."""
    sample = references[:: 1 + len(references) // MAX_SAMPLED_TEXTS]
    latin_text = " ".join(text for text in sample if _is_mostly_latin(text))
    words = _WORD.findall(_APOSTROPHE.sub("", strip_annotations(latin_text)).lower())
    if sum(bool(_ENGLISH_STOPWORD.fullmatch(word)) for word in words) > ENGLISH_STOPWORD_THRESHOLD * len(words):
        return "english"
    return "chinese" if _has_chinese_script("".join(sample)) else "basic"


def tokenize_mixed_script(text: str) -> list[str]:
    """Split `text` into characters for scripts without spaces, and into words for all other scripts."""
    return text.split() if text.isascii() else _TOKEN.findall(text)


# Hotwords recur in many recordings, so both steps are cached.
_normalize_english_numbers_cached = lru_cache(maxsize=1 << 17)(normalize_english_numbers)


@lru_cache(maxsize=1 << 17)
def _normalize_words(text: str, language: str, simplify: bool) -> str:
    """Apply the rules that need no context from a neighboring segment to `text`."""
    text = _fold_characters(text)
    if simplify:
        text = convert_chinese_script(text, "simplified")
    if language == "english":
        return normalize_english_words(text)
    if language == "chinese":
        text = spell_out_numbers(text)
    text = _APOSTROPHE.sub("", text)
    if not _DIGIT.search(text):
        return " ".join(_PUNCTUATION.sub(" ", text).split())
    text = _GROUPED_DIGITS.sub(lambda match: "".join(_DIGIT.findall(match[0])), text)
    parts = _NUMERIC_TOKEN.split(text)
    parts[::2] = [_PUNCTUATION.sub(" ", part) for part in parts[::2]]
    parts[1::2] = [_normalize_numeric_token(token) for token in parts[1::2]]
    return " ".join("".join(parts).split())


def _normalize_numeric_token(token: str) -> str:
    if not token[-1].isdigit():
        return f" {token} "
    token = token.replace(",", ".").replace("−", "-")
    return token.rstrip("0").rstrip(".") if token.count(".") == 1 else token


def _fold_characters(text: str) -> str:
    """Remove annotations, case, compatibility forms and optional marks."""
    if text.isascii():
        return strip_annotations(text).lower()
    text = unicodedata.normalize("NFKC", _GROUPING_SPACE.sub("", text))
    text = strip_annotations(_OPTIONAL_CHARACTER.sub("", text)).translate(_ARABIC_VARIANTS)
    text = _NATIVE_DIGIT.sub(lambda match: str(int(match[0])), text)
    # Case folding turns İ into i with a combining dot, and decomposes some Greek letters.
    return unicodedata.normalize("NFC", text.casefold().replace("i\u0307", "i"))


def _find_dotless_words(text: str) -> frozenset[str]:
    """Return the lowercased words of `text` that have ı or İ. Only in these is I lowercased to ı, as in Turkish."""
    if text.isascii():
        return frozenset()
    text = unicodedata.normalize("NFC", text)
    if "ı" not in text and "İ" not in text:
        return frozenset()
    return frozenset(_lower_turkish(word) for word in _WORD.findall(text) if "ı" in word or "İ" in word)


def _lower_turkish(word: str) -> str:
    return word.replace("İ", "i").replace("I", "ı").lower()


def _is_chinese(text: str) -> bool:
    if text.isascii():
        return False
    non_han_word_count = len(_WORD.findall(_HAN.sub(" ", text)))
    return _has_chinese_script(text) and len(_HAN.findall(text)) >= non_han_word_count


def _has_chinese_script(text: str) -> bool:
    """Return whether the ratio of Han characters to kana in `text` exceeds HAN_TO_KANA_THRESHOLD."""
    return len(_HAN.findall(text)) > HAN_TO_KANA_THRESHOLD * len(_KANA.findall(text))


def _is_mostly_latin(text: str) -> bool:
    return text.isascii() or 2 * len(_LATIN_WORD.findall(text)) > len(tokenize_mixed_script(text))


def _distribute_words(words: list[str], texts: list[str]) -> list[str]:
    """Assign each of `words` to the element of `texts` that it aligns with, and return the new texts."""
    separate_words = [word for text in texts for word in text.split()]
    if words == separate_words:
        return texts
    segment_indices = [index for index, text in enumerate(texts) for _ in text.split()]
    segment_words: list[list[str]] = [[] for _ in texts]
    for _, source_start, _, start, end in Levenshtein.opcodes(separate_words, words).as_list():
        for offset, word in enumerate(words[start:end]):
            segment_words[segment_indices[min(source_start + offset, len(segment_indices) - 1)]].append(word)
    return [" ".join(assigned_words) for assigned_words in segment_words]
