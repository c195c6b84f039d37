"""Training runs of tiny VoxCPM models."""

import json

import pytest
import torch
from safetensors.torch import load_file

from asr_ft import Synthesizer
from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.data.readers import read_recordings
from asr_ft.data.windowing import extract_utterances
from tests.models.voxcpm.helpers import build_train_arguments, run_command, synthesize_samples
from tests.support.audio import generate_sine, write_labeled_audio
from tests.support.constants import WANDB_OFFLINE
from tests.support.forked_cli import assert_distributed_succeeds

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("voxcpm-training")]

STOP_LOSS_WEIGHT = 0.5


def load_metrics(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())


def load_history(run_directory, key):
    return [entry[key] for entry in load_metrics(run_directory)["history"] if key in entry]


def load_weights(run_directory):
    return load_file(next(run_directory.glob("*model.safetensors")))


def load_tensorboard_tags(run_directory):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(run_directory / "tensorboard")).Reload().Tags()


@pytest.fixture(scope="module")
def validation_overrides(manifest_path, whisper):
    return [
        f"data.eval_dir={manifest_path}",
        f"eval.judge={whisper}",
        "model.language=en",
        "trainer.eval_strategy=epoch",
        "trainer.learning_rate=3e-3",
    ]


@pytest.fixture(scope="module", params=["voxcpm_lora", "voxcpm_full"])
def recipe_overrides(request, validation_overrides):
    return [
        f"recipes={request.param}",
        *validation_overrides,
        f"loss.stop={STOP_LOSS_WEIGHT}",
        "trainer.num_train_epochs=4",
        "trainer.save_steps=2",
        "trainer.save_total_limit=9",
    ]


@pytest.fixture(scope="module")
def run_directory(voxcpm_directory, manifest_path, recipe_overrides, tmp_path_factory):
    directory = tmp_path_factory.mktemp("recipe") / "run"
    run_command(*build_train_arguments(voxcpm_directory, manifest_path, directory), *recipe_overrides)
    return directory


@pytest.fixture(scope="module")
def distributed_run_directory(voxcpm_directory, manifest_path, validation_overrides, tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed") / "run"
    assert_distributed_succeeds(
        *build_train_arguments(voxcpm_directory, manifest_path, directory),
        *validation_overrides,
        "trainer.num_train_epochs=2",
        "trainer.per_device_train_batch_size=1",
        "trainer.report_to=[wandb,tensorboard]",
        **WANDB_OFFLINE,
    )
    return directory


@pytest.fixture(scope="module")
def meeting_directory(tmp_path_factory):
    """An ASR corpus of one recording with two speakers, whose third and fourth segments overlap."""
    directory = tmp_path_factory.mktemp("meeting")
    segments = [
        {"speaker": "a", "start": 0, "end": 1, "text": "the valve"},
        {"speaker": "b", "start": 1, "end": 2, "text": "ships"},
        {"speaker": "a", "start": 2, "end": 3.5, "text": "over"},
        {"speaker": "b", "start": 3, "end": 4, "text": "lap"},
        {"speaker": "a", "start": 4, "end": 6, "text": "on"},
    ]
    write_labeled_audio(directory, "meeting", generate_sine(7), segments=segments)
    return directory


@pytest.fixture(scope="module")
def speaker_run_directory(voxcpm_directory, meeting_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("speaker") / "run"
    arguments = build_train_arguments(voxcpm_directory, meeting_directory, directory)
    run_command(*arguments, "data.speaker=a", "data.max_batch_tokens=5")
    return directory


def test_training_reduces_the_validation_loss(run_directory):
    validation_losses = load_history(run_directory, "eval_loss")
    assert validation_losses[-1] < validation_losses[0]


def test_training_loss_is_the_weighted_sum_of_its_terms(run_directory):
    terms = zip(load_history(run_directory, "loss/diff"), load_history(run_directory, "loss/stop"), strict=True)
    expected = [flow_loss + STOP_LOSS_WEIGHT * stop_loss for flow_loss, stop_loss in terms]
    assert load_history(run_directory, "loss") == pytest.approx(expected, rel=1e-4)


def test_final_evaluation_reports_a_lower_loss_than_the_base(run_directory):
    losses = load_metrics(run_directory)["eval_loss"]
    assert losses["tuned"] < losses["base"]


def test_report_has_three_audio_players_per_clip(run_directory):
    assert (run_directory / "report.html").read_text(encoding="utf-8").count("<audio") == 9


def test_resume_reproduces_the_weights_exactly(
    run_directory, voxcpm_directory, manifest_path, recipe_overrides, tmp_path
):
    run_command(
        *build_train_arguments(voxcpm_directory, manifest_path, tmp_path / "resumed"),
        *recipe_overrides,
        f"trainer.resume_from_checkpoint={run_directory / 'checkpoint-2'}",
    )
    torch.testing.assert_close(load_weights(tmp_path / "resumed"), load_weights(run_directory), atol=0, rtol=0)


def test_synthesizer_loads_an_intermediate_checkpoint(run_directory):
    assert synthesize_samples(Synthesizer(lora_path=run_directory / "checkpoint-2")).any()


def test_distributed_training_reduces_the_validation_loss(distributed_run_directory):
    first_loss, second_loss = load_history(distributed_run_directory, "eval_loss")
    assert second_loss < first_loss


def test_distributed_training_logs_audio_to_tensorboard(distributed_run_directory):
    assert "speech/0" in load_tensorboard_tags(distributed_run_directory)["audio"]


def test_distributed_training_logs_loss_terms_to_tensorboard(distributed_run_directory):
    assert "train/loss/stop" in load_tensorboard_tags(distributed_run_directory)["scalars"]


def test_distributed_training_logs_audio_to_wandb(distributed_run_directory):
    assert list(distributed_run_directory.glob("wandb/offline-run-*/files/media/audio/*.wav"))


def test_extract_utterances_skips_overlapping_segments(meeting_directory):
    (recording,) = resolve_durations(read_recordings([meeting_directory]))
    assert [utterance.text for utterance in extract_utterances(recording)] == ["the valve", "ships", "on"]


def test_training_rejects_an_unknown_speaker(cli, voxcpm_directory, meeting_directory, tmp_path):
    arguments = build_train_arguments(voxcpm_directory, meeting_directory, tmp_path / "run")
    assert "Choose from a, b" in cli(*arguments, "data.speaker=c", fails=True)


def test_training_uses_only_the_utterances_of_the_selected_speaker(speaker_run_directory):
    assert load_metrics(speaker_run_directory)["audio_seconds"] == 3


def test_training_takes_one_step_per_utterance_above_the_token_limit(speaker_run_directory):
    assert load_metrics(speaker_run_directory)["steps"] == 6


def test_evaluate_scores_the_utterances_of_all_speakers(cli, speaker_run_directory, meeting_directory, whisper):
    options = ["--data", meeting_directory, "--judge", whisper, "--language", "en", "--json"]
    scores = json.loads(cli("evaluate", "--lora_path", speaker_run_directory, *options))
    assert scores["wer"]["length"] == 4
