"""Check a run against the device's memory: by estimate before weights load, and by a trial before the first step."""

import gc
import heapq
import logging
import os
from collections.abc import Sequence
from dataclasses import replace

import peft
import torch
from torch import nn

from asr_ft.adapters.lora_config import count_adapter_parameters
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError
from asr_ft.models.base import ModelSpec
from asr_ft.models.batch import Batch
from asr_ft.models.placement import estimate_weight_bytes, select_placement
from asr_ft.runtime import distributed
from asr_ft.runtime.device import GB, Placement, get_available_memory
from asr_ft.training.arguments import TrainingSetup
from asr_ft.training.forward import TrainingForward
from asr_ft.training.memory_planner import MemoryPlanner
from asr_ft.training.parameters import count_trainable_parameters, list_full_tuning_parameters

log = logging.getLogger(__name__)

# The memory of the interpreter and its libraries, or of the CUDA context and workspaces.
RUNTIME_BYTES = round(0.9 * GB)
ADAM_MOMENT_COUNT = 2
# The gradient and Adam's moments of one float32 parameter.
OPTIMIZER_BYTES_PER_PARAMETER = (1 + ADAM_MOMENT_COUNT) * torch.float32.itemsize
# An adapter's parameter is also missing from the estimate of the base model's weights.
ADAPTER_BYTES_PER_PARAMETER = OPTIMIZER_BYTES_PER_PARAMETER + torch.float32.itemsize
# The maximum sequence length is estimated from this many of the longest recordings.
LENGTH_SAMPLE_COUNT = 8


def resolve_memory_limit(setup: TrainingSetup) -> int:
    """Return the memory limit in bytes. It is equal on all ranks, so that they select the same placement."""
    device = setup.args.device
    limit_bytes = min(distributed.run_and_all_gather(lambda: get_available_memory(device)))
    if device.type == "cpu":
        limit_bytes //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if setup.memory_config.limit_gb:
        limit_bytes = min(limit_bytes, round(setup.memory_config.limit_gb * GB))
    return limit_bytes


def set_cuda_memory_fraction(setup: TrainingSetup, limit_bytes: int) -> None:
    """Make this process's CUDA allocator enforce `limit_bytes` if `memory.limit_gb` is set."""
    device = setup.args.device
    if device.type != "cuda":
        return
    # Without a limit, this resets the fraction that the previous job of a sweep may have set.
    fraction = 1.0
    if setup.memory_config.limit_gb:
        fraction = (limit_bytes - RUNTIME_BYTES) / torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(fraction)


def create_memory_planner(
    spec: ModelSpec,
    setup: TrainingSetup,
    peft_config: peft.PeftConfig | None,
    recordings: Sequence[Recording],
    limit_bytes: int,
) -> tuple[MemoryPlanner, Placement]:
    """Return a planner and a placement with which the longest of `recordings` trains within `limit_bytes`.

    If no placement fits, a UserError lists the configurations that would fit.
    """
    args = setup.args
    activation_planner = MemoryPlanner(
        spec,
        setup.memory_config,
        setup.compute_dtype.itemsize,
        can_offload=args.device.type == "cuda",
        limit_bytes=limit_bytes,
        has_dropout=getattr(peft_config, "lora_dropout", 0) > 0,
        device=args.device,
    )
    activation_bytes = activation_planner.estimate_min_activation_bytes([_estimate_max_length(spec, recordings)])
    state_bytes = _estimate_training_state_bytes(spec, peft_config)
    shard_count = args.world_size if args.fsdp else 1
    working_bytes = RUNTIME_BYTES + state_bytes // shard_count + activation_bytes
    may_quantize = peft_config is not None and not args.fsdp
    placement = select_placement(spec, args.device, setup.weight_dtype, limit_bytes, working_bytes, may_quantize)
    static_bytes = RUNTIME_BYTES + (estimate_weight_bytes(spec, placement) + state_bytes) // shard_count
    return replace(activation_planner, static_bytes=static_bytes), placement


def _estimate_training_state_bytes(spec: ModelSpec, peft_config: peft.PeftConfig | None) -> int:
    if peft_config is not None:
        return count_adapter_parameters(spec, peft_config) * ADAPTER_BYTES_PER_PARAMETER
    parameters = list_full_tuning_parameters(spec, spec.meta_model)
    return sum(parameter.numel() for parameter in parameters) * OPTIMIZER_BYTES_PER_PARAMETER


def _estimate_max_length(spec: ModelSpec, recordings: Sequence[Recording]) -> int:
    """Return the maximum sequence length among the first windows of the longest `recordings`.

    The windows are approximate, because `create_windows` may need the weights.
    """
    lengths = []
    for recording in heapq.nlargest(LENGTH_SAMPLE_COUNT, recordings, key=lambda recording: recording.known_duration_s):
        segments = tuple(segment for segment in recording.segments if (segment.end_s or 0) <= spec.max_window_s)
        window = replace(recording, duration_s=min(recording.known_duration_s, spec.max_window_s), segments=segments)
        lengths.append(spec.collator.get_sequence_length(window))
    return max(lengths)


def calibrate_memory_plan(forward: TrainingForward, module: nn.Module, batch: Batch, setup: TrainingSetup) -> None:
    """Run `batch` forward and backward through `module`, and lower the limit of `forward`'s planner until it fits."""
    lengths = batch.sequence_lengths
    while not _try_forward_backward(module, batch, setup):
        gc.collect()
        torch.cuda.empty_cache()
        planner = forward.planner.reduce_limit(lengths)
        if planner is None:
            raise UserError(
                f"The largest batch ({sum(lengths):,} positions) does not fit the GPU with "
                f"{forward.planner.select_plan(lengths)}. Lower data.max_batch_tokens, data.max_audio_length or "
                "trainer.per_device_train_batch_size, or set model.quantization=4bit."
            )
        forward.set_planner(planner)
        log.warning("The largest batch did not fit. New memory plan: %s", planner.format_plan(lengths))


def _try_forward_backward(module: nn.Module, batch: Batch, setup: TrainingSetup) -> bool:
    """Return whether a training step on `batch` fits the memory. It leaves no gradients and consumes no randomness."""
    device = setup.args.device
    # The optimizer allocates its state only after the first step.
    optimizer_state_placeholder = torch.empty(ADAM_MOMENT_COUNT * count_trainable_parameters(module), device=device)
    module.train()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            with torch.autocast(device.type, setup.compute_dtype, setup.uses_autocast):
                loss = module(batch=batch.move_to(device))
            loss.backward()
    except torch.OutOfMemoryError:
        return False
    finally:
        del optimizer_state_placeholder
        module.zero_grad()
    return True
