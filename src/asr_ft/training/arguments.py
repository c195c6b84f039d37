"""Convert the `trainer.*` keys to validated TrainingArguments, and resolve the precision."""

import copy
import dataclasses
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from asr_ft.config.schema import MemoryConfig, RunConfig
from asr_ft.errors import UserError, format_suggestion
from asr_ft.models.base import AnyModel, ModelSpec
from asr_ft.models.registry import get_spec_class
from asr_ft.runtime.compat import disable_data_parallel
from asr_ft.runtime.device import resolve_device
from asr_ft.scoring.metrics import parse_objective

OBJECTIVE_METRIC = "objective"
"""The Trainer's name for `trainer.metric_for_best_model`, which may be a weighted sum of metrics."""
ALL_LAYERS = sys.maxsize
"""A value of `memory.checkpoint_layers` that covers any model. The memory planner clamps it to the layer count."""
GPU_LOADER_WORKER_COUNT = 2

_FIELD_TYPES: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(TrainingArguments) if field.init}
_POSITIVE_KEYS = (
    "gradient_accumulation_steps",
    "learning_rate",
    "num_train_epochs",
    "per_device_eval_batch_size",
    "per_device_train_batch_size",
)
_CHECKPOINTING_KEYS = ("activation_checkpointing", "gradient_checkpointing")
# TrainingArguments parses and validates these keys itself.
_UNTYPED_KEYS = ("fsdp", "accelerator_config", "parallelism_config")
# The fields that SpeechTrainer does not implement, each with the feature that replaces it.
_UNSUPPORTED_ARGUMENTS = {
    "auto_find_batch_size": "the memory plan fits each batch to the device",
    "dataloader_drop_last": "every example is used",
    "deepspeed": "use trainer=fsdp to shard the model",
    "train_sampling_strategy": "batches are always grouped by length",
    "use_liger_kernel": "Liger's kernels are used when they are installed",
}
_METRIC_DRIVEN_SCHEDULERS = ("reduce_lr_on_plateau", "greedy")
_DEFAULT_LOGGING_STEPS = 500


@dataclass(frozen=True)
class TrainingSetup:
    args: TrainingArguments
    compute_dtype: torch.dtype
    weight_dtype: torch.dtype
    memory_config: MemoryConfig
    objective: dict[str, float]
    """The weight of each metric in the sum that selects the best checkpoint. It is empty if none is selected."""

    @property
    def uses_autocast(self) -> bool:
        return self.args.bf16 or self.args.fp16


def validate_trainer_settings(config: RunConfig) -> dict[str, Any]:
    """Return `config.trainer` with each value coerced to the type of its TrainingArguments field."""
    settings = {}
    for key, value in config.trainer.items():
        if key == "output_dir":
            raise UserError("trainer.output_dir: set the run directory with output_dir, without `trainer.`.")
        if key not in _FIELD_TYPES:
            raise UserError(f"trainer.{key}: no such key. {format_suggestion(key, _FIELD_TYPES)}")
        if key in _UNSUPPORTED_ARGUMENTS and value and value != "no":
            raise UserError(f"trainer.{key} is not supported: {_UNSUPPORTED_ARGUMENTS[key]}.")
        settings[key] = _coerce_value(key, value)
        if key in _POSITIVE_KEYS and not settings[key] > 0:
            raise UserError(f"trainer.{key}={value}: must be a number above 0.")
    return settings


def _coerce_value(key: str, value: Any) -> Any:
    if key in _UNTYPED_KEYS or (key == "resume_from_checkpoint" and isinstance(value, bool)):
        return value
    if key.endswith("_strategy") and value is False:
        return "no"  # YAML parses an unquoted `no` as false.
    try:
        type_adapter: TypeAdapter[Any] = TypeAdapter(_FIELD_TYPES[key], config=ConfigDict(arbitrary_types_allowed=True))
        return type_adapter.validate_python(value)
    except ValidationError as error:
        raise UserError(f"trainer.{key}={value}: {error.errors()[0]['msg']}.") from error


def build_training_setup(config: RunConfig) -> TrainingSetup:
    """Validate `config.trainer` and resolve its defaults. Under torchrun, this also joins the process group."""
    settings = validate_trainer_settings(config)
    device = resolve_device("cpu" if settings.get("use_cpu") else "auto")
    spec_class = get_spec_class(config.model.family) if config.model.family else ModelSpec
    compute_dtype = spec_class.resolve_dtype(_resolve_precision(config.model.precision, settings), device)
    # Frozen weights are stored in the compute dtype. Trainable weights stay in float32, under autocast.
    weight_dtype = compute_dtype if config.lora.enabled else torch.float32
    uses_autocast = not config.lora.enabled or compute_dtype == torch.float16

    # The memory planner implements activation checkpointing, so its keys are removed from the Trainer's settings.
    memory_config = config.memory
    if any(settings.get(key) for key in _CHECKPOINTING_KEYS):
        memory_config = dataclasses.replace(memory_config, checkpoint_layers=ALL_LAYERS)
    settings = {key: value for key, value in settings.items() if key not in _CHECKPOINTING_KEYS}
    settings["bf16"] = uses_autocast and compute_dtype == torch.bfloat16
    settings["fp16"] = uses_autocast and compute_dtype == torch.float16

    objective = {}
    if formula := _resolve_objective_formula(settings, config.eval.patience):
        settings = _enable_checkpoint_selection(settings)
        objective = parse_objective(formula)
    try:
        args = TrainingArguments(**(_build_default_settings(device) | settings))
    except ValueError as error:
        raise UserError(f"trainer: {error}") from error
    _validate_arguments(args, objective)
    disable_data_parallel(args)
    return TrainingSetup(args, compute_dtype, weight_dtype, memory_config, objective)


