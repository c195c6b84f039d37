"""`Recording` and `Segment`, the types that label readers produce, transcription returns and scoring compares."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from asr_ft.data.issues import SourceLocation
from asr_ft.errors import UserError
from asr_ft.text.scripts import join_texts

if TYPE_CHECKING:
    from asr_ft.audio.effects import Effects

_LOCAL_SPEAKER_ID_PATTERN = re.compile(r"(speaker|spk|s|说话人|發言人|发言人)?[ _-]?(\d{1,2}|[a-z])", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class GenerationDetails:
    """How a model generated one segment."""

    token_ids: tuple[int, ...]
    """The tokens of the segment, including those of its timestamps."""
    mean_log_prob: float
    temperature: float
    no_speech_prob: float = 0.0
    """Whisper's probability that the segment's window has no speech. Other models have no such output."""


@dataclass(frozen=True, slots=True)
class Segment:
    """A transcribed utterance with optional times and speaker ID. A text-only label is one segment without times."""

    text: str
    start_s: float | None = None
    end_s: float | None = None
    speaker: int | str | None = None
    generation: GenerationDetails | None = field(default=None, compare=False, repr=False, kw_only=True)
    """None for a label."""

    def shift_times(self, offset_s: float) -> Segment:
        """Return this segment with `offset_s` added to its times, which are then rounded to milliseconds."""
        if self.start_s is None or self.end_s is None or not offset_s:
            return self
        return replace(self, start_s=round(self.start_s + offset_s, 3), end_s=round(self.end_s + offset_s, 3))


@dataclass(frozen=True, slots=True)
class TokenUsage:
    """The numbers of prompt tokens and of generated tokens of a transcription."""

    prompt_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: TokenUsage) -> TokenUsage:
        return TokenUsage(self.prompt_tokens + other.prompt_tokens, self.output_tokens + other.output_tokens)


@dataclass(frozen=True, slots=True)
class Recording:
    """An audio file, or a time range of one, with its transcript. Segment times are relative to `offset_s`."""

    audio_path: Path
    segments: tuple[Segment, ...] = ()
    context: tuple[str, ...] = ()
    """Hotwords and background sentences for contextual biasing."""
    duration_s: float | None = None
    """The duration, or None until the audio has been probed."""
    offset_s: float | None = None
    """The start time in the audio file, or None if the recording is the entire file."""
    language: str | None = None
    id: str | None = None
    """The recording ID in the label, if it has one."""
    effects: Effects | None = None
    """The augmentation that is applied on loading. `duration_s` and the segment times refer to its output."""
    voice_prompt: Recording | None = None
    """For TTS, another recording of the same speaker on which the model is conditioned."""
    flaws: tuple[str, ...] = ()
    """The quality flags of a generated transcript: `loop` for a repetition loop, `unparsed` for malformed output,
    `incomplete` for audio that is still untranscribed after all retries, and `truncated` for a truncated file."""
    raw_text: str = field(default="", compare=False)
    """The unparsed output of a model that generates JSON, with one line for each decoding pass."""
    usage: TokenUsage = field(default=TokenUsage(), compare=False)
    source: str = field(default="", compare=False)
    """The name of the data source that the recording belongs to."""
    split: str = field(default="", compare=False)
    """The split name in the label, if it has one."""
    label_location: SourceLocation | None = field(default=None, compare=False)
    """The location of the label, for error messages."""

    @property
    def text(self) -> str:
        """The texts of all segments, joined in the order of their start times."""
        segments = sorted(self.segments, key=lambda segment: segment.start_s or 0)
        return join_texts(segment.text for segment in segments)

    @property
    def has_timestamps(self) -> bool:
        return all(segment.start_s is not None for segment in self.segments)

    @property
    def known_duration_s(self) -> float:
        """`duration_s`, which must already have been resolved."""
        assert self.duration_s is not None
        return self.duration_s

    def get_segment_bounds(self, segment: Segment) -> tuple[float, float]:
        """Return the start and the end of `segment`. A segment without times spans the entire recording."""
        if segment.start_s is None or segment.end_s is None:
            return 0.0, self.known_duration_s
        return segment.start_s, segment.end_s

    def get_file_range_s(self) -> tuple[float, float]:
        """Return the start and the end of this recording in its audio file, before speed perturbation."""
        start_s = self.offset_s or 0
        speed = self.effects.speed if self.effects else 1
        return start_s, start_s + self.known_duration_s * speed

    def get_speaker_ids(self) -> set[str]:
        """Return the speaker IDs of all segments as strings."""
        return {str(segment.speaker) for segment in self.segments if segment.speaker is not None}

    def get_global_speaker_ids(self) -> set[str]:
        """Return the speaker IDs that identify the same speaker in other recordings.

        In a segment with times, an ID such as `0` or `Speaker B` is a diarization label, local to this recording.
        """
        return {
            str(segment.speaker)
            for segment in self.segments
            if segment.speaker is not None
            and (segment.start_s is None or not _LOCAL_SPEAKER_ID_PATTERN.fullmatch(str(segment.speaker)))
        }


def sum_durations_s(recordings: Iterable[Recording]) -> float:
    return sum(recording.known_duration_s for recording in recordings)


def include_voice_prompts(recordings: Iterable[Recording]) -> list[Recording]:
    """Return `recordings`, each followed by its voice prompt if it has one."""
    expanded_recordings = []
    for recording in recordings:
        expanded_recordings.append(recording)
        if recording.voice_prompt:
            expanded_recordings.append(recording.voice_prompt)
    return expanded_recordings


def slice_recording(recording: Recording, start_s: float | None, end_s: float | None) -> Recording:
    """Restrict `recording`, an entire file, to the range from `start_s` to `end_s`. None leaves that side open."""
    if start_s is None and end_s is None:
        return recording
    start_s = start_s or 0.0
    if start_s < 0:
        raise UserError(f"The start time, {start_s:.10g} s, is negative. Set it to 0 or more.")
    if end_s is not None and end_s <= start_s:
        raise UserError(
            f"The end time, {end_s:.10g} s, is not after the start time, {start_s:.10g} s. "
            "Set a later end time or an earlier start time."
        )
    duration_s = None if end_s is None else end_s - start_s
    return replace(recording, offset_s=start_s, duration_s=duration_s)
