"""Validation errors and warnings about a corpus, with their locations in the label files."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from asr_ft.errors import raise_if_errors


class SourceLocation(NamedTuple):
    """A position in a label file. The field names are keys of the JSON that `asr-ft check` writes."""

    file: str
    line: int | None = None
    """The 1-based line number."""
    item: int | None = None
    """The 1-based item number in a file that is not line-oriented, such as a JSON list or Parquet."""

    def __str__(self) -> str:
        parts = [self.file]
        if self.line:
            parts.append(f"line {self.line}")
        if self.item:
            parts.append(f"item {self.item}")
        return ", ".join(parts)


@dataclass(frozen=True, slots=True)
class ValidationIssue:
    kind: str
    location: SourceLocation | None
    message: str
    """The invalid value and the remedy. The message of a warning also states how the recording is handled."""
    segment: int | None = None
    """An index into the label's segments."""
    severity: str = "error"
    """`error`, which stops training, or `warning`."""

    def __str__(self) -> str:
        segment_name = None if self.segment is None else f"segments[{self.segment}]"
        return ": ".join(str(part) for part in (self.location, segment_name, self.message) if part)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object of this issue, without the fields that are None."""
        location_fields = self.location._asdict() if self.location else {}
        fields = {
            "severity": self.severity,
            "kind": self.kind,
            **location_fields,
            "segment": self.segment,
            "message": self.message,
        }
        return {key: value for key, value in fields.items() if value is not None}


def create_warning(kind: str, location: SourceLocation | None, message: str) -> ValidationIssue:
    return ValidationIssue(kind, location, message, severity="warning")


def filter_errors(issues: Iterable[ValidationIssue]) -> list[ValidationIssue]:
    return [issue for issue in issues if issue.severity == "error"]


def raise_errors(issues: Iterable[ValidationIssue]) -> None:
    """Raise one `UserError` that lists the errors among `issues`, if there are any."""
    raise_if_errors([str(error) for error in filter_errors(issues)])


def group_issues(issues: Iterable[ValidationIssue]) -> dict[str, list[ValidationIssue]]:
    """Group `issues` by severity and kind, errors first. The keys are headings such as `3 errors (audio)`."""
    groups: dict[tuple[str, str], list[ValidationIssue]] = {}
    for issue in issues:
        groups.setdefault((issue.severity, issue.kind), []).append(issue)
    return {
        f"{format_count(len(group), severity)} ({kind.replace('_', ' ')})": group
        for (severity, kind), group in sorted(groups.items())
    }


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or the plural of `noun`, as in `3 errors`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
