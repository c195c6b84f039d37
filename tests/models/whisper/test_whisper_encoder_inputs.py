"""Log-mel features without padding, and padding subsampling."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr_ft.models.whisper.features import pad_and_stack_mels
from asr_ft.models.whisper.padding_subsampling import MAX_SOURCE_POSITIONS, TRAINING_SUBSAMPLER
from tests.support.audio import generate_sine

FRAME_COUNTS = st.integers(3, 3000)


def select_positions(frame_count, use_jitter):
    return TRAINING_SUBSAMPLER.select_positions(frame_count, np.random.default_rng(0) if use_jitter else None)


@pytest.mark.slow
@given(st.integers(1, 480_000))
def test_compute_mels_extends_to_the_upstream_features(whisper_model, sample_count):
    samples = np.random.default_rng(0).normal(0, 0.1, sample_count).astype(np.float32)
    expected = whisper_model.spec.extractor(samples, sampling_rate=16_000, return_tensors="pt").input_features
    mel, _ = whisper_model.window_encoder.compute_mels([samples, generate_sine(9)], [0, 0])
    torch.testing.assert_close(pad_and_stack_mels([mel], 3000), expected)


@given(FRAME_COUNTS, st.booleans())
def test_select_positions_agrees_with_count_positions(frame_count, use_jitter):
    positions, _ = select_positions(frame_count, use_jitter)
    assert len(positions) == TRAINING_SUBSAMPLER.count_positions(frame_count)


@given(FRAME_COUNTS, st.booleans())
def test_select_positions_increases_to_the_last_position(frame_count, use_jitter):
    positions, _ = select_positions(frame_count, use_jitter)
    assert (np.diff(positions) > 0).all()
    assert positions[-1] == MAX_SOURCE_POSITIONS - 1


@given(FRAME_COUNTS, st.booleans())
def test_select_positions_weights_represent_every_position_once(frame_count, use_jitter):
    _, weights = select_positions(frame_count, use_jitter)
    assert weights.sum() == pytest.approx(MAX_SOURCE_POSITIONS)
    assert (weights[: frame_count // 2] == 1).all()
