"""Validation, holdout, source weights, augmentation and context sampling, through `asr-ft check` and `train`."""

import io
import json
import shutil
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest

from asr_ft.cli import main
from asr_ft.data.readers import read_recordings
from asr_ft.models.vibevoice.prompt import PromptBuilder
from asr_ft.models.whisper.prompt import WhisperPromptBuilder
from asr_ft.testing.synthetic import SAMPLE_RATE, write_corpus, write_wav
from tests.support.audio import generate_sine, write_encoded_audio, write_labeled_audio
from tests.support.constants import TOY_DATASET
from tests.support.media_files import truncate_file
from tests.support.subprocesses import run_python

pytestmark = pytest.mark.slow


class TrainingRun(NamedTuple):
    directory: Path
    stdout: str


class CachedRun(NamedTuple):
    train_loss: float
    cache_entry_count: int


def run_training(output_directory, *overrides):
    """Run `asr-ft train` from a module-scoped fixture, which cannot use `cli` or `mock_speech_checks`."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as stdout:
        patch.setattr("asr_ft.models.whisper.mismatch.MismatchDetector.find_mismatches", lambda *_: [])
        exit_code = main(["train", f"output_dir={output_directory}", "model.vad=false", *overrides])
    assert exit_code == 0
    return TrainingRun(output_directory, stdout.getvalue())


def read_json(path):
    return json.loads(path.read_bytes())


def write_invalid_corpus(directory):
    """Write a corpus with 10 errors and two valid recordings, one of which duplicates the audio of the other."""
    for index, name in enumerate(("valid", "missing", "empty", "truncated_wav")):
        write_labeled_audio(directory, name, generate_sine(4, 200 + index), text="x")
    (directory / "missing.wav").unlink()
    (directory / "empty.wav").write_bytes(b"")
    truncate_file(directory / "truncated_wav.wav")
    for name, codec in (("truncated_mp3.mp3", "libmp3lame"), ("truncated_flac.flac", "flac")):
        write_encoded_audio(directory / name, generate_sine(4), SAMPLE_RATE, codec)
        truncate_file(directory / name)
        (directory / name).with_suffix(".txt").write_text("x")
    segments = [
        {"start": 0, "end": 2, "text": "overlap"},
        {"start": 1, "end": 3, "text": "is valid"},
        {"start": 3, "end": 900, "text": "milliseconds"},
        {"start": 3, "end": 3.5, "text": "今天" * 20},
    ]
    write_labeled_audio(directory, "times", generate_sine(4, 300), segments=segments)
    reversed_segment = {"start": 2, "end": 1, "text": "x"}
    write_labeled_audio(directory, "reversed", generate_sine(4, 301), segments=[reversed_segment] * 2)
    write_labeled_audio(directory, "out_of_range", generate_sine(1, 302), text="x", offset=5, duration=1)
    write_labeled_audio(directory, "valid_copy", generate_sine(4, 200), text="y")
    return directory


@pytest.fixture(scope="module")
def check_result(tmp_path_factory):
    """The result of `asr-ft check --json` on the invalid corpus. The process fails if it imports torch."""
    script = "import sys; from asr_ft.cli import main; code = main(); assert 'torch' not in sys.modules; sys.exit(code)"
    return run_python("-c", script, "check", write_invalid_corpus(tmp_path_factory.mktemp("invalid")), "--json")


def test_check_fails_with_error_count_without_importing_torch(check_result):
    assert check_result.returncode == 1
    assert check_result.stderr == "error: The data has 10 errors.\n"


def test_check_counts_only_valid_recordings(check_result):
    report = json.loads(check_result.stdout)
    assert report["recordings"] == 2
    assert report["segments"] == 2
    assert report["seconds"] == 8


def test_check_reports_all_issues(check_result):
    issues = json.loads(check_result.stdout)["problems"]
    messages = {(Path(issue["file"]).stem, issue.get("segment")): issue["message"] for issue in issues}
    expected_phrases = {
        ("truncated_wav", None): "is truncated",
        ("truncated_mp3", None): "is truncated",
        ("truncated_flac", None): "is truncated",
        ("missing", None): "no such audio file",
        ("empty", None): "is empty",
        ("times", 2): "ends at 900 s",
        ("times", 3): "exceed the maximum speech rate",
        ("reversed", 0): "before its start",
        ("reversed", 1): "before its start",
        ("out_of_range", None): "The start time, 5 s, is past the end",
        ("valid_copy", None): "valid.json, with a different text",
    }
    assert messages.keys() == expected_phrases.keys()
    for key, phrase in expected_phrases.items():
        assert phrase in messages[key]


def test_check_summarizes_valid_corpus(cli):
    total_line, *lines = cli("check", TOY_DATASET).splitlines()
    assert [line.split(":")[0] for line in lines[:2]] == ["  train", "  held out"]
    histogram_counts = [int(line[16:].split()[0]) for line in lines if line.endswith("#")]
    assert sum(histogram_counts) == int(total_line.split()[0])


@pytest.fixture(scope="module")
def invalid_corpus_overrides(vibevoice, tmp_path_factory):
    directory = write_invalid_corpus(tmp_path_factory.mktemp("invalid"))
    write_labeled_audio(directory, "long", generate_sine(9), text="x")
    return [f"model.path={vibevoice}", f"data.dir={directory}"]


@pytest.fixture(scope="module")
def skip_errors_run(invalid_corpus_overrides, tmp_path_factory):
    overrides = ["data.skip_errors=true", "data.max_audio_length=5", "trainer.max_steps=1"]
    return run_training(tmp_path_factory.mktemp("skip_errors") / "run", *invalid_corpus_overrides, *overrides)


def test_train_rejects_corpus_with_errors(cli, invalid_corpus_overrides, tmp_path):
    assert "10 errors" in cli("train", *invalid_corpus_overrides, f"output_dir={tmp_path / 'run'}", fails=True)


def test_train_with_skip_errors_writes_issues_to_data_check(skip_errors_run):
    report = read_json(skip_errors_run.directory / "data_check.json")
    assert report["recordings"] == 2
    assert Counter(issue["severity"] for issue in report["problems"]) == {"error": 10, "warning": 2}


def test_train_with_skip_errors_logs_skipped_recordings(skip_errors_run):
    log_text = (skip_errors_run.directory / "train.log").read_text(encoding="utf-8")
    assert "5 errors (audio), skipped" in log_text
    assert "long.json: its duration of 9.0 s" in log_text


@pytest.fixture(scope="module")
def unsplit_corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unsplit") / "data"
    write_corpus(directory, [12] * 10)
    return directory


@pytest.fixture(scope="module")
def holdout_run(vibevoice, unsplit_corpus, tmp_path_factory):
    overrides = [f"model.path={vibevoice}", f"data.dir={unsplit_corpus}", "trainer.max_steps=1"]
    return run_training(tmp_path_factory.mktemp("holdout") / "run", *overrides)


def test_train_evaluates_automatic_holdout(holdout_run):
    assert "tuned" in holdout_run.stdout


def test_train_excludes_automatic_holdout_from_training(holdout_run):
    assert read_json(holdout_run.directory / "metrics.json")["audio_seconds"] == pytest.approx(108)


def test_train_writes_labels_of_automatic_holdout(holdout_run, unsplit_corpus):
    (recording,) = read_recordings([holdout_run.directory / "held_out.jsonl"])
    assert recording in read_recordings([unsplit_corpus])


@pytest.fixture
def two_source_command(whisper, corpus, tmp_path):
    """A command that trains on the 7 recordings of `corpus`, and on 1 recording of source `hk` with weight 3."""
    write_labeled_audio(tmp_path / "粤语", "a", generate_sine(2), text="好")
    return [
        "train",
        "model=whisper",
        f"model.path={whisper}",
        "model.language=en",
        f"data.dir={corpus}",
        f"data.sources.hk.dir={tmp_path / '粤语'}",
        "data.sources.hk.weight=3",
        f"output_dir={tmp_path / 'run'}",
    ]


def test_train_suggests_correction_for_misspelled_source_key(cli, two_source_command):
    assert "Did you mean language" in cli(*two_source_command, "data.sources.hk.langage=yue", fails=True)


def test_train_samples_source_language_by_weight(cli, two_source_command, monkeypatch):
    language_counts = Counter()
    encode_prompt = WhisperPromptBuilder.encode_prompt

    def record_language(builder, context, language, *args, **kwargs):
        language_counts[language] += 1
        return encode_prompt(builder, context, language, *args, **kwargs)

    monkeypatch.setattr(WhisperPromptBuilder, "encode_prompt", record_language)
    overrides = ["data.sources.hk.language=yue", "trainer.num_train_epochs=1", "trainer.per_device_train_batch_size=16"]
    cli(*two_source_command, *overrides)
    assert language_counts["yue"] * 7 == language_counts["en"] * 3 > 0


@pytest.fixture(scope="module", params=["vibevoice", "whisper"])
def augmentation_runs(request, corpus, tmp_path_factory):
    """Four consecutive runs that use one feature cache, by name."""
    directory = tmp_path_factory.mktemp("augmentation")
    noise_directory = directory / "noise"
    noise_directory.mkdir()
    shutil.copy(corpus / "0.wav", noise_directory)
    overrides = ["model=whisper", "model.language=en"] if request.param == "whisper" else []
    overrides += [
        f"model.path={request.getfixturevalue(request.param)}",
        "model.precision=float32",
        f"data.dir={corpus}",
        f"data.cache_dir={directory / 'cache'}",
        "trainer.num_train_epochs=1",
    ]
    noise_overrides = [f"data.augment.noise_dir={noise_directory}", "data.augment.snr_db=[-5,0]"]

    def run_with_cache(name, *extra_overrides):
        run = run_training(directory / name, *overrides, *extra_overrides)
        train_loss = read_json(run.directory / "metrics.json")["train_loss"]
        return CachedRun(train_loss, len(list((directory / "cache").rglob("*.features"))))

    runs = {}
    runs["clean"] = run_with_cache("clean")
    runs["noisy"] = run_with_cache("noisy", *noise_overrides)
    runs["repeated"] = run_with_cache("repeated", *noise_overrides)
    write_wav(noise_directory / "0.wav", generate_sine(1))
    runs["new_noise"] = run_with_cache("new_noise", *noise_overrides)
    return runs


def test_train_caches_augmented_copies_by_noise_content(augmentation_runs):
    assert [augmentation_runs[name].cache_entry_count for name in ("clean", "noisy", "new_noise")] == [7, 21, 35]


def test_train_reuses_cached_augmented_copies(augmentation_runs):
    assert augmentation_runs["repeated"] == augmentation_runs["noisy"]


def test_train_loss_depends_on_augmentation_noise(augmentation_runs):
    assert len({augmentation_runs[name].train_loss for name in ("clean", "noisy", "new_noise")}) == 3


@pytest.fixture
def collect_training_contexts(cli, vibevoice, tmp_path, monkeypatch):
    """A function that trains on one recording for six epochs, and returns the distinct contexts of the prompts."""
    contexts = set()
    encode_prompt = PromptBuilder.encode_prompt

    def record_context(builder, sample_count, context):
        contexts.add(tuple(context))
        return encode_prompt(builder, sample_count, context)

    def collect_contexts(hotword_mode):
        paths = [f"model.path={vibevoice}", f"data.dir={TOY_DATASET / 'train/00.json'}", f"output_dir={tmp_path}"]
        trainer_overrides = ["trainer.num_train_epochs=6", "trainer.dataloader_num_workers=0"]
        cli("train", *paths, *trainer_overrides, f"data.hotwords.mode={hotword_mode}")
        return contexts

    monkeypatch.setattr(PromptBuilder, "encode_prompt", record_context)
    return collect_contexts


def test_train_samples_contexts_in_dynamic_mode(collect_training_contexts):
    assert len(collect_training_contexts("dynamic")) > 3


def test_train_uses_label_context_in_static_mode(collect_training_contexts):
    assert collect_training_contexts("static") == {("Ashkelden", "Ysolda", "Marrowgate", "Halcyra", "Brynmoor")}
