"""Build the PEFT config for the `lora.*` settings, which select the target modules and their ranks."""

import re
from collections.abc import Mapping
from typing import Protocol

import peft
from torch import nn

from asr_ft.config.schema import LoraComponentConfig, LoraConfig
from asr_ft.errors import UserError, format_suggestion

ALL_LINEAR_ALIAS = "all-linear"
MLP_OUTPUT_ALIAS = "mlp-output"


class AdaptableSpec(Protocol):
    """The members of a ModelSpec that determine which modules can take adapters."""

    @property
    def lora_components(self) -> Mapping[str, str]: ...

    @property
    def mlp_output_module(self) -> str: ...

    @property
    def meta_model(self) -> nn.Module: ...


def build_peft_config(spec: AdaptableSpec, lora_config: LoraConfig) -> peft.PeftConfig:
    """Return the PEFT config that applies `lora_config` to the model of `spec`.

    Every target must match a module. PEFT itself ignores a misspelled target as long as another one matches.
    """
    _validate_components(spec, lora_config)
    component_by_module = _select_target_modules(spec, lora_config)
    module_names = list(component_by_module)
    if lora_config.method == "ia3":
        feedforward_names = [name for name in module_names if _matches_target(spec.mlp_output_module, name)]
        return peft.IA3Config(target_modules=module_names, feedforward_modules=feedforward_names)

    default_rank, default_alpha = lora_config.get_rank_and_alpha("")
    rank_pattern = {}
    alpha_pattern = {}
    for name, component in component_by_module.items():
        rank, alpha = lora_config.get_rank_and_alpha(component)
        if rank != default_rank:
            rank_pattern[name] = rank
        if alpha != default_alpha:
            alpha_pattern[name] = alpha
    # A `task_type` would make PEFT pass `input_ids` to Whisper, which has no such parameter.
    return peft.LoraConfig(
        r=default_rank,
        lora_alpha=default_alpha,
        lora_dropout=lora_config.dropout,
        use_rslora=lora_config.method == "rslora",
        use_dora=lora_config.method == "dora",
        target_modules=module_names,
        rank_pattern=rank_pattern,
        alpha_pattern=alpha_pattern,
    )


def count_adapter_parameters(spec: AdaptableSpec, config: peft.PeftConfig) -> int:
    """Return the parameter count of the adapter that `config` creates, for the memory planner.

    IA3 is counted as LoRA of rank 1, which is an upper bound.
    """
    rank_pattern = getattr(config, "rank_pattern", {})
    default_rank = getattr(config, "r", 1)
    parameter_count = 0
    for name in config.target_modules:
        out_features, in_features = spec.meta_model.get_parameter(f"{name}.weight").shape
        parameter_count += rank_pattern.get(name, default_rank) * (in_features + out_features)
    return parameter_count


def _validate_components(spec: AdaptableSpec, lora_config: LoraConfig) -> None:
    for component in lora_config.parts:
        if component not in spec.lora_components:
            suggestion = format_suggestion(component, spec.lora_components)
            raise UserError(f"lora.parts.{component}: this model has no such part. {suggestion}")
    for component in lora_config.get_component_flags():
        if component not in spec.lora_components:
            raise UserError(
                f"lora.enable_{component}: this model has no such part. Select its modules under lora.parts."
            )


def _select_target_modules(spec: AdaptableSpec, lora_config: LoraConfig) -> dict[str, str]:
    """Map the name of each linear layer that gets an adapter to the name of its component."""
    linear_names = [name for name, module in spec.meta_model.named_modules() if isinstance(module, nn.Linear)]
    default_targets = _expand_target_aliases(spec, lora_config.target_modules)
    default_candidate_names = []
    component_by_module = {}
    for component, pattern in spec.lora_components.items():
        if not lora_config.get_component_flags().get(component, True):
            continue
        candidate_names = [name for name in linear_names if re.match(pattern, name)]
        component_targets = lora_config.parts.get(component, LoraComponentConfig()).target_modules
        if component_targets is None:
            targets = default_targets
            default_candidate_names += candidate_names
        else:
            targets = _expand_target_aliases(spec, component_targets)
            _require_matches(f"lora.parts.{component}.target_modules", targets, candidate_names)
        for name in candidate_names:
            if any(_matches_target(target, name) for target in targets):
                component_by_module[name] = component
    if default_candidate_names:
        _require_matches("lora.target_modules", default_targets, default_candidate_names)
    if not component_by_module:
        raise UserError(
            "lora.target_modules: no module is selected. List at least one, or set lora=none for full fine-tuning."
        )
    return component_by_module


def _expand_target_aliases(spec: AdaptableSpec, targets: list[str]) -> list[str]:
    return [spec.mlp_output_module if target == MLP_OUTPUT_ALIAS else target for target in targets]


def _matches_target(target: str, module_name: str) -> bool:
    return target == ALL_LINEAR_ALIAS or f".{module_name}".endswith(f".{target}")


def _require_matches(config_key: str, targets: list[str], module_names: list[str]) -> None:
    for target in targets:
        if not any(_matches_target(target, name) for name in module_names):
            valid_targets = {name.rpartition(".")[2] for name in module_names} | {ALL_LINEAR_ALIAS, MLP_OUTPUT_ALIAS}
            raise UserError(
                f"{config_key}: {target} matches no module. Choose from {', '.join(sorted(valid_targets))}."
            )
