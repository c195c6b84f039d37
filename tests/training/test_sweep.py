"""The shipped sweep definitions, and the ranking of a sweep's runs."""

import pytest
import yaml

from asr_ft.config.compose import compose_jobs
from asr_ft.training.run import RunResult
from asr_ft.training.sweep_ranking import rank_sweep_runs
from tests.support.constants import ROOT


def create_result(directory, wer, best_loss, last_loss):
    scores = {"headline": "wer", "wer": {"rate": wer}}
    metrics = {
        "eval": {"base": scores, "tuned": scores},
        "history": [{"step": 1, "eval_loss": best_loss}, {"step": 2, "eval_loss": last_loss}],
        "best_step": 1,
        "train_loss": wer,
        "trainable_parameters": 1,
        "seconds": {"train": 1},
    }
    return RunResult(directory, metrics)


def test_rank_alpha_sweep_composes_its_grid():
    assert len(compose_jobs(["sweep=rank_alpha"])) == 16


def test_override_removes_its_key_from_a_sweep():
    assert compose_jobs(["sweep=rank_alpha", "lora.r=2"])[0].sweep_overrides == ("lora.alpha=8",)


def test_wandb_sweep_command_composes():
    sweep = yaml.safe_load((ROOT / "scripts/wandb_sweep.yaml").read_bytes())
    overrides = [f"{key}={domain.get('min') or domain['values'][0]}" for key, domain in sweep["parameters"].items()]
    (job,) = compose_jobs([*sweep["command"][2:-1], *overrides])
    assert job.config.lora.r == 4
    assert job.config.trainer["report_to"] == "wandb"


@pytest.mark.parametrize(("formula", "expected_order"), [("loss", [8, 4]), ("wer", [4, 8]), ("wer+loss", [8, 4])])
def test_sweep_is_ranked_by_its_objective(formula, expected_order, tmp_path):
    jobs = compose_jobs(["lora.r=4,8", f"trainer.metric_for_best_model={formula}"], multirun=True)
    results = [
        create_result(tmp_path / "a", wer=0.1, best_loss=2.0, last_loss=2.1),
        create_result(tmp_path / "b", wer=0.2, best_loss=1.0, last_loss=3.0),
    ]
    assert [row["rank"] for row in rank_sweep_runs(jobs, results).rows] == expected_order
