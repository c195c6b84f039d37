"""Normalize the numbers in Chinese text, so that different spellings of one value match.

Digits are converted to characters, never the reverse: words such as 一起 and 万一 stay intact, and the CER denominator
counts spoken syllables. A number has several readings (110 is 一百一十, 一百一 or 幺幺零), so `NumberSpeller` then
selects the one that the reference uses.
"""

import re
from decimal import Decimal
from functools import cached_property, lru_cache

DIGITS = "零一二三四五六七八九"
# Longer digit strings are identifiers unless they are round. cn2an reads at most 16 digits.
MAX_QUANTITY_DIGITS = 6
MAX_ROUND_QUANTITY_DIGITS = 16

_TO_CHARACTERS = str.maketrans("0123456789", DIGITS)
_TO_DIGITS = str.maketrans(DIGITS, "0123456789")
_NUMBER = r"\d+(?:\.\d+)?"
_RANGE = rf"{_NUMBER}(?:到{_NUMBER})?"
# Applied in order. Each rule replaces notation with the words that are spoken for it, and leaves the digits.
_NOTATION_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d),(?=\d{3}(?!\d))", ""),
        (r"(?<!\d)(\d{4})([-/.])0?(\d{1,2})\2(?:0)?(\d{1,2})(?!\d)日?", r"\1年\3月\4日"),
        (r"(?<![\d:])0?(\d{1,2}):(?:00|([0-5]\d))(?![\d:])", r"\1点\2"),
        (r"(?<=[\d%])[-~〜–—](?=\d)", "到"),
        (rf"({_RANGE}) ?%", r"百分之\1"),
        (rf"({_RANGE}) ?‰", r"千分之\1"),
        (r"(?<![\d/])(\d{1,3})[/⁄](\d{1,4})(?![\d/])", r"\2分之\1"),
        (r"(?<![a-z\d-])[-−](?=\d|[百千]分之\d)", "负"),
        (r"(?<=\d) ?°c", "摄氏度"),
        (r"(?<=\d) ?°", "度"),
        (rf"¥ ?({_NUMBER}[万亿]*)元?", r"\1元"),
        (rf"\$ ?({_NUMBER}[万亿]*)(?:美元)?", r"\1美元"),
        (rf"€ ?({_NUMBER}[万亿]*)(?:欧元)?", r"\1欧元"),
        (rf"£ ?({_NUMBER}[万亿]*)(?:英镑)?", r"\1英镑"),
    )
]
_PHONE_NUMBER = re.compile(r"(?<!\d)(?:1\d\d[- ]\d{4}[- ]\d{4}|0\d{2,3}[- ]\d{7,8}|\d{3}-\d{3,4}-\d{3,4})(?!\d)")
_YEAR = re.compile(r"(?<![\d.])[12]\d{3}(?= ?年|到[12]\d{3} ?年)")
_DIGIT_NUMBER = re.compile(r"(\d+)((?:\.\d+)*)")

_VARIANTS = str.maketrans("〇两兩幺壹贰叁肆伍陆柒捌玖拾佰仟萬億", "零二二一一二三四五六七八九十百千万亿")
_NUMERAL = f"[{DIGITS}十廿百千万亿〇两兩壹贰叁柒捌玖佰仟萬億]"
# These are also ordinary characters, as in 队伍, 大陆 and 收拾. They are numerals only next to other numerals.
_AMBIGUOUS_NUMERALS = "肆伍陆拾幺"
_FINANCIAL_NUMERAL = "[壹贰叁肆伍陆柒捌玖拾佰仟零万亿]"
_VARIANT_RUN = re.compile(
    rf"{_FINANCIAL_NUMERAL}{{2,}}|(?<=[幺{DIGITS}])幺|幺(?=[幺{DIGITS}])|[〇两兩壹贰叁柒捌玖萬億]"
)
_INTEGER = rf"(?:{_NUMERAL}|[{_AMBIGUOUS_NUMERALS}])+"
_FRACTION = rf"点[{DIGITS}〇幺]+(?![十百千{DIGITS}])[万亿]*"
_NUMBER_RUN = re.compile(rf"{_INTEGER}(?:{_FRACTION})?|(?<![a-z\d.]){_NUMBER}[万亿]?(?![a-z\d.])")
_MINUS_SIGN = re.compile(rf"(?:负|零下)(?={_NUMERAL})")
_SPACED_RUN = re.compile(rf"{_INTEGER}(?: {_INTEGER})+")
# Adjacent digits next to a unit give an estimate, as 三四百 does.
_ESTIMATE = re.compile("[一二三四五六七八九]{2}")
# Before these suffixes, two digits are a year, as in 九八年 and 九零后. Consecutive ones (七八年) are an estimate.
_YEAR_SUFFIXES = frozenset("年届级后")
# Before these suffixes, a leading zero is padding, as in 05月. Elsewhere it belongs to an identifier.
_DATE_SUFFIXES = frozenset("月日号")
_START = "^"
_END = "$"


def spell_out_numbers(text: str) -> str:
    """Replace the digits and number notation of case-folded, simplified text with their default reading."""
    if not _DIGIT_NUMBER.search(text):
        return text
    text = _PHONE_NUMBER.sub(lambda match: match[0].translate(_TO_CHARACTERS), text)
    for pattern, replacement in _NOTATION_RULES:
        text = pattern.sub(replacement, text)
    text = _YEAR.sub(lambda match: match[0].translate(_TO_CHARACTERS), text)
    return _DIGIT_NUMBER.sub(
        lambda match: _spell_integer(match[1]) + match[2].replace(".", "点").translate(_TO_CHARACTERS), text
    )


