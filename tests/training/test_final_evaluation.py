"""The final evaluation uses the run's settings for both models, and can be repeated without training."""

import gc
import weakref
from unittest.mock import Mock

import pytest
import torch

from asr_ft import Transcriber, UserError
from asr_ft.evaluation.comparison import Comparison
from asr_ft.models.whisper.runner import WhisperRunner
from asr_ft.training.parameters import prepare_trainable_module
from tests.support.forked_cli import assert_distributed_succeeds
from tests.training.helpers import (
    build_whisper_overrides,
    get_adapter_mtime,
    load_metrics,
    read_training_log,
    write_manifest,
)

pytestmark = pytest.mark.slow


def build_evaluate_arguments(run_directory, directory):
    paths = ["--data", directory / "eval.jsonl", "--cache_dir", directory / "cache"]
    return ["evaluate", "--lora_path", run_directory, *paths]


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(whisper, corpus, run_directory, tmp_path):
    train_path = write_manifest(tmp_path / "train.jsonl", corpus, [4, 5])
    eval_path = write_manifest(tmp_path / "eval.jsonl", corpus, [0, 1])
    paths = [f"data.dir={train_path}", f"data.eval_dir={eval_path}", f"output_dir={run_directory}"]
    paths.append(f"data.cache_dir={tmp_path / 'cache'}")
    return ["train", *build_whisper_overrides(whisper), *paths, "trainer.max_steps=1"]


@pytest.fixture
def recorded_settings(monkeypatch):
    """The hotword bonus and the attention implementation of each call of `transcribe_many`."""
    transcribe_many = Transcriber.transcribe_many
    settings = []

    def record_settings(transcriber, *args, **kwargs):
        model_config = transcriber.model.model_config
        settings.append((model_config.hotword_bonus, model_config.attn_implementation))
        return transcribe_many(transcriber, *args, **kwargs)

    monkeypatch.setattr(Transcriber, "transcribe_many", record_settings)
    return settings


@pytest.mark.parametrize("tuning", ["lora=attention", "lora=none"])
def test_trained_weights_are_released_before_the_evaluation(cli, command, tuning, monkeypatch):
    module_references = []

    def record_module(model, peft_config):
        module_references.append(weakref.ref(model.module))
        return prepare_trainable_module(model, peft_config)

    def check_release(*_):
        gc.collect()
        assert [reference() for reference in module_references] == [None]
        return Comparison({}, {})

    monkeypatch.setattr("asr_ft.training.fit.prepare_trainable_module", record_module)
    monkeypatch.setattr("asr_ft.training.run.run_final_evaluation", check_release)
    cli(*command, tuning)


def test_failed_evaluation_is_repeated_without_training(cli, command, run_directory, monkeypatch):
    def raise_error(*_):
        raise UserError("The evaluation failed.")

    with monkeypatch.context() as patch:
        patch.setattr("asr_ft.training.run.run_final_evaluation", raise_error)
        cli(*command, fails=True)
    adapter_mtime = get_adapter_mtime(run_directory)
    cli(*command)
    metrics = load_metrics(run_directory)
    assert metrics["steps"] == 1
    assert metrics["train_loss"] > 0
    assert "eval" in metrics
    assert get_adapter_mtime(run_directory) == adapter_mtime


def test_changed_out_of_domain_set_is_scored_without_training(cli, command, corpus, run_directory, tmp_path):
    manifest_path = write_manifest(tmp_path / "general.jsonl", corpus, [2])
    command += ["data.eval_dir=null", f"eval.general_dir={manifest_path}"]
    cli(*command)
    adapter_mtime = get_adapter_mtime(run_directory)
    write_manifest(manifest_path, corpus, [2, 3])
    cli(*command)
    assert load_metrics(run_directory)["general"]["tuned"]["recordings"] == 2
    assert get_adapter_mtime(run_directory) == adapter_mtime


def test_smaller_batch_completes_an_evaluation_that_ran_out_of_memory(cli, command, run_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(WhisperRunner, "prefill", Mock(side_effect=torch.OutOfMemoryError))
        assert "ran out of memory" in cli(*command, "model.vad=false", fails=True)
    cli(*command, "model.vad=false", "eval.batch_size=1")
    assert load_metrics(run_directory)["eval"]["tuned"]["recordings"] == 2


def test_base_model_is_scored_with_the_settings_of_the_run(cli, command, recorded_settings, run_directory, tmp_path):
    cli(*command, "model.hotword_bonus=3", "model.attn_implementation=sdpa")
    assert recorded_settings == [(3, "sdpa")] * 2
    recorded_settings.clear()
    cli(*build_evaluate_arguments(run_directory, tmp_path), "--report", tmp_path / "a.html")
    assert recorded_settings == [(3, "auto")] * 2


def test_second_run_transcribes_only_with_the_tuned_model(cli, command, recorded_settings, run_directory, tmp_path):
    cli(*command)
    recorded_settings.clear()
    cli(*command, "lora.r=2", f"output_dir={tmp_path / 'second'}")
    assert len(recorded_settings) == 1
    assert load_metrics(tmp_path / "second")["eval"]["base"] == load_metrics(run_directory)["eval"]["base"]
    assert len(list((tmp_path / "cache").glob("base_outputs/*/*.json"))) == 2


def test_second_report_transcribes_only_with_the_tuned_model(cli, command, recorded_settings, run_directory, tmp_path):
    cli(*command)
    arguments = build_evaluate_arguments(run_directory, tmp_path)
    cli(*arguments, "--report", tmp_path / "a.html")
    recorded_settings.clear()
    cli(*arguments, "--report", tmp_path / "b.html")
    assert len(recorded_settings) == 1
    assert (tmp_path / "b.html").read_bytes() == (tmp_path / "a.html").read_bytes()


def test_distributed_run_completes_a_partial_cache(cli, command, corpus, tmp_path):
    command += ["model.vad=false", "model.precision=float32", "trainer.use_cpu=true"]
    cli(*command)
    write_manifest(tmp_path / "eval.jsonl", corpus, [0, 2, 1])
    assert_distributed_succeeds(*command, f"output_dir={tmp_path / 'distributed'}")
    cli(*command, f"output_dir={tmp_path / 'uncached'}", f"data.cache_dir={tmp_path / 'empty'}")
    assert "Read 2 of 3 transcripts from the cache" in read_training_log(tmp_path / "distributed")
    assert load_metrics(tmp_path / "distributed")["eval"]["base"] == load_metrics(tmp_path / "uncached")["eval"]["base"]
