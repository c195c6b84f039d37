"""Select, for each batch, the minimal activation recomputation that keeps it within the device's memory limit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from asr_ft.config.schema import MemoryConfig
from asr_ft.models.base import ActivationSize, ModelSpec
from asr_ft.runtime.device import GB

TILE_POSITIONS = 4096
# The backward pass of a layer allocates gradients of about this fraction of the layer's saved activations.
BACKWARD_FRACTION = 0.5
# With LoRA dropout, each adapter saves a separate copy of its input, and a mask.
DROPOUT_FACTOR = 1.3
# The fraction of memory that remains usable after allocator fragmentation.
USABLE_FRACTION = 0.92
# The loss computation holds this many tensors with the size of the last hidden states.
LOSS_INPUT_COPY_COUNT = 4
# Each backoff step multiplies the memory that is available for activations by this factor.
OOM_BACKOFF_FACTOR = 0.85
# The backoff stops when less than this fraction of the limit remains for activations.
MIN_ACTIVATION_FRACTION = 0.001
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class MemoryPlan:
    checkpointed_layer_count: int = 0
    """The number of leading layers that save only their input and are recomputed in the backward pass."""
    tile_mlp: bool = False
    """Whether the MLPs of checkpointed layers process TILE_POSITIONS positions at a time."""
    offload_activations: bool = False
    """Whether the inputs of checkpointed layers are stored in host memory."""

    def __str__(self) -> str:
        descriptions = [f"{self.checkpointed_layer_count or 'no'} layers checkpointed"]
        if self.tile_mlp:
            descriptions.append("tiled MLP")
        if self.offload_activations:
            descriptions.append("activations offloaded")
        return ", ".join(descriptions)


@dataclass(frozen=True)
class MemoryPlanner:
    """Estimates peak memory without weights. Each `lengths` parameter holds the sequence lengths of one batch."""

    spec: ModelSpec
    memory_config: MemoryConfig
    itemsize: int
    """The size of an activation element, in bytes."""
    can_offload: bool
    limit_bytes: float = 0
    has_dropout: bool = False
    static_bytes: int = 0
    """The memory that no plan affects: the runtime, weights, gradients and optimizer state."""
    device: torch.device = _CPU

    def select_plan(self, lengths: Sequence[int]) -> MemoryPlan:
        """Return the fastest plan that fits `limit_bytes`, or else the plan with the lowest peak memory."""
        sizes = self.spec.estimate_activation_sizes(lengths, self.device)
        plans = list(self._iter_candidate_plans(sizes))
        for plan in plans:
            if self.static_bytes + self._estimate_activation_bytes(sizes, lengths, plan) <= self.limit_bytes:
                return plan
        return plans[-1]

    def reduce_limit(self, lengths: Sequence[int]) -> MemoryPlanner | None:
        """Return a copy whose lower `limit_bytes` selects another plan for `lengths`, or None if no limit does."""
        current_plan = self.select_plan(lengths)
        planner = self
        while planner.select_plan(lengths) == current_plan:
            activation_bytes = (planner.limit_bytes - self.static_bytes) * OOM_BACKOFF_FACTOR
            if activation_bytes < self.limit_bytes * MIN_ACTIVATION_FRACTION:
                return None
            planner = replace(self, limit_bytes=self.static_bytes + activation_bytes)
        return planner

    def estimate_min_activation_bytes(self, lengths: Sequence[int]) -> int:
        sizes = self.spec.estimate_activation_sizes(lengths, self.device)
        return min(self._estimate_activation_bytes(sizes, lengths, plan) for plan in self._iter_candidate_plans(sizes))

    def estimate_peak_bytes(self, lengths: Sequence[int]) -> int:
        sizes = self.spec.estimate_activation_sizes(lengths, self.device)
        return self.static_bytes + self._estimate_activation_bytes(sizes, lengths, self.select_plan(lengths))

    def has_graph_headroom(self, lengths: Sequence[int]) -> bool:
        """Return whether the activations fit twice. CUDA graphs have a memory pool that eager batches cannot use."""
        return 2 * self.estimate_peak_bytes(lengths) - self.static_bytes <= self.limit_bytes

    def find_tileable_layers(self) -> set[str]:
        """Return the names of the layers whose `mlp` module can be tiled."""
        return {size.name for size in self.spec.estimate_activation_sizes([1], self.device) if size.mlp_elements}

    def format_plan(self, lengths: Sequence[int]) -> str:
        return (
            f"{self.estimate_peak_bytes(lengths) / GB:.1f} of {self.limit_bytes / GB:.1f} GB for the largest batch "
            f"({sum(lengths):,} positions): {self.select_plan(lengths)}"
        )

    def _iter_candidate_plans(self, sizes: Sequence[ActivationSize]) -> Iterator[MemoryPlan]:
        """Yield the plans that `memory_config` allows, from the fastest to the most memory-efficient."""
        config = self.memory_config
        if config.checkpoint_layers is not None:
            layer_counts = [min(config.checkpoint_layers, len(sizes))]
        elif config.tile_mlp or config.offload:
            layer_counts = [len(sizes)]
        else:
            layer_counts = list(range(len(sizes) + 1))
        must_offload = bool(config.offload) and self.can_offload
        for layer_count in layer_counts:
            yield MemoryPlan(layer_count, bool(config.tile_mlp), must_offload)
        may_tile = config.tile_mlp is not False and any(size.mlp_elements for size in sizes)
        may_offload = config.offload is not False and self.can_offload
        yield MemoryPlan(layer_counts[-1], may_tile, must_offload)
        yield MemoryPlan(layer_counts[-1], may_tile, may_offload)

    def _estimate_activation_bytes(
        self, sizes: Sequence[ActivationSize], lengths: Sequence[int], plan: MemoryPlan
    ) -> int:
        """Return the backward pass's peak: one layer's working set plus the saved activations of earlier layers."""
        dropout_factor = DROPOUT_FACTOR if self.has_dropout else 1.0
        retained_elements = 0.0
        peak_elements = 0.0
        for index, size in enumerate(sizes):
            is_checkpointed = index < plan.checkpointed_layer_count
            working_elements = size.saved_elements * dropout_factor
            if is_checkpointed and plan.tile_mlp:
                working_elements -= size.mlp_elements * dropout_factor * max(0, 1 - TILE_POSITIONS / sum(lengths))
            peak_elements = max(peak_elements, retained_elements + working_elements * (1 + BACKWARD_FRACTION))
            if not is_checkpointed:
                retained_elements += working_elements
            elif not plan.offload_activations:
                retained_elements += size.input_elements
        loss_input_bytes = LOSS_INPUT_COPY_COUNT * sizes[-1].input_elements * self.itemsize
        loss_bytes = self.spec.estimate_loss_bytes(self.itemsize) + loss_input_bytes
        peak_bytes = max(peak_elements * self.itemsize, retained_elements * self.itemsize + loss_bytes)
        return round(peak_bytes / USABLE_FRACTION)
