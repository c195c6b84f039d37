"""Run the CUDA tests and the GPU benchmarks, in two parts of under 9 minutes each.

Part N appends to part-N.jsonl (every benchmark row and the status of every step) and part-N.log (all output).
The exit status is 0 only if every step passed.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from bench.runner import Step, append_record, run_steps
from bench.tables import format_table

ROOT = Path(__file__).resolve().parents[1]
TEST_STEP = "cuda-tests"
# The timeout of each step in seconds, in order of priority. All other names are cases of benchmark.py.
PARTS = {
    1: {"vibevoice-decoding": 210, "whisper-steps": 130, "voxcpm": 170, TEST_STEP: 240},
    2: {"vibevoice": 290, "whisper-clips": 200, "vibevoice-hour": 170, "whisper-windows": 130},
}
PART_BUDGET_S = 520
MAX_TEST_WORKERS = 8
# A test gets the `gpu` marker directly, or from a parameter in DEVICES of tests/support/constants.py.
GPU_MARKER_PATTERN = re.compile(r"\bmark\.gpu\b|\bDEVICES\b")


def parse_arguments(argv):
    step_names = [name for timeouts in PARTS.values() for name in timeouts]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", type=int, choices=PARTS, help="default: both")
    parser.add_argument("--steps", nargs="+", choices=step_names, default=step_names, help="the steps to run")
    parser.add_argument("--results_dir", type=Path, default=ROOT / "outputs/gpu-check")
    parser.add_argument("--work_dir", type=Path, default=ROOT / "build/gpu-check", help="the checkpoint cache")
    parser.add_argument("--budget_s", type=float, default=PART_BUDGET_S, help="the time limit of each part")
    parser.add_argument("--toy", action="store_true", help="use tiny models, which need no GPU")
    options = parser.parse_args(argv)
    if options.part and not PARTS[options.part].keys() & options.steps:
        parser.error(f"--steps names no step of part {options.part}, which has: {', '.join(PARTS[options.part])}")
    return options


def find_gpu_test_modules(test_directory):
    """Return the test modules below `test_directory` that use the `gpu` marker, without importing any.

    pytest imports every module that it collects, and a GPU host lacks the dependencies of the other modules.
    """
    paths = sorted(test_directory.rglob("test_*.py"))
    return [path for path in paths if GPU_MARKER_PATTERN.search(path.read_text(encoding="utf-8"))]


def build_step(name, timeout_s, results_path, options):
    if name == TEST_STEP:
        worker_count = min(MAX_TEST_WORKERS, os.cpu_count())
        command = [sys.executable, "-m", "pytest", "-m", "gpu", *find_gpu_test_modules(ROOT / "tests"), "--verbose"]
        command += ["--tb=short", "--durations=10", f"--numprocesses={worker_count}", "--maxschedchunk=1"]
        return Step(name, command, timeout_s, {"OMP_NUM_THREADS": "1"})
    command = [sys.executable, ROOT / "scripts/benchmark.py", name, "--output", results_path]
    command += ["--work_dir", options.work_dir, "--checkpoint_dir", options.work_dir / "checkpoints"]
    if options.toy:
        command.append("--toy")
    return Step(name, command, timeout_s)


def has_cuda():
    """Check for CUDA in a subprocess, so that this process holds no CUDA state and survives a broken torch."""
    command = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    return subprocess.run(command, check=False).returncode == 0


def format_results(lines):
    """Format the JSON `lines` of one part as a table for each benchmark case, and a table of step statuses."""
    records = [json.loads(line) for line in lines]
    rows = [record for record in records if "case" in record]
    sections = list(dict.fromkeys(record["machine"] for record in records if "machine" in record))
    sections += [format_table(list(group)) for _, group in itertools.groupby(rows, lambda row: row["case"])]
    sections.append(format_table([record for record in records if "step" in record]))
    return "\n\n".join(sections)


def run_part(part, options):
    """Return whether all selected steps of `part` passed."""
    results_path = options.results_dir / f"part-{part}.jsonl"
    log_path = results_path.with_suffix(".log")
    timeouts = {name: timeout_s for name, timeout_s in PARTS[part].items() if name in options.steps}
    steps = [build_step(name, timeout_s, results_path, options) for name, timeout_s in timeouts.items()]
    if not steps:
        return True
    append_record(results_path, {"part": part, "started": datetime.now(UTC).isoformat(timespec="seconds")})
    previous_line_count = len(results_path.read_bytes().splitlines())
    print(f"Part {part}: {', '.join(timeouts)}. Output goes to {log_path}.", flush=True)
    statuses = set()
    for record in run_steps(steps, time.monotonic() + options.budget_s, results_path, log_path):
        print(f"{record['step']}: {record['status']} after {record['seconds']:.0f} s", flush=True)
        statuses.add(record["status"])
    print(f"\n{format_results(results_path.read_bytes().splitlines()[previous_line_count:])}\n", flush=True)
    return statuses == {"passed"}


def main(argv=None):
    options = parse_arguments(argv)
    if not options.toy and not has_cuda():
        sys.exit(f"torch in {sys.executable} finds no CUDA GPU. Use --toy to run the steps on a CPU at toy size.")
    options.results_dir.mkdir(parents=True, exist_ok=True)
    options.work_dir.mkdir(parents=True, exist_ok=True)
    parts = [options.part] if options.part else list(PARTS)
    outcomes = [run_part(part, options) for part in parts]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
