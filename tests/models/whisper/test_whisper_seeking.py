"""Which segments of a window are final, and where Whisper's next window starts."""

import numpy as np
import pytest

from asr_ft import Segment
from asr_ft.models.whisper.features import measure_activity_after_s
from asr_ft.models.whisper.long_form import finalize_segments


@pytest.mark.parametrize(
    ("segments", "window_s", "expected_segments", "expected_advance_s"),
    [
        ([Segment("a", 0, 4)], 10, [Segment("a", 0, 4)], 10),
        ([Segment("a", 0, 4), Segment("hallucination", 11, 13)], 10, [Segment("a", 0, 4)], 10),
        ([Segment("a", 0, None)], 10, [Segment("a", 0, 10)], 10),
        ([Segment("a", 0, 4), Segment("", 4, None)], 10, [Segment("a", 0, 4)], 4),
        ([Segment("a", 0, 20), Segment("truncat", 21, None)], 29, [Segment("a", 0, 20)], 20),
        ([], 30, [], 30),
    ],
    ids=["complete", "in-padding", "only-unterminated", "empty-unterminated", "last-unterminated", "no-segments"],
)
def test_finalize_segments_seeks_past_the_last_complete_segment(
    segments, window_s, expected_segments, expected_advance_s
):
    final_segments, advance_s = finalize_segments(segments, window_s)
    assert final_segments == expected_segments
    assert advance_s == expected_advance_s


@pytest.mark.parametrize(("end_s", "expected_advance_s"), [(2, 2), (6, 10)])
def test_finalize_segments_resumes_only_if_active_audio_remains(whisper_model, end_s, expected_advance_s):
    # Noise is broadband, like speech. It lasts from 0 to 2 s and from 3 to 6 s.
    envelope = np.repeat([1, 1, 0, 1, 1, 1, 0, 0, 0, 0], 16_000)
    samples = np.random.default_rng(0).normal(0, 0.1 * envelope).astype(np.float32)
    (mel,) = whisper_model.window_encoder.compute_mels([samples], [0])
    _, advance_s = finalize_segments([Segment("a", 0, end_s)], 10, measure_activity_after_s(mel, end_s))
    assert advance_s == expected_advance_s
