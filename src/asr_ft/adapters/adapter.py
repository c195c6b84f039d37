"""Load a saved PEFT adapter, attach it strictly to a base model without modifying that model, and merge it."""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from torch import Tensor, nn

from asr_ft.adapters.lora_init import DATA_DEPENDENT_INITS, REPRODUCIBLE_INITS, get_init_name, reproduce_init
from asr_ft.errors import UserError
from asr_ft.progress import track_progress
from asr_ft.runtime.compat import copy_module_sharing_weights, import_bitsandbytes, skip_bitsandbytes_dispatch
from asr_ft.runtime.weight_files import load_state_dict

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER_WEIGHTS = "adapter_model.bin"
# PEFT prepends this to the base model's state dict keys.
PEFT_KEY_PREFIX = "base_model.model."
# If the base weights that an adapter targets total at most this size, inference uses merged copies of them, which
# removes the adapter's latency.
MERGED_COPY_BYTES = 500_000_000


@dataclass(frozen=True)
class Adapter:
    """The config and the state dict of the adapter that is saved in `directory`."""

    directory: Path
    config: peft.PeftConfig
    weights: dict[str, Tensor]

    @classmethod
    def from_directory(cls, directory: Path) -> Adapter:
        config_path = directory / ADAPTER_CONFIG
        weight_paths = [directory / name for name in (ADAPTER_WEIGHTS, PICKLED_ADAPTER_WEIGHTS)]
        weights_path = next(filter(Path.is_file, weight_paths), None)
        if weights_path is None or not config_path.is_file():
            reason = (
                f"contains no {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}" if directory.is_dir() else "no such directory"
            )
            raise UserError(f"{directory}: {reason}. Specify the directory of a finished run or of a checkpoint.")
        try:
            config = peft.PeftConfig.from_pretrained(str(directory))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{config_path}: not a valid PEFT config ({error}).") from error
        _require_supported_config(config, config_path)
        try:
            return cls(directory, config, load_state_dict(weights_path))
        except SafetensorError as error:
            raise UserError(f"{weights_path}: not a valid safetensors file ({error}). Copy it again.") from error

    @property
    def reads_base_weights(self) -> bool:
        """Whether attaching may depend on the base weights' values. Only LoRA, AdaLoRA and IA3 are known not to."""
        config = self.config
        if config.peft_type not in (peft.PeftType.LORA, peft.PeftType.ADALORA, peft.PeftType.IA3):
            return True
        if getattr(config, "kasa_config", None) or getattr(config, "trainable_token_indices", None):
            return True
        return get_init_name(config) in REPRODUCIBLE_INITS

    def attach_to(self, base_model: nn.Module, base_name: str) -> peft.PeftModel:
        """Return a frozen copy of `base_model` that shares its weights and has this adapter.

        A missing, unexpected or mismatched tensor, which PEFT would skip, raises a UserError with `base_name`.
        """
        mismatch_message = (
            f"{self.directory}: the adapter does not fit {base_name}. Use the base model that it was trained on."
        )
        config = copy.deepcopy(self.config)
        config.task_type = None
        config.base_model_name_or_path = None
        init_changes_base = get_init_name(config) in REPRODUCIBLE_INITS
        if init_changes_base:
            config.init_lora_weights = True
        if config.peft_type != peft.PeftType.LORA or self.reads_base_weights:
            import_bitsandbytes()
        try:
            # The random initial values are overwritten, and must not advance the caller's generator.
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), skip_bitsandbytes_dispatch():
                # PEFT reports AdaLoRA's pruning masks as misspelled module names, and applies them later.
                warnings.filterwarnings("ignore", "The following rank_pattern keys")
                model = peft.get_peft_model(copy_module_sharing_weights(base_model), config)
        except ValueError as error:
            raise UserError(f"{mismatch_message}\n  {error}") from error
        if mismatch := self._describe_mismatch(model):
            raise UserError(f"{mismatch_message}\n  {mismatch}")
        # `low_cpu_mem_usage` assigns the tensors. Copying them would overwrite the shared biases and embeddings.
        peft.set_peft_model_state_dict(model, dict(self.weights), low_cpu_mem_usage=True)
        if init_changes_base:
            for layer in track_progress(get_adapter_layers(model).values(), "Initializing the adapter", unit="layers"):
                reproduce_init(layer, self.config)
        return model.eval().requires_grad_(False)

    def _describe_mismatch(self, model: peft.PeftModel) -> str | None:
        """Return how the keys and shapes of `weights` differ from those that `model` expects, or None if they match."""
        # An adapter may also contain tensors of the base model, such as its embeddings.
        expected_tensors = {key: tensor for key, tensor in model.state_dict().items() if key in self.weights}
        expected_tensors |= peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        saved_shapes = {key: tuple(tensor.shape) for key, tensor in self.weights.items()}
        expected_shapes = {key: tuple(tensor.shape) for key, tensor in expected_tensors.items()}
        mismatched_keys = {key for key, _ in saved_shapes.items() ^ expected_shapes.items()}
        if not mismatched_keys:
            return None
        first_key = min(mismatched_keys)
        return (
            f"{len(mismatched_keys)} tensors differ, such as {first_key}: {saved_shapes.get(first_key, 'absent')} in "
            f"the adapter, {expected_shapes.get(first_key, 'absent')} in the base"
        )

    def attach_to_placeholder(self, meta_model: nn.Module, base_name: str) -> Any:
        """Return a copy of `meta_model` with this adapter's real weights and placeholders for the base weights."""
        placeholder_model = replace_weights_with_placeholders(copy_module_sharing_weights(meta_model))
        return self.attach_to(placeholder_model, base_name).get_base_model()

    def build_inference_model(self, base_model: Any, base_name: str) -> Any:
        """Return a model of `base_model`'s class with this adapter. It shares the weights that are not merged."""
        model = self.attach_to(base_model, base_name).get_base_model()
        layers = get_adapter_layers(model)
        target_weights = [layer.get_base_layer().weight for layer in layers.values()]
        is_quantized = not all(weight.is_floating_point() for weight in target_weights)
        if not is_quantized and sum(weight.nbytes for weight in target_weights) <= MERGED_COPY_BYTES:
            for name, layer in layers.items():
                model.set_submodule(name, merge_layer(layer))
        # If the adapter stayed in float32, PEFT would upcast the input of every adapted layer.
        reference_weight = base_model.get_input_embeddings().weight
        shared_pointers = {parameter.data_ptr() for parameter in base_model.parameters()}
        for parameter in model.parameters():
            if parameter.data_ptr() not in shared_pointers:
                parameter.data = parameter.data.to(reference_weight)
        return model


