"""oneDNN's linear layers give the results of PyTorch's default ones."""

import pytest
import torch
from torch import nn

from asr_ft.kernels import cpu_linear


@pytest.mark.parametrize("max_packed_bytes", [0, cpu_linear.MAX_PACKED_BYTES], ids=["unpacked", "packed"])
@pytest.mark.parametrize("shape", [(1, 384), (3, 5, 384), (cpu_linear.MAX_ONEDNN_ROWS + 1, 384)], ids=str)
@torch.inference_mode()
def test_copy_matches_the_original_module(shape, max_packed_bytes, monkeypatch):
    monkeypatch.setattr(cpu_linear, "MAX_PACKED_BYTES", max_packed_bytes)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(384, 1000), nn.Linear(1000, 999, bias=False), nn.Linear(999, 4))
    inputs = torch.randn(shape)
    module_copy = cpu_linear.copy_with_onednn_linears(module)
    torch.testing.assert_close(module_copy(inputs), module(inputs))
    assert ["forward" in vars(layer) for layer in (*module_copy, *module)] == [True, True] + 4 * [False]
