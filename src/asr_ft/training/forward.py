"""Patch a model's forward pass for training: the loss, fused LoRA, activation checkpointing and CUDA graphs.

The modules' classes and state dict keys do not change, so the Trainer saves, resumes and shards an upstream model.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from asr_ft.kernels.fused_lora import fused_lora_forward, is_fusable_lora_layer
from asr_ft.models.base import AnyModel, sum_weighted_losses
from asr_ft.models.batch import Batch
from asr_ft.models.protocols import SupportsStaticShapes
from asr_ft.runtime.patching import patch_forward
from asr_ft.training import memory_planner
from asr_ft.training.cuda_graphs import CUDAGraphLoss
from asr_ft.training.memory_planner import MemoryPlan, MemoryPlanner


class TrainingForward(ExitStack):
    """Inside this context, `model.module(batch=batch)` returns the weighted loss, summed over the batch's labels."""

    def __init__(
        self,
        model: AnyModel,
        planner: MemoryPlanner,
        label_smoothing: float = 0.0,
        use_cuda_graphs: bool = False,
        loss_weights: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.planner = planner
        self.graph_runner = CUDAGraphLoss(model.module, self._compute_loss) if use_cuda_graphs else None
        self.loss_terms: dict[str, Tensor] = {}
        """The unweighted terms of the last batch's loss, if the model has more than one."""
        self._label_smoothing = label_smoothing
        self._loss_weights = loss_weights or {}
        self._plan = MemoryPlan()
        self._is_suspended = False
        self._submodule_patches = ExitStack()

    def __enter__(self) -> Self:
        module = self.model.module
        # accelerate wraps this attribute in autocast, so it is installed only once and `_is_suspended` bypasses it.
        self.enter_context(patch_forward(module, partial(self._run_root_forward, module.forward)))
        self.enter_context(self._submodule_patches)
        self._patch_submodules()
        return self

    def set_planner(self, planner: MemoryPlanner) -> None:
        """Select the memory plans of later batches with `planner`. Captured CUDA graphs remain valid."""
        self.planner = planner

    @contextmanager
    def suspend_patches(self) -> Iterator[None]:
        """Restore the upstream forward pass inside this context, so that the model can generate."""
        self._submodule_patches.close()
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False
            self._patch_submodules()

    def _patch_submodules(self) -> None:
        module = self.model.module
        patches = self._submodule_patches
        patches.enter_context(self.model.patch_training_kernels())
        for lora_layer in filter(is_fusable_lora_layer, module.modules()):
            patches.enter_context(patch_forward(lora_layer, partial(fused_lora_forward, lora_layer)))
        tileable_names = self.planner.find_tileable_layers()
        for index, name in enumerate(self.model.spec.layer_names):
            layer = module.get_submodule(name)
            patches.enter_context(patch_forward(layer, partial(self._run_layer_forward, index, layer.forward)))
            if name in tileable_names:
                patches.enter_context(
                    patch_forward(layer.mlp, partial(self._run_mlp_forward, index, layer.mlp.forward))
                )

    def _run_root_forward(self, upstream_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        forward = upstream_forward if self._is_suspended else self._run_batch
        return forward(*args, **kwargs)

    def _run_batch(self, batch: Batch) -> Tensor:
        if not torch.is_grad_enabled():
            self._plan = MemoryPlan()
            return self._compute_loss(batch)
        self._plan = self.planner.select_plan(batch.sequence_lengths)
        spec = self.model.spec
        if self.graph_runner is not None and self._has_graph_memory(batch) and isinstance(spec, SupportsStaticShapes):
            return self.graph_runner.replay(spec.pad_to_static_shape(batch))
        return self._compute_loss(batch)

    def _has_graph_memory(self, batch: Batch) -> bool:
        return self._plan == MemoryPlan() and self.planner.has_graph_headroom(batch.sequence_lengths)

    def _compute_loss(self, batch: Batch) -> Tensor:
        loss_terms = self.model.compute_losses(batch, self._label_smoothing)
        if len(loss_terms) > 1:
            self.loss_terms = {name: term.detach() for name, term in loss_terms.items()}
        return sum_weighted_losses(loss_terms, self._loss_weights)

    def _run_layer_forward(
        self, layer_index: int, forward: Callable[..., Tensor], hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if layer_index >= self._plan.checkpointed_layer_count:
            return forward(hidden_states, *args, **kwargs)
        with save_on_cpu(pin_memory=hidden_states.is_cuda) if self._plan.offload_activations else nullcontext():
            return checkpoint(lambda inputs: forward(inputs, *args, **kwargs), hidden_states, use_reentrant=False)

    def _run_mlp_forward(self, layer_index: int, forward: Callable[[Tensor], Tensor], hidden_states: Tensor) -> Tensor:
        if layer_index >= self._plan.checkpointed_layer_count or not self._plan.tile_mlp:
            return forward(hidden_states)
        tiles = hidden_states.split(memory_planner.TILE_POSITIONS, dim=1)
        return torch.cat([checkpoint(forward, tile, use_reentrant=False) for tile in tiles], dim=1)
