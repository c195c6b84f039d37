"""Packing a Whisper batch, or padding it to a static shape, changes neither its loss nor its gradients."""

import pytest

from asr_ft.models.whisper import padding_subsampling
from asr_ft.models.whisper.attention import MAX_MATERIALIZED_LENGTH
from asr_ft.models.whisper.padding_subsampling import run_encoder
from tests.support.constants import DEVICES
from tests.training.gradient_harness import GradientHarness, assert_loss_and_gradients_close
from tests.training.helpers import build_whisper_overrides

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", DEVICES)]


@pytest.mark.parametrize("max_materialized_length", [0, MAX_MATERIALIZED_LENGTH])
def test_packed_clips_match_padded_clips(whisper, max_materialized_length, device, corpus, monkeypatch):
    harness = GradientHarness(build_whisper_overrides(whisper), corpus, device)
    monkeypatch.setattr("asr_ft.models.whisper.attention.MAX_MATERIALIZED_LENGTH", max_materialized_length)

    def run_step(packed):
        monkeypatch.setattr(padding_subsampling, "run_encoder", lambda *args: run_encoder(*args[:4], packed))
        return harness.run_optimized()

    assert_loss_and_gradients_close(run_step(packed=True), run_step(packed=False))


@pytest.mark.parametrize("padding", ["thinned", "exact"])
def test_static_shape_batch_matches_the_original(whisper, padding, device, corpus):
    harness = GradientHarness([*build_whisper_overrides(whisper), f"model.padding={padding}"], corpus, device)
    static_batch = harness.spec.pad_to_static_shape(harness.get_batch())
    with harness.create_forward():
        actual = harness.run_backward(harness.module(batch=static_batch))
    assert_loss_and_gradients_close(actual, harness.run_optimized())
