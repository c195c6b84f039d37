"""The logic of `make gpu-check`, with small scripts in place of the benchmarks."""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import gpu_check
import psutil
import pytest

from bench import checkpoints, runner
from bench.checkpoints import ensure_checkpoint
from bench.runner import Step, run_steps
from tests.support.constants import ROOT

pytestmark = pytest.mark.slow

STEP_NAMES = [name for timeouts in gpu_check.PARTS.values() for name in timeouts]
HANGING_SOURCE = "import time; time.sleep(600)"


def make_step(name, source="", timeout_s=60):
    return Step(name, [sys.executable, "-S", "-c", source], timeout_s)


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def get_statuses(steps, directory, budget_s=600):
    records = run_steps(steps, time.monotonic() + budget_s, directory / "results.jsonl", directory / "log")
    return [record["status"] for record in records]


@pytest.fixture
def run_check(tmp_path, monkeypatch):
    """Run `gpu_check.main` with steps that record one row each. `failing_step` crashes after its row."""

    def run_main(*arguments, failing_step=None):
        def build_step(name, timeout_s, results_path, options):
            source = f"print({json.dumps({'case': name})!r}, file=open({str(results_path)!r}, 'a'), flush=True)"
            return make_step(name, f"{source}; raise SystemExit({int(name == failing_step)})")

        monkeypatch.setattr(gpu_check, "build_step", build_step)
        return gpu_check.main(["--toy", f"--results_dir={tmp_path}", f"--work_dir={tmp_path}", *arguments])

    return run_main


def read_case_names(directory):
    records = [record for path in sorted(directory.glob("*.jsonl")) for record in read_records(path)]
    return [record["case"] for record in records if "case" in record]


def test_gpu_check_runs_both_parts_in_order(run_check, tmp_path):
    assert run_check() == 0
    assert read_case_names(tmp_path) == STEP_NAMES


def test_gpu_check_runs_only_the_selected_part(run_check, tmp_path):
    run_check("--part=2")
    assert read_case_names(tmp_path) == list(gpu_check.PARTS[2])


def test_gpu_check_keeps_all_rows_after_a_failing_step(run_check, tmp_path):
    run_check(failing_step=STEP_NAMES[0])
    assert read_case_names(tmp_path) == STEP_NAMES


def test_gpu_check_exits_nonzero_after_a_failing_step(run_check):
    assert run_check(failing_step=STEP_NAMES[0]) == 1


def test_gpu_check_exits_nonzero_when_steps_are_skipped(run_check):
    assert run_check("--budget_s=0") == 1


def test_gpu_check_keeps_results_of_earlier_runs(run_check, tmp_path):
    run_check("--steps", "voxcpm")
    run_check("--steps", "whisper-steps")
    assert read_case_names(tmp_path) == ["voxcpm", "whisper-steps"]


def test_gpu_check_rejects_steps_outside_the_part(run_check):
    with pytest.raises(SystemExit):
        run_check("--part=2", "--steps", "voxcpm")


def test_gpu_check_requires_a_gpu_at_full_size(monkeypatch):
    monkeypatch.setattr(gpu_check, "has_cuda", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        gpu_check.main([])


def test_part_budget_is_under_nine_minutes():
    assert gpu_check.PART_BUDGET_S + runner.INTERRUPT_TIMEOUT_S < 9 * 60


def test_run_steps_records_a_result_before_the_next_step_starts(tmp_path):
    check_results = f"assert 'first' in open({str(tmp_path / 'results.jsonl')!r}).read()"
    assert get_statuses([make_step("first"), make_step("second", check_results)], tmp_path) == ["passed", "passed"]


def test_run_steps_continues_after_a_timeout(tmp_path):
    assert get_statuses([make_step("first", HANGING_SOURCE, 0.1), make_step("second")], tmp_path) == [
        "timeout",
        "passed",
    ]


def test_run_steps_stops_at_the_deadline(tmp_path):
    steps = [make_step("first", HANGING_SOURCE, 600), make_step("second")]
    assert get_statuses(steps, tmp_path, budget_s=0.5) == ["timeout", "skipped"]


def test_run_steps_terminates_the_workers_of_a_crashed_step(tmp_path):
    source = (
        f"import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', {HANGING_SOURCE!r}]).pid); sys.exit(1)"
    )
    get_statuses([make_step("crash", source)], tmp_path)
    worker_id = int((tmp_path / "log").read_text().split()[-1])
    for _ in range(600):
        try:
            if psutil.Process(worker_id).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    pytest.fail(f"Worker {worker_id} is still running.")


def test_benchmark_steps_share_one_checkpoint_directory(tmp_path):
    options = gpu_check.parse_arguments([f"--work_dir={tmp_path}"])
    names = [name for name in STEP_NAMES if name != gpu_check.TEST_STEP]
    commands = [gpu_check.build_step(name, 1, tmp_path, options).command for name in names]
    assert {command[command.index("--checkpoint_dir") + 1] for command in commands} == {tmp_path / "checkpoints"}


def test_vibevoice_checkpoint_is_written_once(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(checkpoints, "run_in_subprocess", lambda *arguments, **_: calls.append(arguments))
    for _ in range(2):
        checkpoints.ensure_vibevoice_checkpoint(SimpleNamespace(checkpoint_dir=tmp_path), "7b")
    assert len(calls) == 1


def test_ensure_checkpoint_discards_an_interrupted_write(tmp_path):
    def write_partially(directory):
        (directory / "truncated").touch()
        raise OSError

    with pytest.raises(OSError):
        ensure_checkpoint(tmp_path / "model", write_partially)
    directory = ensure_checkpoint(tmp_path / "model", lambda directory: (directory / "complete").touch())
    assert [path.name for path in directory.iterdir()] == ["complete"]


def test_find_gpu_test_modules_skips_modules_without_the_marker(tmp_path):
    # The marker names are split, so that this module is not selected itself.
    sources = {"marked": "@pytest.mark" + ".gpu", "parametrized": "DEV" + "ICES", "unrelated": "import missing"}
    (tmp_path / "package").mkdir()
    for name, source in sources.items():
        (tmp_path / f"package/test_{name}.py").write_text(source)
    assert [path.stem for path in gpu_check.find_gpu_test_modules(tmp_path)] == ["test_marked", "test_parametrized"]


def test_cuda_step_selects_tests_by_marker(tmp_path):
    command = gpu_check.build_step(gpu_check.TEST_STEP, 1, tmp_path, None).command
    assert command[1:5] == ["-m", "pytest", "-m", "gpu"]
    assert ROOT / "tests/integration/test_cuda.py" in command


def test_makefile_installs_nothing_for_a_given_interpreter():
    command = ["make", "--dry-run", "--always-make", "gpu-check", "GPU_PYTHON=python3", "PART=2"]
    output = subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True)
    assert output.startswith("python3 scripts/gpu_check.py")
    assert output.split()[-2:] == ["--part", "2"]