def _require_supported_config(config: peft.PeftConfig, config_path: Path) -> None:
    if config.is_prompt_learning:
        raise UserError(
            f"{config_path}: peft_type={config.peft_type.value} adds prompts, not weights. Use a LoRA adapter."
        )
    if get_init_name(config) in DATA_DEPENDENT_INITS:
        raise UserError(
            f"{config_path}: init_lora_weights={config.init_lora_weights} changed the base weights with calibration "
            "data that the adapter lacks. Save it again with PEFT's path_initial_model_for_weight_conversion."
        )


def replace_weights_with_placeholders(model: nn.Module) -> nn.Module:
    """Replace each parameter of `model` with a broadcast zero of the same shape, which takes no memory.

    Meta tensors cannot serve as placeholders, because PEFT would move the adapter's weights to the meta device too.
    """
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros(()).expand(parameter.shape), requires_grad=False))
    return model


def get_adapter_layers(model: nn.Module) -> dict[str, Any]:
    """Return PEFT's wrapper of each adapted layer of `model`, by module name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}


@torch.no_grad()
def merge_layer(layer: Any) -> nn.Module:
    """Compute the LoRA merge: return the base of the PEFT `layer`, with the update added to a copy of its weights.

    The sum is computed in float32, and rounded once to the base dtype. Other PEFT methods are merged the same way.
    """
    base_layer = layer.get_base_layer()
    device = base_layer.weight.device
    dtype = base_layer.weight.dtype
    for parameter in base_layer.parameters():
        parameter.data = parameter.data.to(torch.float32, copy=True)
    layer.to(device, torch.float32).merge()
    # Some methods replace the base layer when they merge.
    return layer.get_base_layer().to(dtype)
