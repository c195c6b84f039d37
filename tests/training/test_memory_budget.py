"""Calibration corrects a memory plan that runs out of memory."""

from dataclasses import replace

import pytest
import torch

from asr_ft.config.compose import compose_config
from asr_ft.errors import UserError
from asr_ft.testing import synthetic
from asr_ft.training.arguments import build_training_setup
from asr_ft.training.memory_budget import calibrate_memory_plan, resolve_memory_limit
from asr_ft.training.memory_planner import MemoryPlan
from tests.training.gradient_harness import GradientHarness
from tests.training.helpers import DETERMINISTIC_RUN, SHORT_RUN, load_history_values, read_training_log


@pytest.fixture
def harness(vibevoice, corpus):
    return GradientHarness([f"model.path={vibevoice}", "lora.dropout=0.1", *DETERMINISTIC_RUN], corpus)


def calibrate_with_injected_errors(harness, error_count):
    """Calibrate with an out-of-memory error in the first `error_count` trials, and return the plan of each trial."""
    batch = harness.get_batch()
    trial_plans = []
    with harness.create_forward() as forward:
        # The correction starts from a limit at which the batch barely fits without checkpointing.
        limit_bytes = forward.planner.estimate_peak_bytes(batch.sequence_lengths)
        forward.set_planner(replace(forward.planner, limit_bytes=limit_bytes))

        def inject_error(*_):
            trial_plans.append(forward.planner.select_plan(batch.sequence_lengths))
            if len(trial_plans) <= error_count:
                raise torch.OutOfMemoryError

        harness.model.get_lm_head().register_forward_pre_hook(inject_error)
        calibrate_memory_plan(forward, harness.module, batch, build_training_setup(harness.config))
    return trial_plans


def test_calibration_keeps_a_plan_that_fits(harness):
    assert calibrate_with_injected_errors(harness, error_count=0) == [MemoryPlan()]


def test_calibration_checkpoints_layers_after_running_out_of_memory(harness):
    failed_plan, final_plan = calibrate_with_injected_errors(harness, error_count=1)
    assert final_plan.checkpointed_layer_count > failed_plan.checkpointed_layer_count


def test_calibration_names_the_remedies_if_no_plan_fits(harness):
    with pytest.raises(UserError, match=r"does not fit the GPU with 2 layers checkpointed.*data\.max_batch_tokens"):
        calibrate_with_injected_errors(harness, error_count=100)


def test_calibration_leaves_no_gradients(harness):
    calibrate_with_injected_errors(harness, error_count=1)
    assert all(parameter.grad is None for parameter in harness.module.parameters())


def test_calibration_preserves_the_random_state(harness):
    expected = torch.get_rng_state()
    calibrate_with_injected_errors(harness, error_count=1)
    assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.parametrize(("limit_gb", "expected_bytes"), [("null", 4e9), (1, 1e9), (100, 4e9)])
def test_memory_limit_is_the_rank_fraction_capped_by_the_setting(limit_gb, expected_bytes, monkeypatch):
    setup = build_training_setup(compose_config(["trainer.use_cpu=true", f"memory.limit_gb={limit_gb}"]))
    monkeypatch.setattr("asr_ft.training.memory_budget.get_available_memory", lambda _: 8_000_000_000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert resolve_memory_limit(setup) == expected_bytes


@pytest.mark.gpu
@pytest.mark.slow
def test_calibration_corrects_an_underestimate_on_cuda(cli, tmp_path, monkeypatch):
    synthetic.write_vibevoice(tmp_path / "model", synthetic.VibeVoiceShape(8, 256, 8192, 2, 1, 512, 2, (1,) * 7))
    synthetic.write_corpus(tmp_path / "data", [600])
    monkeypatch.setattr("asr_ft.training.memory_planner.USABLE_FRACTION", 5.0)
    torch.cuda.empty_cache()
    paths = [f"model.path={tmp_path / 'model'}", f"data.dir={tmp_path / 'data'}", f"output_dir={tmp_path / 'run'}"]
    cli("train", *paths, "memory.limit_gb=3.5", *SHORT_RUN)
    training_log = read_training_log(tmp_path / "run")
    assert "no layers checkpointed" in training_log
    assert "did not fit" in training_log
    assert len(load_history_values(tmp_path / "run")) == 2
