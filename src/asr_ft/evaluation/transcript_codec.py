"""Convert the parts of a transcript that scoring reads to and from JSON."""

from dataclasses import replace

from asr_ft.data.recording import Recording, Segment
from asr_ft.evaluation.output_cache import Output


def serialize_transcript(hypothesis: Recording) -> Output:
    return {
        "segments": [
            [segment.text, segment.start_s, segment.end_s, segment.speaker] for segment in hypothesis.segments
        ],
        "duration_s": hypothesis.duration_s,
        "language": hypothesis.language,
        "quality_flags": list(hypothesis.flaws),
    }


def restore_transcript(request: Recording, transcript: Output) -> Recording:
    """Return `request` with `transcript`, a result of `serialize_transcript`, in place of its labels."""
    return replace(
        request,
        segments=tuple(Segment(*fields) for fields in transcript["segments"]),
        duration_s=transcript["duration_s"],
        language=transcript["language"],
        flaws=tuple(transcript["quality_flags"]),
    )
