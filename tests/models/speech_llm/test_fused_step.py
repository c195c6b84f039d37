"""The fused decode step against the eager one, and its fallbacks. On a CPU, Triton interprets the kernels."""

from types import SimpleNamespace

import peft
import pytest
import torch

from asr_ft import Transcriber
from asr_ft.models.speech_llm import fused_step
from tests.support.adapters import write_adapter
from tests.support.constants import DEVICES
from tests.support.generation import create_tone_request, prefill_requests

decode_attention = pytest.importorskip("asr_ft.kernels.decode_attention")
pytestmark = pytest.mark.slow

ADAPTER_CONFIGS = {
    "lora": {"r": 3, "lora_alpha": 7, "target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]},
    "dora": {"r": 2, "use_dora": True, "target_modules": ["k_proj", "down_proj"]},
}


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton interprets kernels only on a machine without a GPU")
    return request.param


@pytest.fixture
def load_runner(vibevoice, device, monkeypatch):
    monkeypatch.setattr(fused_step, "FUSED_DEVICE_TYPES", (device,))
    monkeypatch.setattr("asr_ft.adapters.adapter.MERGED_COPY_BYTES", 0)
    # Few splits keep the interpreter fast, and give each split several blocks.
    monkeypatch.setattr(decode_attention, "SPLIT_COUNT", 2)

    def load(lora_path=None):
        return Transcriber(vibevoice, lora_path, device=device, precision="float32").get_runners().main

    return load


@torch.inference_mode()
def decode_steps(runner, draft_counts):
    """Return the logits of two steps, for one request with each of `draft_counts`."""
    runner.decode_tokens = 128
    requests = [create_tone_request(runner, 0.5 + index) for index in range(len(draft_counts))]
    prefill_requests(runner, requests)
    logits = []
    for step in range(2):
        for request, draft_count in zip(requests, draft_counts, strict=True):
            request.hypotheses[0].append_token(50 + step, 0.0)
            request.expected_ids = range(60, 61 + step + draft_count)
        logits.append(runner.decode(requests).clone())
    return torch.cat(logits)


def assert_matches_eager_step(runner, draft_counts=(0,)):
    actual = decode_steps(runner, draft_counts)
    eager_runner = runner.model.create_runner()
    eager_runner.fused_step.kernel_guard.is_enabled = False
    torch.testing.assert_close(actual, decode_steps(eager_runner, draft_counts), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("draft_counts", [(0,), (9, 0, 2)], ids=str)
def test_fused_step_matches_eager_step(load_runner, device, draft_counts):
    runner = load_runner()
    assert_matches_eager_step(runner, draft_counts)
    assert runner.fused_step.kernel_guard.is_enabled
    assert runner.fused_step.graph_guard.is_enabled == (device == "cuda")


@pytest.mark.parametrize("adapter_name", ADAPTER_CONFIGS)
def test_fused_step_applies_adapter(load_runner, vibevoice, adapter_name, tmp_path):
    write_adapter(tmp_path, vibevoice, peft.LoraConfig(**ADAPTER_CONFIGS[adapter_name], init_lora_weights=False))
    runner = load_runner(tmp_path)
    assert_matches_eager_step(runner)
    assert runner.fused_step.kernel_guard.is_enabled


def raise_launch_error(*_):
    raise RuntimeError("CUDA error: no kernel image is available\nfor execution on the device")


def compute_wrong_swiglu(gate_and_up):
    return 100 * gate_and_up.chunk(2, dim=1)[0]


def compute_nan_swiglu(gate_and_up):
    return torch.nan * gate_and_up.chunk(2, dim=1)[0]


@pytest.mark.parametrize("faulty_kernel", [raise_launch_error, compute_wrong_swiglu, compute_nan_swiglu])
def test_faulty_kernel_falls_back_with_one_log_line(load_runner, faulty_kernel, monkeypatch, caplog):
    monkeypatch.setattr(decode_attention, "compute_swiglu", faulty_kernel)
    assert_matches_eager_step(load_runner())
    (line,) = caplog.text.splitlines()
    assert "Disabled the fused decode kernels" in line


def capture_stale_graph(function, pool):
    """Return a graph whose replay does not recompute its output."""
    return SimpleNamespace(replay=lambda: None), function()


@pytest.mark.parametrize("faulty_capture", [raise_launch_error, capture_stale_graph])
def test_faulty_graph_falls_back_to_kernels_with_one_log_line(load_runner, faulty_capture, monkeypatch, caplog):
    monkeypatch.setattr(fused_step, "capture_cuda_graph", faulty_capture)
    runner = load_runner()
    runner.fused_step.graph_guard.is_enabled = True
    assert_matches_eager_step(runner)
    (line,) = caplog.text.splitlines()
    assert "Disabled the CUDA graphs" in line
    assert runner.fused_step.kernel_guard.is_enabled


def test_graph_is_captured_once_for_each_shape(load_runner, device, monkeypatch):
    captured_functions = []
    capture_cuda_graph = fused_step.capture_cuda_graph

    def record_capture(function, pool):
        captured_functions.append(function)
        if device == "cuda":
            return capture_cuda_graph(function, pool)
        output = function()
        return SimpleNamespace(replay=lambda: output.copy_(function())), output

    monkeypatch.setattr(fused_step, "capture_cuda_graph", record_capture)
    runner = load_runner()
    runner.fused_step.graph_guard.is_enabled = True
    assert_matches_eager_step(runner, (1,))
    assert_matches_eager_step(runner, (3,))
    assert len(captured_functions) == 1
    assert runner.fused_step.graph_guard.is_enabled
