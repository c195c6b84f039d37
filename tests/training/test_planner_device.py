"""The dependence of the memory planner's estimates on the device type."""

import pytest
import torch

from asr_ft.config.schema import MemoryConfig, ModelConfig
from asr_ft.models.registry import create_spec
from asr_ft.models.speech_llm import kernels
from asr_ft.training.memory_planner import MemoryPlanner


def estimate_peak_bytes(spec, device_type):
    planner = MemoryPlanner(
        spec, MemoryConfig(), 4, can_offload=False, limit_bytes=1e12, device=torch.device(device_type)
    )
    return planner.estimate_peak_bytes([700])


@pytest.mark.parametrize("fixture_name", ["whisper", "vibevoice"])
def test_planner_estimates_more_memory_on_cpu_than_on_cuda(fixture_name, request, monkeypatch):
    """On a CPU, Whisper saves its attention scores for the backward pass, and VibeVoice has no Liger kernels."""
    monkeypatch.setattr(kernels, "is_package_available", lambda _: True)
    spec = create_spec(ModelConfig(path=str(request.getfixturevalue(fixture_name))))
    assert estimate_peak_bytes(spec, "cpu") > estimate_peak_bytes(spec, "cuda")
