"""Classify a line of context as a list of hotwords or as background prose, and split a list into its terms."""

import re
from functools import lru_cache

from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN

SEPARATORS = re.compile(r"[,;，；、\t]")
# An item of up to this many words is a term without further evidence. Two Chinese characters count as one word.
MAX_SHORT_TERM_WORDS = 5
# The same limit in a line that ends with sentence punctuation.
MAX_SHORT_TERM_WORDS_IN_SENTENCE = 2
# A long capitalized line is a term only if the other lines contain at least this many terms.
MIN_SURROUNDING_TERMS = 3
# Space-separated Chinese is prose if at least this fraction of its parts contain a function word.
MIN_PROSE_FRACTION = 0.25

_SENTENCE_END = re.compile(r"[.?!。？！][\"'”’]?$")
_INNER_SENTENCE_END = re.compile(r"[。？！]|[?!]\s|[a-z]{4}\.\s")
_ABBREVIATION_END = re.compile(r"(?:\b(?:Inc|Ltd|Co|Corp|Bros|Jr|Sr|St|Ave|Rd|etc)|(?:\b|\.)[A-Za-z]|Ph\.D)\.$")
_SPACE_BETWEEN_UNSPACED = re.compile(rf"(?<={UNSPACED_SCRIPT_PATTERN.pattern})\s+(?={UNSPACED_SCRIPT_PATTERN.pattern})")
_SPACE_BESIDE_UNSPACED = re.compile(
    rf"(?<={UNSPACED_SCRIPT_PATTERN.pattern})\s+|\s+(?={UNSPACED_SCRIPT_PATTERN.pattern})"
)
# Words that join the capitalized words of a proper name.
_NAME_CONNECTOR = re.compile(
    r"of|the|and|for|in|on|at|to|an?|upon|de[lrsnm]?|d[aiou]s?|della|l[ae]s?|los|et|[ey]|v[ao]n|f[üo]r|und|zur?|al"
    r"|[dl]['’].*|\W+"
)
# Pronouns, articles and auxiliary verbs of English, German, French, Spanish and Russian, and Japanese particles.
_FUNCTION_WORD = re.compile(
    r"\b(?:[Ww]e|I(?= [a-z]|['’])|[Yy]ou|[Hh]e|[Ss]he|[Tt]hey|[Ii]t|[Oo]ur|[Mm]y|[Tt]h(?:e|eir|is|at|ese|ere)|an?"
    r"|is|are|was|were|be|will|has|have|about|[Pp]lease|[Ww]ir|[Ii]ch|ist|sind|das|die|über|[Nn]ous|[Jj]e|est|sont"
    r"|les?|une?|es|el|que|una|sobre|[Мм]ы|[Яя]|[Ээ]то|об?)\b|[はをが]|です|ます"
)
_CHINESE_FUNCTION_WORD = re.compile(
    "[我你他她它咱][们們]?|[这這那][是个個次些里裡段]?|[的了是在吗嗎呢吧请請将將把被也都就很]"
    "|[今明昨][天年]|本[次期]|大家|[讨討][论論]|[关關][于於]|介[绍紹]"
)


@lru_cache(maxsize=1 << 17)
def parse_term_list(line: str) -> tuple[str, ...] | None:
    """Return the terms of the stripped `line`, or None if it is not a list."""
    items = [item for item in map(str.strip, SEPARATORS.split(line)) if item]
    ends_sentence = bool(_SENTENCE_END.search(line))
    if not line.isascii():
        items = [term for item in items for term in _split_at_spaces(item)]
    max_words = MAX_SHORT_TERM_WORDS_IN_SENTENCE if ends_sentence else MAX_SHORT_TERM_WORDS
    long_items = [item for item in items if _count_words(item) > max_words]
    if long_items and not _are_long_terms(long_items, len(items) - len(long_items), line):
        return None
    if ends_sentence and len(items) > 1 and not _ABBREVIATION_END.search(line):
        items[-1] = items[-1].rstrip(".。")
    return tuple(filter(None, items))


def is_long_list_item(line: str, surrounding_term_count: int) -> bool:
    """Return whether `line`, which is not a list, is one long term, given the term count of the other lines."""
    if SEPARATORS.search(line) or _SENTENCE_END.search(line) or _is_prose(line):
        return False
    min_term_count = MIN_SURROUNDING_TERMS if line[0].isupper() else 1
    return surrounding_term_count >= min_term_count


def _are_long_terms(long_items: list[str], short_item_count: int, line: str) -> bool:
    """Return whether the `long_items` of `line` are terms, given that it also has `short_item_count` short items."""
    non_name_items = [item for item in long_items if not _is_proper_name(item)]
    if _SENTENCE_END.search(line) and not _ABBREVIATION_END.search(line):
        return not non_name_items and short_item_count + len(long_items) > 2
    if any(map(_is_prose, non_name_items)):
        return False
    term_count = short_item_count + len(long_items) - len(non_name_items)
    if term_count == len(non_name_items):
        # Two clauses also have this shape, but a sentence starts with a capital and has no enumeration comma.
        return "、" in line or all(item[0].islower() and not line[0].isupper() for item in non_name_items)
    return term_count > len(non_name_items)


def _split_at_spaces(item: str) -> list[str]:
    """Split Chinese terms at spaces. `Tea Brew`, `iPhone 手机` and a word-segmented sentence are not split."""
    parts = _SPACE_BESIDE_UNSPACED.split(item)
    if len(parts) < 3:
        parts = _SPACE_BETWEEN_UNSPACED.split(item)
    parts = [part for part in map(str.strip, parts) if part]
    if len(parts) < 2 or _SENTENCE_END.search(item):
        return [item]
    single_character_count = sum(len(part) == 1 for part in parts)
    if 2 * single_character_count >= len(parts) or sum(map(_is_prose, parts)) >= MIN_PROSE_FRACTION * len(parts):
        return [item]
    return parts


def _is_proper_name(text: str) -> bool:
    """Return whether `text` is in title case, as `Royal College of Surgeons of England` is."""
    if text.isupper() or _INNER_SENTENCE_END.search(text):
        return False
    words = [word for word in text.split() if not word[0].isdigit() and not _NAME_CONNECTOR.fullmatch(word)]
    # Scripts without case provide no evidence, so their words must be the minority.
    capitalized_count = sum(word[0].isupper() for word in words)
    return not any(word[0].islower() for word in words) and 2 * capitalized_count > _count_words(" ".join(words))


def _is_prose(text: str) -> bool:
    if _INNER_SENTENCE_END.search(text) or _FUNCTION_WORD.search(text.lower() if text.isupper() else text):
        return True
    if not _CHINESE_FUNCTION_WORD.search(text):
        return False
    import rjieba  # Imported on demand: loading its dictionary takes half a second.

    # The characters of function words also occur inside names, such as 美的 and 成都.
    return any(_CHINESE_FUNCTION_WORD.fullmatch(word) for word in rjieba.cut(text))


def _count_words(text: str) -> float:
    return len(UNSPACED_SCRIPT_PATTERN.sub(" ", text).split()) + len(UNSPACED_SCRIPT_PATTERN.findall(text)) / 2
