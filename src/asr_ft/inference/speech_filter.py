"""Apply the VAD before and after the model, so that non-speech yields no text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from asr_ft.audio.decode import Samples
from asr_ft.audio.vad import SpeechActivity, detect_speech, isolate_speech
from asr_ft.data.recording import Recording, Segment
from asr_ft.models.asr import ASRSpec
from asr_ft.text.sound_tags import strip_sound_tags

# A segment is kept if there is speech within this distance of it, since predicted timestamps are imprecise.
TIMESTAMP_TOLERANCE_S = 1.0


@dataclass(frozen=True)
class FilteredAudio:
    """The model's input for one chunk."""

    recording: Recording
    """The request, with the duration of `samples` and an empty segment for each span of high-confidence speech."""
    samples: Samples
    """Empty if the chunk has no speech."""
    offset_s: float = 0.0
    """The start of `samples` in the chunk."""
    activity: SpeechActivity | None = None
    """The VAD's output for the chunk, or None without the VAD."""
    keeps_sound_tags: bool = False

    @classmethod
    def from_unfiltered(cls, recording: Recording, samples: Samples) -> FilteredAudio:
        return cls(replace(recording, segments=(Segment("", 0.0, recording.known_duration_s),)), samples)

    @classmethod
    def from_vad(cls, spec: ASRSpec, recording: Recording, samples: Samples) -> FilteredAudio:
        activity = detect_speech(samples, spec.sample_rate)
        offset_s = 0.0
        if not (spec.emits_sound_tags and activity.has_speech()):
            samples, offset_s = isolate_speech(samples, spec.sample_rate, activity)
        spans = tuple(Segment("", *span).shift_times(-offset_s) for span in activity.find_confident_speech())
        recording = replace(recording, duration_s=len(samples) / spec.sample_rate, segments=spans)
        return cls(recording, samples, offset_s, activity, spec.emits_sound_tags)

    def filter_segments(self, segments: Sequence[Segment]) -> list[Segment]:
        """Return the `segments` that are speech or sound tags, with times in the chunk."""
        shifted_segments = (segment.shift_times(self.offset_s) for segment in segments)
        return list(filter(self._should_keep_segment, shifted_segments))

    def _should_keep_segment(self, segment: Segment) -> bool:
        if self.activity is None:
            return True
        if self.keeps_sound_tags and not any(map(str.isalnum, strip_sound_tags(segment.text))):
            return True
        start_s, end_s = self.recording.get_segment_bounds(segment)
        return self.activity.has_speech(start_s - TIMESTAMP_TOLERANCE_S, end_s + TIMESTAMP_TOLERANCE_S)
