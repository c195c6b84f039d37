"""Read tensors from safetensors and pickle files."""

import pickle
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from asr_ft.errors import UserError

type TensorReaders = dict[str, Callable[[], Tensor]]
"""For each state dict key, a function that reads its tensor into memory."""


def open_lazy_tensors(paths: Sequence[Path]) -> TensorReaders:
    """Return a reader for each tensor in the files at `paths`, without reading any tensor."""
    readers: TensorReaders = {}
    for path in paths:
        if path.suffix == ".safetensors":
            keys = safe_open(path, "pt").keys()
            readers |= {key: partial(_read_safetensors_entry, path, key) for key in keys}
        else:
            readers |= {key: tensor.clone for key, tensor in load_state_dict(path).items()}
    return readers


def _read_safetensors_entry(path: Path, key: str) -> Tensor:
    # Reopening the file for each tensor releases its memory map, so that the pages already read do not stay resident.
    with safe_open(path, "pt") as file:
        return file.get_tensor(key).clone()


def load_state_dict(path: Path) -> dict[str, Tensor]:
    """Memory-map the safetensors or pickle file at `path`. With `weights_only`, unpickling runs no arbitrary code."""
    if path.suffix == ".safetensors":
        return load_file(path)
    try:
        # torch's format from before version 1.6 cannot be memory-mapped.
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        raise UserError(f"{path}: is corrupt, or contains objects other than tensors. It is not loaded.") from error
    state_dict = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(state_dict, dict) or not all(map(torch.is_tensor, state_dict.values())):
        raise UserError(f"{path}: is not a state dict of tensors. Save the model with save_pretrained.")
    return state_dict