def derive_trainer_arguments(args: TrainingArguments, model: AnyModel, output_directory: Path) -> TrainingArguments:
    """Return a copy of `args` for the Trainer that trains `model` and saves it to `output_directory`."""
    trainer_args = copy.copy(args)
    trainer_args.output_dir = str(output_directory)
    # ExperimentTracker supplies a TensorBoard callback whose writer stays open for the final evaluation.
    trainer_args.report_to = [name for name in args.report_to if name != "tensorboard"]
    if args.fsdp:
        class_names = {type(model.module.get_submodule(name)).__name__ for name in model.spec.layer_names}
        trainer_args.fsdp_plugin_args = {"transformer_cls_names_to_wrap": sorted(class_names)} | args.fsdp_plugin_args
    return trainer_args


def _build_default_settings(device: torch.device) -> dict[str, Any]:
    return {
        "use_cpu": device.type == "cpu",
        "dataloader_num_workers": GPU_LOADER_WORKER_COUNT if device.type == "cuda" else 0,
        "ddp_find_unused_parameters": False,
        "ddp_broadcast_buffers": False,
        "disable_tqdm": False,
        # The filter synchronizes with the GPU at every step, and hides a non-finite loss that should stop the run.
        "logging_nan_inf_filter": False,
        # The Trainer copies this to the model's config.json, from which exports inherit it.
        "use_cache": True,
    }


def _resolve_objective_formula(settings: Mapping[str, Any], early_stopping_patience: int | None) -> str | None:
    """Return `metric_for_best_model`, which defaults to the loss if another setting needs a metric."""
    needs_metric = (
        early_stopping_patience
        or settings.get("load_best_model_at_end")
        or settings.get("save_strategy") == "best"
        or settings.get("lr_scheduler_type") in _METRIC_DRIVEN_SCHEDULERS
    )
    return settings.get("metric_for_best_model") or ("loss" if needs_metric else None)


def _enable_checkpoint_selection(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with periodic evaluation, and by default with the best checkpoint loaded at the end."""
    defaults = {"eval_strategy": "steps" if settings.get("eval_steps") else "epoch", "load_best_model_at_end": True}
    resolved_settings = {**defaults, **settings, "metric_for_best_model": OBJECTIVE_METRIC, "greater_is_better": False}
    if resolved_settings["eval_strategy"] == "no":
        raise UserError("trainer.eval_strategy=no computes no metric to select checkpoints by. Use epoch or steps.")
    if resolved_settings["load_best_model_at_end"]:
        # Only a saved checkpoint can be selected, so saving follows the evaluation schedule.
        resolved_settings.setdefault("save_strategy", resolved_settings["eval_strategy"])
        if resolved_settings["eval_strategy"] == "steps":
            resolved_settings["save_steps"] = settings.get("eval_steps") or settings.get(
                "logging_steps", _DEFAULT_LOGGING_STEPS
            )
    return resolved_settings


def _validate_arguments(args: TrainingArguments, objective: Mapping[str, float]) -> None:
    """Raise the errors that the Trainer would detect only after weight loading and feature caching."""
    if args.fsdp and (args.device.type != "cuda" or args.parallel_mode.value != "distributed"):
        raise UserError("trainer.fsdp: accelerate supports FSDP only on GPUs under torchrun. Remove the key.")
    if args.fsdp and "SHARDED" in str(args.fsdp_config.get("state_dict_type")):
        raise UserError(
            "trainer.fsdp_config.state_dict_type: a sharded state dict cannot be loaded for inference. Remove the key."
        )
    if args.fsdp and objective.keys() - {"loss"}:
        raise UserError("trainer.metric_for_best_model: under FSDP, periodic evaluation computes only `loss`.")
    # Listing the integrations imports all of them, so it is skipped if none is requested.
    available_names = get_available_reporting_integrations() if args.report_to else []
    if unknown_names := set(args.report_to) - set(available_names):
        name = min(unknown_names)
        suggestion = format_suggestion(name, available_names)
        raise UserError(f"trainer.report_to: {name} is unknown or not installed. {suggestion}")


def _resolve_precision(precision: str, settings: Mapping[str, Any]) -> str:
    """Combine `precision`, the value of `model.precision`, with the equivalent `trainer.bf16` and `trainer.fp16`."""
    flag_precisions = [name for key, name in (("bf16", "bfloat16"), ("fp16", "float16")) if settings.get(key)]
    if len({*flag_precisions, precision} - {"auto"}) > 1:
        raise UserError("model.precision, trainer.bf16 and trainer.fp16 conflict. Set only model.precision.")
    if flag_precisions:
        return flag_precisions[0]
    if precision == "auto" and settings.get("bf16") is False:
        return "float32"
    return precision
