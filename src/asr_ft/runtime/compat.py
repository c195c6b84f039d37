"""Every use of a private or patched upstream API. tests/runtime/test_compat.py fails when upstream changes one.

Libraries are imported inside the functions, so that commands without a model can import this module.
"""

import copy
import importlib
import importlib.util
import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

OVERRIDDEN_TRAINER_METHODS = {
    "_clip_grad_norm": ("model",),
    "_get_num_items_in_batch": ("batch_samples", "device"),
    "_maybe_log_save_evaluate": ("tr_loss", "grad_norm", "model"),
    "_run_epoch": (),
    "_save": ("output_dir", "state_dict"),
    "_save_checkpoint": ("model", "trial"),
    "_save_rng_state": ("output_dir",),
    "_track_num_input_tokens": ("inputs",),
}
"""The private methods of `transformers.Trainer` that training overrides, with the leading parameters that it uses."""
_ROTARY_FUNCTION_NAME = "apply_rotary_pos_emb"
_BITSANDBYTES_PREDICATE_NAMES = ("is_bnb_available", "is_bnb_4bit_available")
# voxcpm imports these only to read audio files. PyPI's torchaudio fails to import with a CPU build of torch.
_VOXCPM_STUBBED_MODULES = ("torchaudio", "librosa")


def has_avx512_bf16() -> bool:
    import torch

    return torch.cpu._is_avx512_bf16_supported()


def copy_module_sharing_weights(module: nn.Module) -> nn.Module:
    """Return a new module tree over the same storage. Replacing a layer or a parameter in it leaves `module` intact."""
    from torch import nn

    module_copy = copy.copy(module)
    module_copy._modules = {
        name: None if child is None else copy_module_sharing_weights(child) for name, child in module._modules.items()
    }
    module_copy._buffers = dict(module._buffers)
    module_copy._parameters = {
        name: nn.Parameter(parameter.data, requires_grad=False) if type(parameter) is nn.Parameter else parameter
        for name, parameter in module._parameters.items()
    }
    return module_copy


def copy_module_with_children(module: nn.Module, children: Mapping[str, nn.Module]) -> Any:
    """Return a shallow copy of `module` in which `children` replace the submodules of the same names."""
    module_copy = copy.copy(module)
    module_copy._modules = {**module._modules, **children}
    return module_copy


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def get_attention_implementation(config: Any) -> str:
    return config._attn_implementation


@contextmanager
def use_attention_implementation(config: Any, name: str) -> Iterator[None]:
    """Select the attention function `name` for every module that shares the transformers `config`."""
    previous_name = config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = previous_name


def get_rotary_function(attention_class: Any) -> Callable[..., Any] | None:
    """Return the module-level function with which a transformers `attention_class` applies RoPE, if it has one."""
    return inspect.unwrap(attention_class.forward).__globals__.get(_ROTARY_FUNCTION_NAME)


@cache
def copy_forward_with_rotary_function(attention_class: Any, rotary_function: Callable[..., Any]) -> FunctionType:
    """Return `attention_class.forward` over a copy of its module's globals, in which `rotary_function` applies RoPE."""
    forward = inspect.unwrap(attention_class.forward)
    namespace = forward.__globals__ | {_ROTARY_FUNCTION_NAME: rotary_function}
    return FunctionType(
        forward.__code__, namespace, forward.__name__, forward.__defaults__, forward.__closure__, forward.__kwdefaults__
    )


def compute_whisper_log_mels(extractor: Any, waveforms: np.ndarray, device: str) -> np.ndarray:
    """Return the features of equal-length `waveforms`. The extractor's public call would copy and pad them again."""
    return extractor._torch_extract_fbank_features(waveforms, device)


