"""Find labels that exceed the length of Whisper's decoder. This module imports no torch, for `asr-ft check`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tokenizers import Tokenizer

from asr_ft.data.issues import ValidationIssue
from asr_ft.data.recording import Recording
from asr_ft.data.windowing import get_time_bounds, group_overlapping_segments
from asr_ft.errors import UserError
from asr_ft.models.checkpoint import PretrainedFiles
from asr_ft.text.scripts import join_texts

WINDOW_S = 30.0
# The start-of-transcript, language and task tokens.
SOT_SEQUENCE_LENGTH = 3
TIMESTAMPS_PER_SEGMENT = 2


def count_label_tokens(text_token_counts: Iterable[int]) -> int:
    """Return the decoder length that segments with these `text_token_counts` need, without a context.

    It includes the SOT sequence, the timestamps and the end-of-text token.
    """
    return SOT_SEQUENCE_LENGTH + sum(count + TIMESTAMPS_PER_SEGMENT for count in text_token_counts) + 1


def format_length_error(start_s: float, end_s: float, token_count: int, max_length: int) -> str:
    return (
        f"the text from {start_s:.1f} to {end_s:.1f} s takes {token_count} tokens, and Whisper's decoder is limited to "
        f"{max_length}. Check that it matches the audio, or split it into shorter segments."
    )


@dataclass(frozen=True)
class LabelLengthValidator:
    encode: Callable[[str], list[int]]
    max_length: int

    @classmethod
    def from_pretrained(cls, files: PretrainedFiles) -> LabelLengthValidator:
        config = files.read_config()
        tokenizer_path = files.directory / "tokenizer.json"
        if "max_target_positions" not in config or not tokenizer_path.is_file():
            raise UserError(f"{files.name}: not a Whisper model with a tokenizer.json. Omit `base_model`.")
        tokenizer = Tokenizer.from_file(str(tokenizer_path))
        return cls(lambda text: tokenizer.encode(text, add_special_tokens=False).ids, config["max_target_positions"])

    def validate_recording(self, recording: Recording) -> Iterator[ValidationIssue]:
        """Yield an issue for each group of overlapping segments in `recording` whose text exceeds `max_length`."""
        for group in group_overlapping_segments(recording):
            start_s, end_s = get_time_bounds(recording, group)
            # Forced alignment later splits a group that exceeds WINDOW_S.
            if end_s - start_s > WINDOW_S:
                continue
            text = join_texts(segment.text for segment in group)
            # The byte count is an upper bound of the token count, so most texts need no tokenization.
            if count_label_tokens([len(text.encode())]) < self.max_length:
                continue
            token_count = count_label_tokens([len(self.encode(text))])
            if token_count > self.max_length:
                message = format_length_error(start_s, end_s, token_count, self.max_length)
                segment_index = recording.segments.index(group[0]) if recording.has_timestamps else None
                yield ValidationIssue("text", recording.label_location, message, segment_index)
