"""Resolve a model's device and dtype, and manage that device's memory, RNG, attention kernels and CUDA graphs."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from asr_ft.errors import UserError
from asr_ft.runtime.compat import has_avx512_bf16

GB = 1e9
# The compute capability of Ampere GPUs.
FLASH_ATTN_MIN_CAPABILITY = (8, 0)
_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Placement:
    """The device, dtype and quantization of a model's weights."""

    device: torch.device
    dtype: torch.dtype
    load_in_4bit: bool = False

    def __str__(self) -> str:
        precision = str(self.dtype).removeprefix("torch.")
        quantization = " with 4-bit weights" if self.load_in_4bit else ""
        return f"{self.device} in {precision}{quantization}"

    @property
    def has_flash_attn(self) -> bool:
        """Whether FlashAttention 2 is usable. If it is requested but unusable, transformers downloads a kernel."""
        if self.device.type != "cuda" or self.dtype == torch.float32:
            return False
        return torch.cuda.get_device_capability(self.device) >= FLASH_ATTN_MIN_CAPABILITY and _can_import_flash_attn()


def _can_import_flash_attn() -> bool:
    from transformers.utils import is_flash_attn_2_available

    # This rejects old versions, and FlashAttention 4, whose module has the same name.
    if not is_flash_attn_2_available():
        return False
    try:
        importlib.import_module("flash_attn")
    except ImportError, OSError:
        # Its extension was built for another version of torch or CUDA.
        return False
    return True


def resolve_device(name: str = "auto") -> torch.device:
    """Return the device `name`, which must exist. `auto` selects the accelerator if there is one, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"{name}: not a valid device name. Set `device` to cpu, cuda, cuda:1 or mps.") from error
    if device.type == "cpu":
        return device
    has_device_type = accelerator is not None and accelerator.type == device.type
    if not has_device_type or (device.index or 0) >= torch.accelerator.device_count():
        raise UserError(f"{name}: this machine has no such device. Set `device` to auto or cpu.")
    return device


def resolve_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype that `precision` names.

    `auto` selects bfloat16 only if `device` supports it natively, because emulated bfloat16 is slower than float32.
    """
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "mps":
        return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float32
    return torch.bfloat16 if device.type == "cpu" and has_avx512_bf16() else torch.float32


def get_compute_dtype(weight: torch.Tensor) -> torch.dtype:
    """Return the dtype of a matrix product with `weight`, which autocast may override."""
    device_type = weight.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype


def get_available_memory(device: torch.device) -> int:
    """Return the bytes that this process can use on `device`, including those that it has already allocated."""
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return free_bytes + torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    memory = psutil.virtual_memory()
    available_bytes = min(memory.total, memory.available + psutil.Process().memory_info().rss)
    # In a container, psutil reports the host's memory.
    cgroup_limit = _CGROUP_LIMIT_PATH.read_text().strip() if _CGROUP_LIMIT_PATH.exists() else "max"
    return available_bytes if cgroup_limit == "max" else min(available_bytes, int(cgroup_limit))


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """Exclude cuDNN from the SDPA backends, because it takes 0.1 to 1 s to build a kernel for each new input shape."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and `device` with `seed` inside the context, and restore their states on exit."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(seed)
        yield


def capture_cuda_graph(
    function: Callable[[], torch.Tensor], pool: Any = None, skip_warmup: bool = False
) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """Capture `function` in the memory pool `pool`, and return the graph and the output tensor that each replay fills.

    `function` first runs once as a warmup, unless `skip_warmup` states that it has already run on the capture stream.
    """
    graph = torch.cuda.CUDAGraph()
    stream = _get_capture_stream(torch.cuda.current_device())
    if not skip_warmup:
        # CUDA libraries initialize lazily, and their initialization cannot be captured.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        return graph, function()


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return the one capture stream of a device. cuBLAS never frees the workspace that it allocates per stream."""
    return torch.cuda.Stream(device_index)


def is_package_available(package: str) -> bool:
    return find_spec(package) is not None
