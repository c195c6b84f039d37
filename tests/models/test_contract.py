"""Every model family must reproduce the losses, gradients and cached outputs of its upstream implementation."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F

from asr_ft.models.registry import SPEC_CLASS_PATHS
from tests.models.contract_cases import GraniteCase, VibeVoiceCase, VoxCPMCase, WhisperCase, create_recordings
from tests.models.granite_speech import GraniteSpec

pytestmark = pytest.mark.xdist_group("contract")

CASE_CLASSES = {
    "vibevoice_asr": VibeVoiceCase,
    "whisper": WhisperCase,
    "voxcpm": VoxCPMCase,
    # This is not a registered family. It fails wherever the speech LLM base assumes Qwen2.
    "granite": GraniteCase,
}
TOLERANCES = {"atol": 1e-4, "rtol": 1e-3}


@pytest.fixture(scope="module")
def get_case(request, corpus):
    """A function that returns the case of a family, which is created once."""
    return cache(lambda family: CASE_CLASSES[family](request, create_recordings(corpus)))


@pytest.fixture(scope="module", params=CASE_CLASSES)
def case(request, get_case):
    return get_case(request.param)


@pytest.fixture(scope="module")
def actual_step(case):
    return case.run_step()


@pytest.fixture(scope="module")
def expected_step(case):
    return case.run_upstream_step()


def assert_losses_close(actual_step, expected_step):
    assert actual_step.losses == pytest.approx(expected_step.losses, rel=1e-5)


def assert_outputs_close(actual_outputs, expected_outputs):
    torch.testing.assert_close(actual_outputs, expected_outputs, **TOLERANCES)


@pytest.mark.parametrize("family", SPEC_CLASS_PATHS)
def test_registered_family_has_contract_case(family):
    assert family in CASE_CLASSES


@pytest.mark.slow
def test_losses_match_upstream(actual_step, expected_step):
    assert_losses_close(actual_step, expected_step)


@pytest.mark.slow
def test_gradients_match_upstream(actual_step, expected_step):
    assert any(gradient.any() for gradient in expected_step.gradients.values())
    torch.testing.assert_close(actual_step.gradients, expected_step.gradients, **TOLERANCES)


@pytest.mark.slow
def test_cached_outputs_match_upstream(case):
    assert_outputs_close(case.compute_cached_outputs(), case.compute_upstream_outputs())


@pytest.mark.parametrize("attn_implementation", ["sdpa", "eager"])
def test_granite_cached_logits_match_upstream_on_every_attention_path(get_case, attn_implementation):
    case = get_case("granite")
    assert_outputs_close(case.compute_cached_outputs(attn_implementation), case.compute_upstream_outputs())


@pytest.fixture(params=["logit_scale", "attention_scale"])
def case_without_scale(request, get_case, monkeypatch):
    """The Granite case, in which asr_ft uses Qwen2's value for one scale. Upstream's eager decoder is not affected."""
    case = get_case("granite")
    compute_attention = F.scaled_dot_product_attention

    def compute_attention_with_default_scale(*arguments, scale=None, **options):
        return compute_attention(*arguments, **options)

    if request.param == "logit_scale":
        monkeypatch.setattr(GraniteSpec, "logit_scale", 1.0)
    else:
        monkeypatch.setattr(F, "scaled_dot_product_attention", compute_attention_with_default_scale)
    return case


def test_loss_comparison_detects_dropped_scale(case_without_scale):
    steps = (case_without_scale.run_step(), case_without_scale.run_upstream_step())
    with pytest.raises(AssertionError):
        assert_losses_close(*steps)


def test_cached_logits_comparison_detects_dropped_scale(case_without_scale):
    outputs = (case_without_scale.compute_cached_outputs(), case_without_scale.compute_upstream_outputs())
    with pytest.raises(AssertionError, match="not close"):
        assert_outputs_close(*outputs)
