"""Compare the outputs of an export with those of its base model and unmerged adapter."""

import gc
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from asr_ft.adapters.adapter import Adapter
from asr_ft.errors import UserError
from asr_ft.models.base import AnyModel, ModelSpec
from asr_ft.models.model_source import ModelSource
from asr_ft.models.placement import estimate_weight_bytes
from asr_ft.models.protocols import SupportsUpstreamGenerationCheck
from asr_ft.models.registry import create_spec, load_adapter
from asr_ft.progress import report_progress
from asr_ft.runtime.device import Placement, get_available_memory, resolve_device

# Rounding the merged weights to half precision alone causes a relative error of 0.01 to 0.02.
MAX_RELATIVE_ERRORS = {torch.float32: 1e-3, torch.float16: 5e-2, torch.bfloat16: 1e-1}
# Verification is skipped if the weights take more than this fraction of the available memory.
MAX_MEMORY_FRACTION = 0.6
_PROGRESS_DESCRIPTION = "Verifying the export"


def verify_export(source: ModelSource, export_directory: Path, adapter_only: bool = False) -> str:
    """Raise UserError if the model in `export_directory` differs from `source`, or return a summary for the model card.

    With `adapter_only`, the directory contains an adapter for `source.spec`. Only one model is in memory at a time.
    """
    if adapter_only:
        exported_spec = source.spec
        exported_adapter = load_adapter(export_directory)
    else:
        exported_config = replace(source.spec.model_config, path=str(export_directory), revision=None, tokenizer=None)
        exported_spec = create_spec(exported_config)
        exported_adapter = None
    device = resolve_device()
    dtype = torch.float32 if device.type in exported_spec.float32_devices else exported_spec.get_checkpoint_dtype()
    placement = Placement(device, dtype)
    if estimate_weight_bytes(exported_spec, placement) > MAX_MEMORY_FRACTION * get_available_memory(device):
        return "The export was not verified, because the model exceeds the available memory."

    base_outputs, expected_outputs = _compute_source_outputs(source, placement)
    gc.collect()
    actual_outputs = _compute_export_outputs(exported_spec, exported_adapter, placement)
    gc.collect()
    export_error = _compute_relative_error(actual_outputs, expected_outputs)
    base_error = _compute_relative_error(base_outputs, expected_outputs)
    # The tolerance alone would accept an export that omits an adapter with a small effect.
    is_adapter_missing = export_error > 0 and export_error == base_error
    # The negation also rejects NaN.
    if is_adapter_missing or not export_error <= MAX_RELATIVE_ERRORS[dtype]:
        raise UserError(
            f"The export's outputs differ by {export_error:.1%} from those of the unmerged model. "
            "The export was discarded."
        )
    summary = f"On a test signal, the export's outputs differ by {export_error:.1e} from those of the unmerged model."
    if source.adapter:
        summary += f" Without the adapter, the base model's differ by {base_error:.1e}."
    return summary


def _compute_source_outputs(source: ModelSource, placement: Placement) -> tuple[Tensor, Tensor]:
    """Load the base model of `source`, and return its probe outputs without and with the adapter."""
    model = source.spec.load(placement)
    with report_progress(_PROGRESS_DESCRIPTION):
        base_outputs = _compute_probe_outputs(model, None)
        if source.adapter is None:
            return base_outputs, base_outputs
        return base_outputs, _compute_probe_outputs(model, source.adapter)


def _compute_export_outputs(spec: ModelSpec, adapter: Adapter | None, placement: Placement) -> Tensor:
    """Load the model of `spec`, check that upstream can generate with it, and return its outputs with `adapter`."""
    model = spec.load(placement)
    with report_progress(_PROGRESS_DESCRIPTION):
        if isinstance(model, SupportsUpstreamGenerationCheck):
            model.check_upstream_generation()
        return _compute_probe_outputs(model, adapter)


@torch.no_grad()
def _compute_probe_outputs(model: AnyModel, adapter: Adapter | None) -> Tensor:
    if adapter:
        model = model.with_module(adapter.attach_to(model.module, model.model_config.path).get_base_model())
    return model.compute_probe_outputs().float().cpu()


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())
