"""Replay a batch's forward and backward pass as one CUDA graph.

On short clips a step consists of thousands of small kernels, and their launch overhead dominates its duration.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from asr_ft.models.batch import Batch
from asr_ft.runtime.device import capture_cuda_graph


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    static_batch: Batch
    static_loss: Tensor


class CUDAGraphLoss(nn.Module):
    """Captures `compute_loss` and its gradients for `module`, once for each set of tensor shapes in a batch.

    The control flow of `compute_loss` must depend only on those shapes.
    """

    def __init__(self, module: nn.Module, compute_loss: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.module = module
        self.forward = compute_loss
        self.trainable_parameters = {
            name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad
        }
        self.graphs_by_shapes: dict[tuple[object, ...], _CapturedGraph] = {}
        # Only one graph runs at a time and its outputs are copied immediately, so all graphs share a memory pool.
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.flat_gradients = torch.cat(
            [parameter.detach().flatten() for parameter in self.trainable_parameters.values()]
        )

    def replay(self, batch: Batch) -> Tensor:
        """Return the loss of `batch`, whose backward pass yields the gradients that the graph computed."""
        tensors = batch.get_tensors()
        shapes = tuple((name, tensor.shape) for name, tensor in tensors.items())
        if shapes not in self.graphs_by_shapes:
            self.graphs_by_shapes[shapes] = self._capture_graph(batch)
        captured_graph = self.graphs_by_shapes[shapes]
        for name, static_tensor in captured_graph.static_batch.get_tensors().items():
            static_tensor.copy_(tensors[name])
        captured_graph.graph.replay()
        return _PrecomputedGradients.apply(
            captured_graph.static_loss, self.flat_gradients.clone(), *self.trainable_parameters.values()
        )

    def _capture_graph(self, batch: Batch) -> _CapturedGraph:
        static_batch = batch.map_tensors(Tensor.clone)
        graph, static_loss = capture_cuda_graph(
            lambda: self._run_forward_backward(static_batch), self.memory_pool, skip_warmup=bool(self.graphs_by_shapes)
        )
        return _CapturedGraph(graph, static_batch, static_loss)

    def _run_forward_backward(self, batch: Batch) -> Tensor:
        # Detached aliases are needed because the parameters' autograd nodes belong to the default stream and to DDP.
        aliases = {name: parameter.detach().requires_grad_() for name, parameter in self.trainable_parameters.items()}
        loss = torch.func.functional_call(self, aliases, args=(batch,), tie_weights=False)
        gradients = torch.autograd.grad(loss, list(aliases.values()))
        torch.cat([gradient.flatten() for gradient in gradients], out=self.flat_gradients)
        return loss.detach()


class _PrecomputedGradients(torch.autograd.Function):
    """Connects a loss with known gradients to its parameters, so that gradient accumulation and DDP hooks run."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, flat_gradients: Tensor, *parameters: Tensor) -> Tensor:
        ctx.flat_gradients = flat_gradients
        ctx.shapes = [parameter.shape for parameter in parameters]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients = (ctx.flat_gradients * grad_output).split([shape.numel() for shape in ctx.shapes])
        return None, None, *(gradient.view(shape) for gradient, shape in zip(gradients, ctx.shapes, strict=True))
