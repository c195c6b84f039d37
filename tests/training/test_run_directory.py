"""Rerunning a command resumes its run, accepts a finished run, or rejects a different run."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from asr_ft.training.run_directory import create_output_directory
from tests.training.helpers import (
    DETERMINISTIC_RUN,
    SHORT_RUN,
    assert_weights_equal,
    build_whisper_overrides,
    get_adapter_mtime,
    load_history_values,
    load_metrics,
    load_stored_config,
    read_training_log,
    write_manifest,
)

pytestmark = pytest.mark.xdist_group("run-directory")


def test_launches_in_the_same_second_get_separate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({create_output_directory("whisper") for _ in range(3)}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("last_complete_step", [3, 4], ids=["mid_epoch", "epoch_end"])
def test_rerun_resumes_to_the_same_weights(cli, train_once, model, last_complete_step, corpus, tmp_path):
    overrides = [*model, f"data.dir={corpus}", *DETERMINISTIC_RUN, "lora.dropout=0.1"]
    overrides += ["trainer.per_device_train_batch_size=2", "trainer.save_steps=1", "trainer.save_total_limit=null"]
    baseline = train_once(*overrides)
    run_directory = shutil.copytree(baseline.directory, tmp_path / "run")
    incomplete_step = last_complete_step + 1
    for name in ("metrics.json", "adapter_model.safetensors", f"checkpoint-{incomplete_step}/trainer_state.json"):
        (run_directory / name).unlink()
    for step in range(incomplete_step + 1, load_metrics(baseline.directory)["steps"] + 1):
        shutil.rmtree(run_directory / f"checkpoint-{step}")
    cli("train", *overrides, f"output_dir={run_directory}")
    assert f"Resuming from {run_directory}/checkpoint-{last_complete_step}" in read_training_log(run_directory)
    assert_weights_equal(run_directory, baseline.directory)


@pytest.mark.slow
class TestFullFineTuningCheckpoint:
    @pytest.fixture
    def overrides(self, model, corpus):
        return [*model, "lora=none", f"data.dir={corpus}", *DETERMINISTIC_RUN, "trainer.save_steps=1"]

    @pytest.fixture
    def baseline(self, train_once, overrides):
        return train_once(*overrides)

    @pytest.fixture
    def resume_command(self, overrides, baseline, tmp_path):
        checkpoint = baseline.directory / "checkpoint-1"
        return ["train", *overrides, f"trainer.resume_from_checkpoint={checkpoint}", f"output_dir={tmp_path}"]

    def test_resume_gives_the_same_weights(self, cli, resume_command, baseline, tmp_path):
        cli(*resume_command)
        assert_weights_equal(tmp_path, baseline.directory)

    def test_resume_rejects_another_learning_rate(self, cli, resume_command):
        assert "learning_rate" in cli(*resume_command, "trainer.learning_rate=1", fails=True)


@pytest.fixture(scope="module")
def manifests(corpus, tmp_path_factory):
    """The overrides for manifests of five training rows and two held-out rows."""
    directory = tmp_path_factory.mktemp("manifests")
    train_path = write_manifest(directory / "train.jsonl", corpus, range(5))
    eval_path = write_manifest(directory / "eval.jsonl", corpus, [5, 6])
    return [f"data.dir={train_path}", f"data.eval_dir={eval_path}"]


@pytest.mark.slow
class TestFinishedRun:
    @pytest.fixture
    def overrides(self, whisper, manifests):
        return [*build_whisper_overrides(whisper), *manifests, *SHORT_RUN, "trainer.logging_steps=10"]

    @pytest.fixture
    def original_run(self, train_once, overrides):
        return train_once(*overrides)

    @pytest.fixture
    def run_directory(self, original_run, tmp_path):
        return shutil.copytree(original_run.directory, tmp_path / "run")

    @pytest.fixture
    def rerun(self, cli, overrides, run_directory):
        """Run the original command with more overrides, on a copy of its run directory."""

        def run_command(*extra_overrides, fails=False):
            return cli("train", *overrides, f"output_dir={run_directory}", *extra_overrides, fails=fails)

        return run_command

    @pytest.fixture
    def expected_output(self, original_run, run_directory):
        return original_run.output.replace(str(original_run.directory), str(run_directory))

    @pytest.fixture
    def verify_adapter_is_unchanged(self, run_directory):
        expected_mtime = get_adapter_mtime(run_directory)
        yield
        assert get_adapter_mtime(run_directory) == expected_mtime

    @pytest.mark.usefixtures("verify_adapter_is_unchanged")
    def test_rerun_accepts_a_stored_config_that_predates_a_key(self, rerun, run_directory, expected_output):
        config_path = run_directory / "config.yaml"
        config_text = config_path.read_text()
        assert "  token_mask: 0.0\n" in config_text
        config_path.write_text(config_text.replace("  token_mask: 0.0\n", ""))
        assert rerun() == expected_output

    @pytest.mark.usefixtures("verify_adapter_is_unchanged")
    def test_rerun_records_the_path_of_a_moved_base_model(self, rerun, whisper, run_directory, tmp_path):
        model_path = shutil.copytree(whisper, tmp_path / "moved_model")
        rerun(f"model.path={model_path}")
        assert load_stored_config(run_directory)["model"]["path"] == str(model_path)

    def test_rerun_accepts_moved_inputs(self, rerun, whisper, corpus, expected_output, tmp_path):
        model_path = shutil.copytree(whisper, tmp_path / "moved_model")
        manifest_path = write_manifest(tmp_path / "moved.jsonl", corpus, range(5))
        assert rerun(f"model.path={model_path}", f"data.dir={manifest_path}") == expected_output

    @pytest.mark.usefixtures("verify_adapter_is_unchanged")
    def test_rerun_rejects_a_changed_setting(self, rerun):
        assert "lora.r: was 32, is 8" in rerun("lora.r=8", fails=True)

    @pytest.mark.usefixtures("verify_adapter_is_unchanged")
    def test_rerun_rejects_a_changed_label(self, rerun, corpus, tmp_path):
        manifest_path = write_manifest(tmp_path / "train.jsonl", corpus, range(5))
        manifest_path.write_text(manifest_path.read_text().replace("ships", "ships!", 1))
        assert "fingerprint.data" in rerun(f"data.dir={manifest_path}", fails=True)

    def test_rerun_rejects_rows_moved_to_the_held_out_set(self, rerun, corpus, tmp_path):
        train_path = write_manifest(tmp_path / "train.jsonl", corpus, range(4))
        eval_path = write_manifest(tmp_path / "eval.jsonl", corpus, [4, 5, 6])
        assert "fingerprint.data" in rerun(f"data.dir={train_path}", f"data.eval_dir={eval_path}", fails=True)

    def test_rerun_rejects_replaced_base_weights(self, rerun, whisper, tmp_path):
        model_path = shutil.copytree(whisper, tmp_path / "model")
        weights = load_file(whisper / "model.safetensors")
        weights["model.encoder.conv1.bias"] += 1
        save_file(weights, model_path / "model.safetensors")
        assert "fingerprint.model" in rerun(f"model.path={model_path}", fails=True)

    def test_requested_resume_trains_additional_epochs(self, rerun, run_directory):
        rerun("trainer.num_train_epochs=3", "trainer.resume_from_checkpoint=true")
        assert load_metrics(run_directory)["steps"] == 3

    def test_requested_resume_applies_new_intervals(self, rerun, run_directory):
        intervals = ["trainer.logging_steps=1", "trainer.save_steps=1", "trainer.save_total_limit=null"]
        rerun("trainer.resume_from_checkpoint=true", "trainer.max_steps=4", "trainer.ddp_timeout=5", *intervals)
        assert load_history_values(run_directory, "step") == [3, 4]
        assert (run_directory / "checkpoint-3").is_dir()


@pytest.mark.slow
def test_output_directory_with_foreign_results_is_rejected(cli, vibevoice, corpus):
    paths = [f"model.path={vibevoice}", f"data.dir={corpus}", f"output_dir={vibevoice}"]
    assert "would overwrite" in cli("train", *paths, fails=True)
