"""Training processes that are killed, run out of disk space or lose files resume to the same result."""

import os
import random
import resource
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock
from safetensors.torch import load_file

from asr_ft.training.run_directory import STAGING_PREFIX
from asr_ft.training.trainer import ProgressLogger
from tests.support import forked_cli
from tests.support.audio import generate_sine, write_labeled_audio
from tests.support.subprocesses import run_python
from tests.training.helpers import assert_weights_equal, load_metrics, read_training_log

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fault-tolerance")]
SIGNAL_EXIT_CODE_OFFSET = 128
FAILING_RANK_SCRIPT = """
import os, sys
from asr_ft.cli import main
from asr_ft.training.trainer import ProgressLogger

if os.environ["RANK"] == "1":
    ProgressLogger.on_save = lambda *_, **__: os._exit(9)
sys.exit(main())
"""


@pytest.fixture(scope="module")
def command(vibevoice, corpus):
    """Twelve steps with every source of randomness: batch order, hotwords, latent noise, augmentation and dropout."""
    overrides = ["trainer.per_device_train_batch_size=2", "trainer.logging_steps=1", "trainer.use_cpu=true"]
    overrides += ["model.precision=float32", "lora.dropout=0.1", "data.augment.snr_db=[5,20]", "lora=attention"]
    return ["train", f"model.path={vibevoice}", f"data.dir={corpus}", "data.cache_dir=cache", *overrides]


@pytest.fixture(scope="module")
def baseline_directory(command, tmp_path_factory):
    """The working directory of an uninterrupted run of `command`."""
    directory = tmp_path_factory.mktemp("baseline")
    result = forked_cli.run_cli(*command, cwd=directory)
    assert result.code == 0, result.output
    return directory


@pytest.fixture
def assert_resume_matches_baseline(command, baseline_directory, tmp_path):
    """Check that every saved adapter loads and that rerunning `command` gives the baseline, and return the output."""

    def resume_and_compare(*overrides):
        for path in tmp_path.glob("outputs/*/**/adapter_model.safetensors"):
            assert path.parent.name.startswith(STAGING_PREFIX) or load_file(path)
        result = forked_cli.run_cli(*command, *overrides, cwd=tmp_path)
        assert result.code == 0, result.output
        actual_run = find_run_directory(tmp_path)
        expected_run = find_run_directory(baseline_directory)
        assert_weights_equal(actual_run, expected_run)
        assert load_metrics(actual_run)["train_loss"] == pytest.approx(load_metrics(expected_run)["train_loss"])
        return result.output

    return resume_and_compare


def find_run_directory(working_directory):
    (run_directory,) = working_directory.glob("outputs/*")
    return run_directory


def inject_at_file_operation(operation_number, action, path_substring):
    """Call `action` before the `operation_number`th open or rename of a matching path in the working directory."""
    operation_count = 0

    def count_operation(event, arguments):
        nonlocal operation_count
        if event not in ("open", "os.rename"):
            return
        path = str(arguments[0])
        if path.startswith(str(Path.cwd())) and path_substring in path:
            operation_count += 1
            if operation_count == operation_number:
                action()

    sys.addaudithook(count_operation)


def inject_at_step(completed_step_count, action):
    """Call `action` at the start of the step that follows `completed_step_count` steps."""

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == completed_step_count:
            action()

    ProgressLogger.on_step_begin = on_step_begin


def signal_process(signal_number):
    os.kill(os.getpid(), signal_number)


def inject_group_signal(completed_step_count, signal_number):
    """Start a new process group, so that the signal reaches only this process and its data loader workers."""
    os.setsid()
    inject_at_step(completed_step_count, partial(os.killpg, 0, signal_number))


def set_file_size_limit(max_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))


def test_run_resumes_after_twenty_kills(command, assert_resume_matches_baseline, tmp_path):
    rng = random.Random(0)
    kill_process = partial(signal_process, signal.SIGKILL)
    for path_substring in ["cache"] * 4 + [""] * 4 + ["checkpoint-"] * 12:
        setup_hook = partial(inject_at_file_operation, rng.randint(1, 24), kill_process, path_substring)
        result = forked_cli.run_cli(*command, "trainer.save_steps=1", setup_hook=setup_hook, cwd=tmp_path)
        assert result.code == -signal.SIGKILL, result.output
    assert "Resuming from" in assert_resume_matches_baseline("trainer.save_steps=1")


@pytest.mark.parametrize(("signal_number", "step"), [(signal.SIGTERM, 5), (signal.SIGINT, 3)])
def test_signal_to_the_process_group_saves_a_checkpoint(
    command, assert_resume_matches_baseline, signal_number, step, tmp_path
):
    setup_hook = partial(inject_group_signal, step, signal_number)
    result = forked_cli.run_cli(*command, "trainer.dataloader_num_workers=1", setup_hook=setup_hook, cwd=tmp_path)
    assert result.code == SIGNAL_EXIT_CODE_OFFSET + signal_number
    assert "Traceback" not in result.output
    assert f"checkpoint-{step + 1}" in assert_resume_matches_baseline()


