"""Parse the hotwords and background text that a user supplies as context."""

import ast
import json
import re
import reprlib
from collections.abc import Iterable

from asr_ft.errors import UserError

# A bracket and a quote open an array. `[Music] ...` and `["Intro"] ...` are text.
_ARRAY = re.compile(r"""\[\s*\]|\[\s*(?:\d+\s*,\s*)*["'“‘{\[](?:.*\]|[^\]]*)""", re.DOTALL)
_FENCE_OR_COMMENT_LINE = re.compile(r"^ *(?:```|//).*", re.MULTILINE)
_TYPOGRAPHIC_QUOTES = str.maketrans("“”", '""')


def parse_context(context: str | Iterable[str]) -> tuple[str, ...]:
    """Return the non-blank entries of `context`: the lines of a text, or the items of a list or a JSON array."""
    if isinstance(context, str):
        text = context.replace("\xa0", " ").replace("\0", "")
        array_text = _FENCE_OR_COMMENT_LINE.sub("", text).strip()
        context = _parse_array(array_text) if _ARRAY.fullmatch(array_text) else text.splitlines()
    return tuple(term for term in context if term.strip())


def _parse_array(text: str) -> list[str]:
    """Parse `text` as a JSON array or a Python list literal."""
    message = f'hotword list {reprlib.repr(text)}: not an array of strings. Write it as ["a", "b"], or as a, b.'
    try:
        items = json.loads(text)
    except ValueError, RecursionError:
        try:
            items = ast.literal_eval(text.translate(_TYPOGRAPHIC_QUOTES))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError) as error:
            raise UserError(message) from error
    if not isinstance(items, list) or not all(isinstance(item, str | int | float | None) for item in items):
        raise UserError(message)
    return [str(item) for item in items if item is not None]
