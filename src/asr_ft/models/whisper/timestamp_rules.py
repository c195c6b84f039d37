"""Whisper's constraints on timestamp tokens, for a batch of hypotheses that differ in length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class TimestampRules:
    """The rules of transformers' WhisperTimeStampLogitsProcessor, which takes only sequences of equal length."""

    def __init__(self, generation_config: Any, eot_id: int) -> None:
        self.timestamp_begin = generation_config.no_timestamps_token_id + 1
        self.eot_id = eot_id
        self.max_initial_index = getattr(generation_config, "max_initial_timestamp_index", None)

    def apply(self, logits: Tensor, sequences: Sequence[list[int]], is_beam: Sequence[bool]) -> None:
        """Modify the next-token `logits` of the generated `sequences` in place. `is_beam` marks beam search rows."""
        logits[:, self.timestamp_begin - 1] = -torch.inf
        for row_logits, token_ids in zip(logits, sequences, strict=True):
            for forbidden_ids in self._list_forbidden_ranges(token_ids):
                row_logits[forbidden_ids].fill_(-torch.inf)
        text_logits = logits[:, : self.timestamp_begin]
        timestamp_logits = logits[:, self.timestamp_begin :]
        total_logits = timestamp_logits.logsumexp(dim=1)
        if not all(is_beam):
            # A timestamp is forced if all timestamps together are more probable than any text token.
            for row in (total_logits > text_logits.amax(dim=1)).nonzero().flatten().tolist():
                if not is_beam[row]:
                    text_logits[row].fill_(-torch.inf)
        if beam_rows := [row for row, is_beam_row in enumerate(is_beam) if is_beam_row]:
            # The most probable timestamp gets the probability of all timestamps. Otherwise the beams would fill with
            # copies of one text that differ only in their timestamps.
            best_indices = timestamp_logits[beam_rows].argmax(dim=1)
            timestamp_logits[beam_rows] = -torch.inf
            timestamp_logits[beam_rows, best_indices] = total_logits[beam_rows]

    def _list_forbidden_ranges(self, token_ids: list[int]) -> list[slice]:
        begin = self.timestamp_begin
        if not token_ids:
            if self.max_initial_index is None:
                return [slice(begin)]
            return [slice(begin), slice(begin + self.max_initial_index + 1, None)]
        last_timestamp = next((token_id for token_id in reversed(token_ids) if token_id >= begin), begin - 1)
        if token_ids[-1] < begin:
            return [slice(begin, last_timestamp + 1)]
        is_segment_start = len(token_ids) == 1 or token_ids[-2] >= begin
        return [slice(begin, None)] if is_segment_start else [slice(self.eot_id), slice(begin, last_timestamp)]