@cache
def import_whisper_english_normalizer() -> ModuleType:
    """Execute transformers' standalone normalizer file. Importing it through the package would import torch."""
    package_spec = importlib.util.find_spec("transformers")
    assert package_spec is not None and package_spec.origin is not None
    path = Path(package_spec.origin).parent / "models/whisper/english_normalizer.py"
    module_spec = importlib.util.spec_from_file_location("whisper_english_normalizer", path)
    assert module_spec is not None and module_spec.loader is not None
    module = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    return module


def get_resumed_step(trainer: Any) -> int:
    """Return the step at which the last call of `trainer.train` started."""
    return trainer._initial_global_step


def disable_data_parallel(training_arguments: Any) -> None:
    """Restrict the process to one GPU. Without torchrun, the Trainer would use DataParallel over all of them."""
    training_arguments._n_gpu = min(training_arguments.n_gpu, 1)


def is_imported(module_name: str) -> bool:
    return module_name in sys.modules


def import_bitsandbytes() -> None:
    """Import bitsandbytes before PEFT or transformers does. If it finds `kernels`, it downloads code and runs it."""
    if "bitsandbytes" not in sys.modules and importlib.util.find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)
        with _stub_module("kernels"):
            importlib.import_module("bitsandbytes")


@contextmanager
def skip_bitsandbytes_dispatch() -> Iterator[None]:
    """Keep PEFT from importing bitsandbytes for LoRA layers. Unless it is imported already, no layer is quantized."""
    namespace = vars(importlib.import_module("peft.tuners.lora.model"))
    predicates = {name: namespace[name] for name in _BITSANDBYTES_PREDICATE_NAMES}
    for name, predicate in predicates.items():
        namespace[name] = lambda predicate=predicate: is_imported("bitsandbytes") and predicate()
    try:
        yield
    finally:
        namespace.update(predicates)


def import_transformers_modeling() -> None:
    """Import transformers' model base class. Its object detection losses import SciPy on their first call."""

    def linear_sum_assignment(*arguments: Any, **options: Any) -> Any:
        return importlib.import_module("scipy.optimize").linear_sum_assignment(*arguments, **options)

    # If an optional package needs another name from the stub, the import is repeated with the real module.
    with suppress(ImportError, AttributeError), _stub_module("scipy.optimize"):
        vars(sys.modules["scipy.optimize"]).update(linear_sum_assignment=linear_sum_assignment)
        importlib.import_module("transformers.loss.loss_utils")
    importlib.import_module("transformers.modeling_utils")


def import_voxcpm() -> ModuleType:
    """Import the `voxcpm` package without its audio file libraries, and without TorchScript."""
    import torch

    if "voxcpm" in sys.modules:
        return sys.modules["voxcpm"]
    # transformers looks for torchaudio when it imports this module, and must not find a stub.
    importlib.import_module("transformers.models.llama.tokenization_llama")
    with ExitStack() as stack:
        # The package uses deprecated parts of torch, which a user cannot change.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for name in _VOXCPM_STUBBED_MODULES:
            if not _is_importable(name):
                stack.enter_context(_stub_module(name))
        # voxcpm's activation function is decorated with `torch.jit.script`, which recent torch versions have removed.
        if not hasattr(torch.jit, "script"):
            torch.jit.script = lambda function: function  # type: ignore[attr-defined]
            stack.callback(delattr, torch.jit, "script")
        return importlib.import_module("voxcpm")


@contextmanager
def _stub_module(name: str) -> Iterator[None]:
    previous_module = sys.modules.get(name)
    sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None))
    try:
        yield
    finally:
        del sys.modules[name]
        if previous_module is not None:
            sys.modules[name] = previous_module


def _is_importable(name: str) -> bool:
    try:
        importlib.import_module(name)
    except ImportError, OSError:
        return False
    return True


def create_packed_onednn_linear(weight: Tensor, bias: Tensor | None, row_count: int) -> Callable[[Tensor], Tensor]:
    """Return a CPU linear layer over a copy of `weight` in oneDNN's blocked layout, for about `row_count` rows."""
    import torch

    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, row_count)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, bias, "none", [], "")
