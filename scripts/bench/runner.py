"""Run commands in order within a time budget, and append each outcome to a file as soon as it is known."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

# Time between SIGINT and SIGKILL, in which pytest prints the failures that it has collected.
INTERRUPT_TIMEOUT_S = 5


@dataclass(frozen=True)
class Step:
    """One command with its timeout. `environment` is added to the environment of this process."""

    name: str
    command: list
    timeout_s: float
    environment: dict = field(default_factory=dict)


def append_record(path, record):
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def run_steps(steps, deadline, results_path, log_path):
    """Yield one record per step, with the status `passed`, `failed`, `timeout` or `skipped`.

    `deadline` is a value of `time.monotonic()`. It shortens a step's timeout, and steps after it are skipped.
    """
    for step in steps:
        start_time = time.monotonic()
        timeout_s = min(step.timeout_s, deadline - start_time)
        status = _run_step(step, timeout_s, log_path) if timeout_s > 0 else "skipped"
        record = {"step": step.name, "status": status, "seconds": time.monotonic() - start_time}
        append_record(results_path, record)
        yield record


def _run_step(step, timeout_s, log_path):
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | step.environment
    with log_path.open("a", encoding="utf-8") as log_file:
        print(f"\n===== {step.name} =====", file=log_file, flush=True)
        process = subprocess.Popen(
            step.command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, env=environment, process_group=0
        )
    try:
        return "passed" if process.wait(timeout_s) == 0 else "failed"
    except subprocess.TimeoutExpired:
        return "timeout"
    finally:
        _terminate_process_tree(process)


def _terminate_process_tree(process):
    """Kill `process` and its descendants, whose GPU memory would otherwise distort the timings of the next step."""
    descendants = []
    if process.poll() is None:
        # torchrun starts its workers in new sessions, outside the step's process group.
        descendants = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(INTERRUPT_TIMEOUT_S)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()
