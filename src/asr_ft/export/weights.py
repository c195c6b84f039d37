"""Run the LoRA merge of an export one tensor at a time, and write the result as safetensors shards."""

import copy
import json
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from asr_ft.adapters.adapter import (
    PEFT_KEY_PREFIX,
    Adapter,
    get_adapter_layers,
    merge_layer,
    replace_weights_with_placeholders,
)
from asr_ft.errors import UserError
from asr_ft.models.base import ModelSpec
from asr_ft.runtime.compat import copy_module_sharing_weights
from asr_ft.runtime.weight_files import TensorReaders, open_lazy_tensors


def iter_merged_tensors(spec: ModelSpec, adapter: Adapter | None) -> Iterator[tuple[str, Tensor]]:
    """Yield the state dict items of the model of `spec` merged with `adapter`, in the dtypes of the base weights.

    A tied weight is omitted if it still equals the weight that it is tied to.
    """
    checkpoint_readers = open_lazy_tensors(spec.download_weights())
    readers = {spec.to_model_key(key): read_tensor for key, read_tensor in checkpoint_readers.items()}
    tied_keys = get_tied_weights(spec)
    for target_key, source_key in tied_keys.items():
        if source_key in readers:
            readers.setdefault(target_key, readers[source_key])
    if adapter is None:
        tensors: Iterable[tuple[str, Tensor]] = ((key, read_tensor()) for key, read_tensor in readers.items())
    elif adapter.reads_base_weights:
        tensors = _merge_in_memory(spec, adapter, readers)
    else:
        tensors = _merge_by_layer(spec, adapter, readers)
    tied_tensors = {}
    for key, tensor in tensors:
        if key in tied_keys or key in tied_keys.values():
            tied_tensors[key] = tensor
        if key not in tied_keys:
            yield key, tensor
    for target_key, source_key in tied_keys.items():
        if target_key in tied_tensors and not tied_tensors[target_key].equal(tied_tensors[source_key]):
            yield target_key, tied_tensors[target_key]


def get_tied_weights(spec: ModelSpec) -> dict[str, str]:
    """Map the key of each tied weight of `spec` to the key of the weight whose storage it shares."""
    return getattr(spec.meta_model, "all_tied_weights_keys", {})


def _merge_by_layer(spec: ModelSpec, adapter: Adapter, readers: TensorReaders) -> Iterator[tuple[str, Tensor]]:
    """Yield the merged tensors, with the base weights of only one layer in memory at a time."""
    layers = get_adapter_layers(adapter.attach_to_placeholder(spec.meta_model, spec.model_config.path))
    # An adapter may also replace base tensors, through PEFT's `bias` and `modules_to_save`.
    replacements = {
        key.removeprefix(PEFT_KEY_PREFIX).replace(".base_layer.", "."): tensor
        for key, tensor in adapter.weights.items()
    }

    def read_tensor(key: str) -> Tensor:
        tensor = readers[key]()
        return replacements[key].to(tensor.dtype, copy=True) if key in replacements else tensor

    for key in readers:
        module_name, _, tensor_name = key.rpartition(".")
        if module_name not in layers:
            yield key, read_tensor(key)
        elif tensor_name == "weight":
            base_layer = layers[module_name].get_base_layer()
            for name, _ in list(base_layer.named_parameters()):
                setattr(base_layer, name, nn.Parameter(read_tensor(f"{module_name}.{name}"), requires_grad=False))
            yield from merge_layer(layers[module_name]).state_dict(prefix=f"{module_name}.").items()
            replace_weights_with_placeholders(base_layer)


def _merge_in_memory(spec: ModelSpec, adapter: Adapter, readers: TensorReaders) -> Iterator[tuple[str, Tensor]]:
    """Load all base weights and yield the merged tensors, for an `adapter` that cannot be attached to placeholders."""
    base_tensors = {key: read_tensor() for key, read_tensor in readers.items()}
    base_model = copy_module_sharing_weights(spec.meta_model)
    # PEFT records in the config that it has untied the weights.
    base_model.config = copy.deepcopy(base_model.config)
    base_model.load_state_dict(base_tensors, strict=False, assign=True)
    try:
        with warnings.catch_warnings():
            # Tied weights were read as separate tensors, and the caller ties them again if they are equal.
            warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
            merged_tensors = adapter.attach_to(base_model, spec.model_config.path).merge_and_unload().state_dict()
    except NotImplementedError as error:
        raise UserError(
            f"{adapter.directory}: PEFT cannot merge this adapter ({error}). Use it unmerged, as `lora_path`."
        ) from error
    for key, base_tensor in base_tensors.items():
        yield key, merged_tensors.get(key, base_tensor).to(base_tensor.dtype, copy=True)


def write_shards(directory: Path, tensors: Iterable[tuple[str, Tensor]], max_shard_bytes: float) -> set[str]:
    """Write `tensors` to `directory` in transformers' layout, and return their keys. Only one shard is buffered."""
    # The final file names contain the shard count, which is known only at the end.
    keys_by_temporary_path: dict[Path, list[str]] = {}
    buffer: dict[str, Tensor] = {}
    total_bytes = 0

    def flush_buffer() -> None:
        temporary_path = directory / f"{len(keys_by_temporary_path)}.shard"
        save_file(buffer, temporary_path, {"format": "pt"})
        keys_by_temporary_path[temporary_path] = list(buffer)
        buffer.clear()

    for key, tensor in tensors:
        buffered_bytes = sum(buffered_tensor.nbytes for buffered_tensor in buffer.values())
        if buffer and buffered_bytes + tensor.nbytes > max_shard_bytes:
            flush_buffer()
        buffer[key] = tensor.contiguous()
        total_bytes += tensor.nbytes
    flush_buffer()

    shard_count = len(keys_by_temporary_path)
    weight_map: dict[str, str] = {}
    for shard_number, (temporary_path, keys) in enumerate(keys_by_temporary_path.items(), start=1):
        suffix = "" if shard_count == 1 else f"-{shard_number:05d}-of-{shard_count:05d}"
        shard_path = temporary_path.rename(directory / f"model{suffix}.safetensors")
        weight_map |= dict.fromkeys(keys, shard_path.name)
    if shard_count > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return set(weight_map)
