"""Evaluation during training, checkpoint selection and early stopping."""

import shutil

import pytest
import torch

from asr_ft.training.validation import GenerationEvaluator, is_patience_exhausted
from tests.training.helpers import (
    assert_weights_equal,
    build_whisper_overrides,
    load_history_values,
    load_metrics,
    load_weights,
)

pytestmark = pytest.mark.xdist_group("periodic-evaluation")
# With `wer + 0.3*silence`, the second evaluation is the best, and two evaluations without improvement follow it.
SCRIPTED_RATES = {
    1: {"wer": 0.5, "silence": 0},
    2: {"wer": 0.4, "silence": 0.1},
    3: {"wer": 0.3, "silence": 0.9},
    4: {"wer": 0.45, "silence": 0},
    5: {"wer": 0, "silence": 0},
}


@pytest.mark.parametrize(
    ("objectives", "expected"),
    [([], False), ([3, 2, 1], False), ([1, 2], False), ([1, 2, 3], True), ([1, 1, 1], True), ([2, 3, 1, 2], False)],
)
def test_patience_counts_the_evaluations_after_the_best(objectives, expected):
    history = [{"loss": 0}, *({"eval_objective": objective} for objective in objectives)]
    assert is_patience_exhausted(history, patience=2) == expected


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["lora=attention", "lora=none"])
class TestEpochEvaluation:
    @pytest.fixture
    def overrides(self, model, tuning):
        return [*model, tuning, "trainer.num_train_epochs=2", "trainer.warmup_steps=0", "lora.dropout=0.1"]

    @pytest.fixture
    def run(self, train_once, overrides, data_overrides):
        return train_once(*overrides, *data_overrides, "trainer.eval_strategy=epoch")

    def test_history_has_metrics_for_each_epoch(self, run):
        history = load_metrics(run.directory)["history"]
        assert [entry["step"] for entry in history if entry.keys() >= {"eval_wer", "eval_loss"}] == [1, 2]

    def test_weights_equal_those_without_evaluation(self, run, train_once, overrides, corpus):
        training_labels = ",".join(str(corpus / f"{index}.json") for index in range(1, 7))
        baseline = train_once(*overrides, f"data.dir=[{training_labels}]", "data.holdout=0")
        torch.testing.assert_close(load_weights(run.directory), load_weights(baseline.directory))


@pytest.mark.slow
class TestWeightedObjective:
    @pytest.fixture
    def objective_overrides(self, whisper, data_overrides):
        overrides = ["trainer.metric_for_best_model=wer + 0.3*silence", "eval.patience=2"]
        overrides += ["trainer.num_train_epochs=9", "trainer.logging_steps=1"]
        return [*build_whisper_overrides(whisper), *data_overrides, *overrides]

    @pytest.fixture
    def overrides(self, objective_overrides, monkeypatch):
        monkeypatch.setattr(GenerationEvaluator, "__call__", lambda _, step: SCRIPTED_RATES[step])
        scheduler = ["trainer.lr_scheduler_type=reduce_lr_on_plateau", "+trainer.lr_scheduler_kwargs.patience=0"]
        return [*objective_overrides, *scheduler, "data.eval_augment.non_speech=0.9"]

    @pytest.fixture
    def run(self, train_once, overrides):
        return train_once(*overrides)

    def test_unavailable_metric_is_rejected(self, cli, objective_overrides, tmp_path):
        assert "silence is not available" in cli("train", *objective_overrides, f"output_dir={tmp_path}", fails=True)

    def test_training_stops_early(self, run):
        assert load_metrics(run.directory)["steps"] == 4

    def test_best_checkpoint_is_the_result(self, run):
        assert load_metrics(run.directory)["best_step"] == 2
        assert_weights_equal(run.directory, run.directory / "checkpoint-2")

    def test_plateau_scheduler_follows_the_objective(self, run):
        learning_rates = load_history_values(run.directory, "learning_rate")
        assert learning_rates == pytest.approx([learning_rates[0]] * 3 + [learning_rates[0] / 10])

    def test_run_killed_after_stopping_early_trains_no_further(self, cli, run, overrides, tmp_path):
        run_directory = shutil.copytree(run.directory, tmp_path / "run")
        (run_directory / "metrics.json").unlink()
        cli("train", *overrides, f"output_dir={run_directory}")
        assert load_metrics(run_directory)["steps"] == 4