@lru_cache(maxsize=1 << 14)
def _spell_integer(digits: str) -> str:
    max_digits = MAX_ROUND_QUANTITY_DIGITS if digits.endswith("000") else MAX_QUANTITY_DIGITS
    if len(digits) == 1 or len(digits) > max_digits or digits.startswith("0"):
        return digits.translate(_TO_CHARACTERS)
    import cn2an

    return cn2an.an2cn(digits)


class NumberSpeller:
    """Respells each number of a text as the reference spells an equal number. Other numbers stay as they are."""

    def __init__(self, reference: str) -> None:
        self.reference = reference
        self.compact_reference = _START + reference.replace(" ", "") + _END

    @cached_property
    def _folded_reference(self) -> str:
        return _fold_variants(self.compact_reference)

    @cached_property
    def _spellings_by_value(self) -> dict[Decimal, dict[str, None]]:
        spellings: dict[Decimal, dict[str, None]] = {}
        # A space may separate two numbers, or the words of one number.
        for text in (self.compact_reference, self.reference):
            for match in _NUMBER_RUN.finditer(text):
                if (value := _parse_in_context(_fold_variants(match[0]), *_get_neighbors(match))) is not None:
                    spellings.setdefault(value, {})[match[0]] = None
        return spellings

    def respell(self, text: str) -> str:
        text = _SPACED_RUN.sub(self._respell_match, text)
        text = _NUMBER_RUN.sub(self._respell_match, text)
        return _MINUS_SIGN.sub(self._respell_sign, text)

    def _respell_sign(self, match: re.Match[str]) -> str:
        """Select the reference's reading of a minus sign: 负, or 零下 in a temperature."""
        numeral = match.string[match.end()]
        return next((sign for sign in (match[0], "负", "零下") if sign + numeral in self.compact_reference), match[0])

    def _respell_match(self, match: re.Match[str]) -> str:
        spelling = match[0].replace(" ", "")
        previous_character, next_character = _get_neighbors(match)
        if previous_character + spelling + next_character in self.compact_reference:
            return match[0]
        candidates = self._list_candidates(spelling, previous_character, next_character)
        # The reference may spell one value in several ways. The neighboring characters select among them.
        for prefix, suffix in (
            (previous_character, next_character),
            ("", next_character),
            (previous_character, ""),
            ("", ""),
        ):
            if not prefix and not suffix and spelling in self.compact_reference:
                break
            for candidate in candidates:
                if prefix + candidate + suffix in self.compact_reference:
                    return match[0] if candidate == spelling else candidate
                if (index := self._folded_reference.find(prefix + _fold_variants(candidate) + suffix)) >= 0:
                    return self.compact_reference[index + len(prefix) : index + len(prefix) + len(candidate)]
        return match[0]

    def _list_candidates(self, spelling: str, previous_character: str, next_character: str) -> list[str]:
        value = _parse_in_context(_fold_variants(spelling), previous_character, next_character)
        if value is None:
            return [spelling]
        candidates = sorted(self._spellings_by_value.get(value, ()), key=lambda candidate: candidate != spelling)
        candidates.append(spelling)
        # A number that is read digit by digit may be part of a longer run, such as a phone number.
        if value >= 100 and value == int(value):
            candidates.append(str(int(value)).translate(_TO_CHARACTERS))
        return candidates


def _get_neighbors(match: re.Match[str]) -> tuple[str, str]:
    """Return the nearest non-space character on each side of `match`."""
    previous_character = match.string[max(match.start() - 2, 0) : match.start()].strip()[-1:]
    next_character = match.string[match.end() : match.end() + 2].strip()[:1]
    return previous_character or _START, next_character or _END


def _fold_variants(text: str) -> str:
    """Replace variant numerals such as 两 and 壹 with the standard ones, preserving the length of `text`."""
    return _VARIANT_RUN.sub(lambda match: match[0].translate(_VARIANTS), text)


def _parse_in_context(spelling: str, previous_character: str, next_character: str) -> Decimal | None:
    """Return the value of `spelling`, or None if it is not a quantity between its neighboring characters."""
    if spelling == "百" and previous_character == "之":
        return Decimal(100)
    if len(spelling) == 1 and spelling in _AMBIGUOUS_NUMERALS:
        return None
    digits = spelling.translate(_TO_DIGITS)
    if not (digits.isdecimal() and digits.isascii()):
        return _parse_quantity(spelling)
    if len(digits) > 1 and digits.startswith("0"):
        has_value = len(digits) == 2 and next_character in _DATE_SUFFIXES
    elif len(digits) == 2 and not spelling.isascii():
        has_value = next_character in _YEAR_SUFFIXES and int(digits[1]) != int(digits[0]) + 1
    else:
        has_value = True
    return Decimal(digits) if has_value else None


@lru_cache(maxsize=1 << 14)
def _parse_quantity(spelling: str) -> Decimal | None:
    """Parse a number with units or a decimal point. Return None for words such as 万一, 千万 and 一五一十."""
    import cn2an

    integer, point, fraction = spelling.replace(".", "点").partition("点")
    scale = 1
    if point or integer[0].isascii():
        last_part = fraction or integer
        scale = 10 ** (4 * last_part.count("万") + 8 * last_part.count("亿"))
        integer = integer if point else integer.rstrip("万亿")
    if _ESTIMATE.search(integer):
        return None
    try:
        integer_value = integer if integer.isascii() else cn2an.cn2an(integer, "normal")
    except ValueError, KeyError:
        return None
    decimals = fraction.rstrip("万亿").translate(_VARIANTS).translate(_TO_DIGITS)
    return Decimal(f"{integer_value}.{decimals}") * scale
