"""Background decoding of many recordings."""

import os
from dataclasses import replace

import numpy as np
import pytest

from asr_ft.data import audio_loader
from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.data.readers import read_recordings
from asr_ft.testing.synthetic import SAMPLE_RATE


@pytest.mark.parametrize("core_count", [pytest.param(1, id="thread"), pytest.param(16, id="processes")])
def test_load_waveforms_yields_time_ranges_in_order(core_count, corpus, monkeypatch):
    monkeypatch.setattr(audio_loader, "MIN_PARALLEL_DECODE_S", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(core_count), raising=False)
    recordings = resolve_durations(read_recordings([corpus]))
    recordings.append(replace(recordings[-1], offset_s=1.0, duration_s=0.5))
    waveforms = list(audio_loader.load_waveforms(recordings, SAMPLE_RATE))
    expected_lengths = [round(SAMPLE_RATE * recording.known_duration_s) for recording in recordings]
    assert [len(waveform) for waveform in waveforms] == expected_lengths
    assert np.array_equal(waveforms[-1], waveforms[-2][SAMPLE_RATE : SAMPLE_RATE + SAMPLE_RATE // 2])
