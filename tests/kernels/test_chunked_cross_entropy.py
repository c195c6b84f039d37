"""The chunked cross-entropy equals torch's cross-entropy of the full logits."""

import pytest
import torch
import torch.nn.functional as F

from asr_ft.kernels.cross_entropy import IGNORE_INDEX, compute_chunked_cross_entropy


@pytest.fixture
def inputs():
    """The hidden states and the LM head's weight."""
    torch.manual_seed(0)
    return [torch.randn(11, 8, requires_grad=True), torch.randn(30, 8, requires_grad=True)]


@pytest.fixture(params=[0.0, 0.1], ids=["no_smoothing", "label_smoothing"])
def losses(request, inputs, monkeypatch):
    """The chunked loss and torch's loss."""
    monkeypatch.setattr("asr_ft.kernels.cross_entropy.CHUNK_POSITIONS", 4)
    labels = torch.randint(30, (11,)).index_fill(0, torch.tensor([0, 5]), IGNORE_INDEX)
    actual = compute_chunked_cross_entropy(*inputs, labels, request.param)
    expected = F.cross_entropy(F.linear(*inputs), labels, reduction="sum", label_smoothing=request.param)
    return actual, expected


def test_chunked_loss_matches_torch(losses):
    torch.testing.assert_close(*losses)


def test_chunked_gradients_match_torch(losses, inputs):
    actual, expected = losses
    torch.testing.assert_close(torch.autograd.grad(3 * actual, inputs), torch.autograd.grad(3 * expected, inputs))
