"""Import the optional `voxcpm` package, and construct its models without weights."""

import importlib
import io
import json
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import cache
from typing import Any, NamedTuple

from accelerate import init_empty_weights
from pydantic import ValidationError
from transformers import PreTrainedTokenizerFast

from asr_ft.errors import UserError
from asr_ft.progress import report_progress
from asr_ft.runtime.compat import import_voxcpm
from asr_ft.runtime.device import is_package_available

INSTALL_COMMAND = 'pip install ".[voxcpm]" && pip install --no-deps voxcpm==2.0.3'


class Architecture(NamedTuple):
    """The names of a module in `voxcpm.model` and of two classes in it."""

    module_name: str
    model_class_name: str
    vae_class_name: str


# The keys are the values of `architecture` in config.json.
ARCHITECTURES = {
    "voxcpm": Architecture("voxcpm", "VoxCPMModel", "AudioVAE"),
    "voxcpm2": Architecture("voxcpm2", "VoxCPM2Model", "AudioVAEV2"),
}
# If the redirections of two threads overlapped, the later one would restore the other's buffer as `sys.stderr`.
_STDERR_LOCK = threading.RLock()


@cache
def import_voxcpm_module(name: str) -> Any:
    """Return the submodule `name` of the `voxcpm` package."""
    if not (is_package_available("voxcpm") and is_package_available("einops")):
        raise UserError(f"VoxCPM needs the voxcpm package. Install it with: {INSTALL_COMMAND}")
    import_voxcpm()
    return importlib.import_module(f"voxcpm.{name}")


def build_upstream_model(config: Mapping[str, Any], tokenizer: PreTrainedTokenizerFast, **overrides: Any) -> Any:
    """Build the upstream model for `config` and `overrides`. Its parameters, but not its buffers, are meta tensors."""
    architecture = ARCHITECTURES[config["architecture"].lower()]
    module = import_voxcpm_module(f"model.{architecture.module_name}")
    try:
        upstream_config = module.VoxCPMConfig.model_validate_json(json.dumps({**config, **overrides}))
    except ValidationError as error:
        raise UserError(f"The model's config.json is not a valid VoxCPM config: {error}") from error
    # The constructor prints its device to stderr, and calls deprecated torch functions.
    with init_empty_weights(include_buffers=False), _discard_stderr(), warnings.catch_warnings(action="ignore"):
        vae = getattr(module, architecture.vae_class_name)(upstream_config.audio_vae_config)
        model_class = getattr(module, architecture.model_class_name)
        return model_class(upstream_config, tokenizer, vae, device=upstream_config.device)


def is_voxcpm2(model: Any) -> bool:
    """Return whether `model`, an upstream model or a VoxCPMTrainingModel, has the VoxCPM2 architecture."""
    return hasattr(model, "fusion_concat_proj")


@contextmanager
def report_generation_progress(upstream_model: Any, max_patches: int) -> Iterator[None]:
    """Report the patches that `upstream_model` generates, and hide its tqdm bar, which no option disables.

    That bar writes to the stream that was `sys.stderr` at its creation, which precedes the first patch. Redirecting
    stderr only until then hides the bar, and preserves later warnings.
    """
    with report_progress("Synthesizing", max_patches, unit="patches") as progress, ExitStack() as redirection:
        redirection.enter_context(_discard_stderr())

        def count_patch(*_: object) -> None:
            redirection.close()
            progress.advance()

        with upstream_model.feat_decoder.register_forward_pre_hook(count_patch):
            yield


@contextmanager
def _discard_stderr() -> Iterator[None]:
    with _STDERR_LOCK, redirect_stderr(io.StringIO()):
        yield
