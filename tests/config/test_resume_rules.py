"""Each changed config key is classified as irrelevant, as changing the scores, or as changing the weights."""

import dataclasses
import fnmatch

import pytest
from transformers import TrainingArguments

from asr_ft.config import resume
from asr_ft.config.compose import compose_config
from asr_ft.config.serialization import serialize_config


def diff_overrides(stored_overrides, current_overrides, has_objective):
    stored_config = serialize_config(compose_config(stored_overrides))
    current_config = serialize_config(compose_config(current_overrides))
    return resume.diff_configs(stored_config, current_config, has_objective)


def iter_dotted_keys(config, prefix=""):
    for key, value in config.items():
        if isinstance(value, dict):
            yield from iter_dotted_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key


@pytest.mark.parametrize(
    ("override", "has_objective", "expected_kinds"),
    [
        ("eval.batch_size=1", True, []),
        ("trainer.report_to=tensorboard", True, []),
        ("trainer.eval_strategy=epoch", False, []),
        ("trainer.eval_strategy=epoch", True, ["weight_changes"]),
        ("eval.normalize=none", False, ["score_changes"]),
        ("eval.normalize=none", True, ["weight_changes"]),
        ("eval.report_audio=false", True, ["score_changes"]),
        ("eval.patience=2", False, ["weight_changes"]),
        ("trainer.learning_rate=1", False, ["weight_changes"]),
    ],
)
def test_diff_classifies_a_changed_key(override, has_objective, expected_kinds):
    diff = diff_overrides([], [override], has_objective)
    assert [kind for kind, changes in vars(diff).items() if changes] == expected_kinds


def test_logging_interval_changes_the_weights_if_it_schedules_checkpoint_selection():
    overrides = ["trainer.eval_strategy=steps"]
    diff = diff_overrides(overrides, [*overrides, "trainer.logging_steps=3"], has_objective=True)
    assert [change.key for change in diff.weight_changes] == ["trainer.logging_steps"]


def test_every_resume_pattern_matches_a_config_key():
    keys = list(iter_dotted_keys(serialize_config(compose_config(["data.sources.calls.dir=calls"]))))
    keys += [f"trainer.{field.name}" for field in dataclasses.fields(TrainingArguments)]
    patterns = [*resume.RUNTIME_KEYS, *resume.LOCATION_KEYS, *resume.FINAL_SCORE_KEYS, *resume.SCORE_KEYS]
    patterns += [*resume.PERIODIC_EVALUATION_KEYS, *resume.LOGGING_INTERVAL_KEYS, *resume.DURATION_KEYS]
    unmatched_patterns = [pattern for pattern in patterns if not fnmatch.filter(keys, pattern)]
    assert unmatched_patterns == ["fingerprint.general_data", "fingerprint.eval_effects"]
