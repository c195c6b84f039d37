"""Select the passages whose error count changed most, and present them as token diffs with their audio."""

import base64
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from asr_ft.audio.encode import encode_mp3
from asr_ft.data.audio_loader import load_waveforms
from asr_ft.errors import UserError
from asr_ft.evaluation.report.truncation import TruncatedList, truncate_list
from asr_ft.scoring.matching import get_display_name
from asr_ft.scoring.passages import Passage, split_into_passages
from asr_ft.scoring.scores import Scores
from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN

log = logging.getLogger(__name__)

MAX_EXAMPLES = 6
SAMPLE_RATE = 16_000
# This bounds the diff of a hypothesis with a repetition loop.
MAX_DIFF_TOKENS = 300

type PassageRow = tuple[Passage, ...]
"""The same passage of a reference, aligned with the hypothesis of each model."""


class DiffToken(NamedTuple):
    reference: str
    hypothesis: str
    is_error: bool

    @property
    def is_spaced(self) -> bool:
        """Whether the token's script separates words with spaces."""
        return not UNSPACED_SCRIPT_PATTERN.match(self.reference or self.hypothesis)


class Diff(NamedTuple):
    error_count: float
    tokens: TruncatedList[DiffToken]


class Example(NamedTuple):
    name: str
    reference_tokens: list[DiffToken]
    diffs_by_model: dict[str, Diff]
    audio: str | None
    """The passage as base64-encoded MP3."""


def select_examples(models: Mapping[str, Scores], include_audio: bool) -> dict[str, TruncatedList[Example]]:
    """Return examples by section title, ranked by the error count or, for two `models`, by its change."""
    passages_by_model = [
        [passage for pair in scores.pairs for passage in split_into_passages(pair)] for scores in models.values()
    ]
    rows = list(zip(*passages_by_model, strict=True))
    improved_rows = [row for row in rows if _compute_error_reduction(row) > 0]
    improved_rows.sort(key=_compute_error_reduction, reverse=True)
    worsened_rows = [row for row in rows if _compute_error_reduction(row) < 0]
    worsened_rows.sort(key=_compute_error_reduction)
    if len(models) > 1:
        rows_by_title = {"Most improved": improved_rows, "Most worsened": worsened_rows}
    else:
        rows_by_title = {"Most errors": worsened_rows}
    examples_by_title = {}
    for title, section_rows in rows_by_title.items():
        examples = [_build_example(row, list(models), include_audio) for row in section_rows[:MAX_EXAMPLES]]
        examples_by_title[title] = TruncatedList(examples, len(section_rows))
    return examples_by_title


def _compute_error_reduction(row: PassageRow) -> float:
    """Return the first model's error count minus the last model's. A single model is compared with zero errors."""
    baseline_error_count = row[0].error_ratio.numerator if len(row) > 1 else 0
    return baseline_error_count - row[-1].error_ratio.numerator


def _build_example(row: PassageRow, model_names: list[str], include_audio: bool) -> Example:
    passage = row[0]
    name = get_display_name(passage.pair.reference)
    if passage.start_s:
        name += f", from {passage.start_s:.0f} s"
    tokens = [
        passage.pair.reference_tokens[edit.reference_index]
        for edit in passage.edits
        if edit.reference_index is not None
    ]
    return Example(
        name=name,
        reference_tokens=[DiffToken(token, token, is_error=False) for token in tokens],
        diffs_by_model=dict(zip(model_names, map(_build_diff, row), strict=True)),
        audio=_encode_audio(passage) if include_audio and passage.end_s > passage.start_s else None,
    )


def _build_diff(passage: Passage) -> Diff:
    tokens = [DiffToken(*passage.pair.get_edit_tokens(edit), edit.is_error) for edit in passage.edits]
    return Diff(passage.error_ratio.numerator, truncate_list(tokens, MAX_DIFF_TOKENS))


def _encode_audio(passage: Passage) -> str | None:
    recording = passage.pair.reference
    speed = recording.effects.speed if recording.effects else 1
    offset_s = (recording.offset_s or 0) + passage.start_s * speed
    clip = replace(recording, offset_s=offset_s, duration_s=passage.end_s - passage.start_s)
    try:
        (samples,) = load_waveforms([clip], SAMPLE_RATE)
    except UserError as error:
        log.warning("The audio of a report example cannot be decoded, and is omitted: %s", error)
        return None
    return base64.b64encode(encode_mp3(samples, SAMPLE_RATE)).decode()
