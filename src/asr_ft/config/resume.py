"""Classify the differences between two stored configs by whether they change the weights, the scores or neither."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

# All key lists hold glob patterns. A key that matches none of them counts as changing the weights.
RUNTIME_KEYS = (
    "data.cache_dir",
    "eval.batch_size",
    "memory.*",
    "output_dir",
    "trainer.*_checkpointing",
    "trainer.dataloader_*",
    "trainer.ddp_backend",
    "trainer.ddp_bucket_cap_mb",
    "trainer.ddp_timeout",
    "trainer.disable_tqdm",
    "trainer.hub_*",
    "trainer.log_*",
    "trainer.logging_first_step",
    "trainer.per_device_eval_batch_size",
    "trainer.project",
    "trainer.push_to_hub",
    "trainer.report_to",
    "trainer.resume_from_checkpoint",
    "trainer.run_name",
    "trainer.save_on_each_node",
    "trainer.save_only_model",
    "trainer.save_steps",
    "trainer.save_total_limit",
    "trainer.skip_memory_metrics",
    "trainer.torch_empty_cache_steps",
    "trainer.trackio_*",
)
# The fingerprint covers the content of the files that these keys refer to, so the files can move.
LOCATION_KEYS = (
    "data.*noise_dir",
    "data.audio_root",
    "data.dir",
    "data.eval_dir",
    "data.label_suffix",
    "data.sources.*dir",
    "eval.general_dir",
    "model.path",
    "model.revision",
)
FINAL_SCORE_KEYS = ("eval.general_language", "eval.judge", "eval.report_audio", "fingerprint.general_data")
# If evaluation selects the checkpoint, stops training or sets the learning rate, these two lists change the weights.
SCORE_KEYS = ("data.eval_augment.*", "eval.normalize", "fingerprint.eval_effects", "model.hotword_bonus", "model.vad")
PERIODIC_EVALUATION_KEYS = ("eval.max_periodic_s", "trainer.eval_*", "trainer.save_strategy")
# `trainer.eval_steps` defaults to `trainer.logging_steps`.
LOGGING_INTERVAL_KEYS = ("trainer.logging_steps", "trainer.logging_strategy")
# The checkpoint would override most other settings, such as the learning rate.
DURATION_KEYS = ("trainer.max_steps", "trainer.num_train_epochs")
# The run writes these keys, and the user cannot set them.
STATE_KEYS = ("borrowed_languages", "borrowed_languages.*", "format_version", "model_commit", "preparation_version")

_FINGERPRINT_MESSAGES = {
    "fingerprint.data": "the audio, the labels or the split into training and held-out data changed",
    "fingerprint.eval_effects": "the augmentation of the held-out data changed",
    "fingerprint.model": "the weights or the config at model.path changed",
}


@dataclass(frozen=True)
class ConfigChange:
    key: str
    previous: Any
    current: Any

    def __str__(self) -> str:
        description = _FINGERPRINT_MESSAGES.get(self.key, f"was {self.previous}, is {self.current}")
        return f"{self.key}: {description}"

    def matches(self, patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(self.key, pattern) for pattern in patterns)


@dataclass(frozen=True)
class ConfigDiff:
    weight_changes: list[ConfigChange]
    score_changes: list[ConfigChange]


def diff_configs(previous: dict[str, Any], current: dict[str, Any], has_objective: bool) -> ConfigDiff:
    """Compare two stored configs. `has_objective` is whether periodic evaluation influences training.

    If `current` has no fingerprint, the paths are compared instead.
    """
    ignored_keys = [*RUNTIME_KEYS, *STATE_KEYS]
    score_keys = [*FINAL_SCORE_KEYS]
    if "fingerprint" in current:
        ignored_keys += LOCATION_KEYS
    else:
        ignored_keys.append("fingerprint")
    if not has_objective:
        ignored_keys += PERIODIC_EVALUATION_KEYS
        score_keys += SCORE_KEYS
    trainer_config = current["trainer"]
    if not has_objective or trainer_config.get("eval_steps") or trainer_config.get("eval_strategy") != "steps":
        ignored_keys += LOGGING_INTERVAL_KEYS
    changes = [change for change in _iter_changes(previous, current) if not change.matches(ignored_keys)]
    return ConfigDiff(
        weight_changes=[change for change in changes if not change.matches(score_keys)],
        score_changes=[change for change in changes if change.matches(score_keys)],
    )


def _iter_changes(previous: dict[str, Any], current: dict[str, Any], prefix: str = "") -> Iterator[ConfigChange]:
    for key in sorted(previous.keys() | current.keys()):
        previous_value = previous.get(key)
        current_value = current.get(key)
        if isinstance(previous_value, dict) and isinstance(current_value, dict):
            yield from _iter_changes(previous_value, current_value, f"{prefix}{key}.")
        elif previous_value != current_value:
            yield ConfigChange(prefix + key, previous_value, current_value)
