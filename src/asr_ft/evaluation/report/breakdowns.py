"""Break the errors down by data source, by speaker and by confusion pair."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from asr_ft.evaluation.report.truncation import TruncatedList, truncate_list
from asr_ft.scoring.alignment import map_edits_to_reference
from asr_ft.scoring.matching import get_display_name
from asr_ft.scoring.metrics import Ratio
from asr_ft.scoring.scores import AlignedPair, Scores

MAX_ROWS = 20

type TokenGrouper = Callable[[AlignedPair], list[str | None]]
"""A function that returns the group name of each reference token, or None for a token without a group."""


class BreakdownRow(NamedTuple):
    name: str
    errors: list[Ratio]
    """The error counts of each model."""


class Confusion(NamedTuple):
    """A substitution, an insertion (`reference` is empty) or a deletion (`hypothesis` is empty)."""

    reference: str
    hypothesis: str
    counts: list[int]
    """The number of occurrences for each model."""


def compute_breakdowns(models: Mapping[str, Scores]) -> dict[str, TruncatedList[BreakdownRow]]:
    """Return the errors of `models` for the sources and the speakers with the most tokens.

    A table with a single group is omitted, because it would repeat the total.
    """
    tables = {}
    for title, get_token_groups in (("source", _get_token_sources), ("speaker", _get_token_speakers)):
        errors_by_model = [_count_errors_by_group(scores, get_token_groups) for scores in models.values()]
        # With optional STM words, a group may have no tokens for one of the models.
        rows = [
            BreakdownRow(group, [errors[group] for errors in errors_by_model])
            for group in errors_by_model[-1]
            if all(group in errors for errors in errors_by_model)
        ]
        if len(rows) > 1:
            rows.sort(key=lambda row: -row.errors[-1].denominator)
            tables[title] = truncate_list(rows, MAX_ROWS)
    return tables


def _get_token_sources(pair: AlignedPair) -> list[str | None]:
    return [pair.reference.source] * len(pair.reference_tokens)


def _get_token_speakers(pair: AlignedPair) -> list[str | None]:
    """Return the speaker of each reference token. A local speaker ID is prefixed with the recording's name."""
    global_speaker_ids = pair.reference.get_global_speaker_ids()
    speakers: list[str | None] = []
    for segment in pair.reference_segments:
        speaker = segment.speaker
        if speaker is not None and speaker not in global_speaker_ids:
            speaker = f"{get_display_name(pair.reference)}: {speaker}"
        speakers += [speaker] * len(segment.tokens)
    return speakers


def _count_errors_by_group(scores: Scores, get_token_groups: TokenGrouper) -> dict[str, Ratio]:
    error_counts: Counter[str | None] = Counter()
    token_counts: Counter[str | None] = Counter()
    for pair in scores.pairs:
        if groups := get_token_groups(pair):
            token_counts.update(groups)
            error_counts.update(
                groups[token_index]
                for edit, token_index in zip(pair.edits, map_edits_to_reference(pair.edits), strict=True)
                if edit.is_error
            )
    return {group: Ratio(error_counts[group], token_count) for group, token_count in token_counts.items() if group}


def count_confusions(models: Mapping[str, Scores]) -> TruncatedList[Confusion]:
    """Return the most frequent confusions of each of `models`, those of the last model first."""
    counters = [
        Counter(pair.get_edit_tokens(edit) for pair in scores.pairs for edit in pair.edits if edit.is_error)
        for scores in models.values()
    ]
    token_pairs = dict.fromkeys(
        token_pair for counter in reversed(counters) for token_pair, _ in counter.most_common(MAX_ROWS // 2)
    )
    confusions = [Confusion(*token_pair, [counter[token_pair] for counter in counters]) for token_pair in token_pairs]
    return TruncatedList(confusions, len(set().union(*counters)))
