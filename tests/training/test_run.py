"""Complete runs of `asr-ft train` on tiny models, for each tuning method."""

import shutil

import pytest
import torch

from asr_ft import Decoding, Transcriber
from asr_ft.runtime.device import is_package_available
from tests.training.helpers import (
    SHORT_RUN,
    build_whisper_overrides,
    find_files_containing,
    load_adapter_config,
    load_history_values,
    load_metrics,
    load_stored_config,
    load_weights,
    read_training_log,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("training-run")]


class TestLoraRun:
    @pytest.fixture
    def run(self, train_once, model, data_overrides):
        overrides = ["lora.r=4", "trainer.eval_strategy=epoch", "trainer.hub_token=hf_secret"]
        return train_once(*model, *data_overrides, *SHORT_RUN, *overrides, directory_name="运行 (1), a=b")

    def test_output_starts_with_the_score_table(self, run):
        assert run.output.split()[:2] == ["base", "tuned"]

    def test_output_ends_with_the_run_directory(self, run):
        assert run.output.endswith(f"{run.directory}\n")

    def test_adapter_config_has_the_lora_settings(self, run):
        assert load_adapter_config(run.directory).items() >= {"r": 4, "lora_alpha": 8, "task_type": None}.items()

    def test_adapter_config_names_the_base_model(self, run):
        expected = load_stored_config(run.directory)["model"]["path"]
        assert load_adapter_config(run.directory)["base_model_name_or_path"] == expected

    def test_held_out_loss_decreases(self, run):
        first_loss, second_loss = load_history_values(run.directory, "eval_loss")
        assert second_loss < first_loss

    def test_log_has_the_memory_plan(self, run):
        assert "Memory plan" in read_training_log(run.directory)

    def test_hub_token_is_not_stored(self, run):
        assert not find_files_containing(run.directory, b"hf_secret")


class TestFullFineTuning:
    @pytest.fixture
    def run(self, train_once, model, corpus):
        return train_once(*model, "lora=none", "trainer.learning_rate=1e-3", f"data.dir={corpus}", *SHORT_RUN)

    def test_loss_decreases(self, run):
        losses = load_history_values(run.directory)
        assert losses[-1] < losses[0]

    def test_only_frozen_modules_are_unchanged(self, run):
        tuned = Transcriber(lora_path=run.directory, precision="float32").model
        base = Transcriber(load_stored_config(run.directory)["model"]["path"], precision="float32").model
        for name, weight in base.module.named_parameters():
            is_frozen = name.startswith(tuned.spec.frozen_modules)
            assert torch.equal(weight, tuned.module.get_parameter(name)) == is_frozen, name


@pytest.mark.skipif(not is_package_available("bitsandbytes"), reason="needs bitsandbytes")
class TestQLora:
    @pytest.fixture
    def overrides(self, model, corpus):
        return [*model, f"data.dir={corpus}", *SHORT_RUN, "trainer.learning_rate=3e-3"]

    @pytest.fixture
    def run(self, train_once, overrides):
        return train_once(*overrides, "model.quantization=4bit")

    def test_loss_decreases(self, run):
        losses = load_history_values(run.directory)
        assert losses[-1] < losses[0]

    def test_losses_approximate_those_of_lora(self, run, train_once, overrides):
        expected = load_history_values(train_once(*overrides, "model.quantization=none").directory)
        actual = load_history_values(run.directory)
        assert actual != expected
        assert actual == pytest.approx(expected, rel=0.03)

    def test_adapter_transcribes_with_4bit_weights(self, run, corpus):
        transcriber = Transcriber(lora_path=run.directory, quantization="4bit")
        assert transcriber.transcribe(corpus / "0.wav", decoding=Decoding(max_new_tokens=4)).usage.output_tokens

    def test_adapter_merges_into_the_unquantized_base(self, cli, run, tmp_path):
        cli("export", "--lora_path", run.directory, "--output_dir", tmp_path / "merged")
        assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()


ADAPTER_METHOD_ENTRIES = {
    "lora.method=rslora": {"use_rslora": True},
    "lora.method=dora": {"use_dora": True},
    "lora=ia3": {"peft_type": "IA3"},
}


def compute_value_projection(base_model, lora_path=None):
    module = Transcriber(base_model, lora_path, precision="float32", device="cpu").model.module
    projection = next(layer for name, layer in module.named_modules() if name.endswith("self_attn.v_proj"))
    return projection(torch.ones(1, 64))


@pytest.mark.parametrize("method", ADAPTER_METHOD_ENTRIES)
class TestAdapterMethod:
    @pytest.fixture
    def run(self, train_once, model, method, corpus):
        overrides = [*SHORT_RUN, "model.precision=float32", "data.hotwords.mode=static"]
        return train_once(*model, method, f"data.dir={corpus}", *overrides)

    def test_loss_decreases(self, run):
        losses = load_history_values(run.directory)
        assert losses[-1] < losses[0]

    def test_adapter_config_names_the_method(self, run, method):
        assert load_adapter_config(run.directory).items() >= ADAPTER_METHOD_ENTRIES[method].items()

    def test_merged_export_includes_the_adapter(self, cli, run, tmp_path):
        cli("export", "--lora_path", run.directory, "--output_dir", tmp_path / "merged")
        merged_output = compute_value_projection(tmp_path / "merged")
        torch.testing.assert_close(merged_output, compute_value_projection(None, run.directory), atol=1e-5, rtol=0)
        base_model = load_adapter_config(run.directory)["base_model_name_or_path"]
        assert not torch.allclose(merged_output, compute_value_projection(base_model))


class TestFinalScale:
    @pytest.fixture
    def overrides(self, whisper, corpus):
        overrides = ["lora.final_scale=0.5", "trainer.max_steps=2", "trainer.warmup_steps=0"]
        return [*build_whisper_overrides(whisper), f"data.dir={corpus}", *overrides]

    def assert_only_final_weights_are_scaled(self, run_directory):
        final_weights = load_weights(run_directory)
        for name, weight in load_weights(run_directory / "checkpoint-2").items():
            assert weight.any()
            assert torch.equal(final_weights[name], weight / 2 if "lora_B" in name else weight)

    def test_scale_applies_to_no_checkpoint(self, train_once, overrides):
        self.assert_only_final_weights_are_scaled(train_once(*overrides).directory)

    def test_scale_applies_once_after_a_resume(self, cli, train_once, overrides, tmp_path):
        run_directory = shutil.copytree(train_once(*overrides).directory, tmp_path / "run")
        cli("train", *overrides, f"output_dir={run_directory}", "trainer.resume_from_checkpoint=true")
        self.assert_only_final_weights_are_scaled(run_directory)


def test_max_audio_length_excludes_longer_recordings(cli, vibevoice, corpus, tmp_path):
    paths = [f"model.path={vibevoice}", f"data.dir={corpus}", f"output_dir={tmp_path}"]
    cli("train", *paths, "trainer.max_steps=1", "data.max_audio_length=3")
    assert load_metrics(tmp_path)["audio_seconds"] == pytest.approx(5.0)


def test_max_audio_length_that_excludes_everything_is_rejected(cli, vibevoice, corpus, tmp_path):
    paths = [f"model.path={vibevoice}", f"data.dir={corpus}", f"output_dir={tmp_path}"]
    assert "No recording with a transcript" in cli("train", *paths, "data.max_audio_length=0.5", fails=True)
