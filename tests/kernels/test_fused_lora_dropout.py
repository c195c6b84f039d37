"""The fused LoRA layer applies dropout only in training, and its backward pass uses the same mask."""

import peft
import pytest
import torch
from torch import nn

from asr_ft.kernels.fused_lora import fused_lora_forward


@pytest.fixture
def layer():
    config = peft.LoraConfig(r=2, lora_dropout=0.4, target_modules=["0"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(6, 5)))[0].double()


@pytest.fixture
def inputs():
    return torch.randn(2, 3, 6, dtype=torch.float64, requires_grad=True)


def run_seeded_forward(layer, inputs):
    torch.manual_seed(0)
    return fused_lora_forward(layer, inputs)


def test_fused_lora_gradients_match_finite_differences(layer, inputs):
    variables = (inputs, layer.lora_A.default.weight, layer.lora_B.default.weight)
    assert torch.autograd.gradcheck(lambda inputs, *_: run_seeded_forward(layer, inputs), variables)


def test_fused_lora_applies_dropout_in_training_mode(layer, inputs):
    training_output = run_seeded_forward(layer, inputs)
    assert not torch.allclose(training_output, layer.eval()(inputs))


def test_fused_lora_matches_peft_in_eval_mode(layer, inputs):
    layer.eval()
    torch.testing.assert_close(run_seeded_forward(layer, inputs), layer(inputs))
