"""Detect and join text in writing systems that have no spaces between words."""

import re
from collections.abc import Iterable

# Scripts written without spaces between words: Thai, Lao, Myanmar, Khmer, kana, Han, and their punctuation.
UNSPACED_SCRIPT_PATTERN = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]"
)


def join_texts(texts: Iterable[str]) -> str:
    """Join `texts` with spaces, except between two characters of an unspaced script."""
    parts: list[str] = []
    for text in filter(None, map(str.strip, texts)):
        if parts and not (UNSPACED_SCRIPT_PATTERN.match(parts[-1][-1]) and UNSPACED_SCRIPT_PATTERN.match(text)):
            parts.append(" ")
        parts.append(text)
    return "".join(parts)