def test_signal_to_one_rank_saves_both_ranks(command, tmp_path):
    setup_hook = partial(inject_at_step, 0, partial(signal_process, signal.SIGTERM))
    results = forked_cli.run_distributed(*command, "output_dir=run", setup_hooks=(None, setup_hook), cwd=tmp_path)
    assert [result.code for result in results] == [SIGNAL_EXIT_CODE_OFFSET + signal.SIGTERM] * 2
    assert len(list(tmp_path.glob("run/checkpoint-1/rng_state_*"))) == 2


@pytest.mark.parametrize(
    ("setup_hook", "expected_path_substring"),
    [
        (partial(set_file_size_limit, 12_000), "features"),
        (partial(inject_at_step, 0, partial(set_file_size_limit, 20_000)), "checkpoint-"),
        (partial(set_file_size_limit, 50_000), "checkpoint-"),
    ],
    ids=["cache", "adapter", "optimizer"],
)
def test_run_resumes_after_a_failed_write(
    command, assert_resume_matches_baseline, setup_hook, expected_path_substring, tmp_path
):
    message = forked_cli.run_cli(*command, setup_hook=setup_hook, cwd=tmp_path).get_error_message()
    assert expected_path_substring in message
    assert "could not be written" in message
    assert_resume_matches_baseline()


def test_corrupted_cache_entries_are_recomputed(baseline_directory, assert_resume_matches_baseline, tmp_path):
    cache_directory = shutil.copytree(baseline_directory / "cache", tmp_path / "cache")
    for index, path in enumerate(cache_directory.rglob("*.features")):
        content = path.read_bytes()
        path.write_bytes(content[:100] if index % 2 else content[:500] + bytes(8) + content[508:])
    assert_resume_matches_baseline()


def test_run_resumes_after_its_cache_is_deleted(command, assert_resume_matches_baseline, tmp_path):
    setup_hook = partial(inject_at_step, 2, partial(shutil.rmtree, "cache"))
    result = forked_cli.run_cli(*command, "trainer.dataloader_num_workers=1", setup_hook=setup_hook, cwd=tmp_path)
    assert "removed during the run" in result.get_error_message()
    assert_resume_matches_baseline()


def test_concurrent_runs_share_a_cache(command, baseline_directory, tmp_path):
    wait_functions = [forked_cli.start_cli(*command, f"output_dir={name}", cwd=tmp_path) for name in ("a", "b")]
    assert [wait().code for wait in wait_functions] == [0, 0]
    for name in ("a", "b"):
        assert_weights_equal(tmp_path / name, find_run_directory(baseline_directory))


def test_locked_run_directory_is_rejected(command, baseline_directory):
    run_directory = find_run_directory(baseline_directory)
    with FileLock(run_directory / ".lock"):
        result = forked_cli.run_cli(*command, f"output_dir={run_directory}", cwd=baseline_directory)
    assert "is locked by another run" in result.get_error_message()


def test_missing_held_out_audio_does_not_discard_training(command, tmp_path):
    audio_path = write_labeled_audio(tmp_path, "held_out", generate_sine(2), text="the valve")
    moved_path = tmp_path / "moved"
    command = [*command, "data.eval_dir=held_out.json", "trainer.max_steps=2"]
    setup_hook = partial(inject_at_step, 1, partial(audio_path.rename, moved_path))
    result = forked_cli.run_cli(*command, setup_hook=setup_hook, cwd=tmp_path)
    assert "held_out.wav: no such audio file" in result.get_error_message()
    moved_path.rename(audio_path)
    assert "Only the final evaluation remains" in forked_cli.run_cli(*command, cwd=tmp_path).output


def test_diverged_run_saves_no_weights(command, tmp_path):
    overrides = ["trainer.learning_rate=1e30", "trainer.warmup_steps=0", "trainer.logging_steps=99"]
    assert "Lower trainer.learning_rate" in forked_cli.run_cli(*command, *overrides, cwd=tmp_path).get_error_message()
    assert not list(tmp_path.glob("outputs/**/*.safetensors"))


def test_run_resumes_after_one_rank_fails_under_torchrun(command, tmp_path):
    script_path = tmp_path / "failing_rank.py"
    script_path.write_text(FAILING_RANK_SCRIPT)
    command = [*command, "trainer.save_steps=2", "output_dir=run"]
    assert run_python(script_path, *command, processes=2, cwd=tmp_path).returncode != 0
    forked_cli.assert_distributed_succeeds(*command, cwd=tmp_path)
    assert "Resuming from" in read_training_log(tmp_path / "run")
