"""Errors that the user can fix. The CLI prints them without a traceback."""

import difflib
from collections.abc import Iterable, Sequence

MAX_LISTED_ITEMS = 20


class UserError(Exception):
    """An error whose message names the file or key, the invalid value and the remedy.

    A message names a Python parameter in backticks. The CLI replaces it with the flag of the same name.
    """


def format_bullet_list(lines: Sequence[str]) -> str:
    """Format `lines` as an indented list that follows a heading, truncated to `MAX_LISTED_ITEMS`."""
    listed_lines = list(lines[:MAX_LISTED_ITEMS])
    if omitted_count := len(lines) - len(listed_lines):
        listed_lines.append(f"... and {omitted_count} more")
    return "".join(f"\n  {line}" for line in listed_lines)


def raise_if_errors(messages: Sequence[str]) -> None:
    """Raise one `UserError` with all `messages`, so that the user need not discover them one run at a time."""
    if len(messages) == 1:
        raise UserError(messages[0])
    if messages:
        raise UserError(f"{len(messages)} errors:{format_bullet_list(messages)}")


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `value` in `choices`, or lists them if none is close."""
    sorted_choices = sorted(choices)
    if close_matches := difflib.get_close_matches(value, sorted_choices, n=1):
        return f"Did you mean {close_matches[0]}?"
    suffix = ", ..." if len(sorted_choices) > MAX_LISTED_ITEMS else "."
    return f"Choose from {', '.join(sorted_choices[:MAX_LISTED_ITEMS])}{suffix}"
