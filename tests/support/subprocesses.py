"""Run Python scripts in new interpreters."""

import os
import subprocess
import sys

from tests.support.constants import ROOT

TIMEOUT_S = 600


def run_python(*arguments, processes=None, **options):
    """Run `python *arguments`, under torchrun if `processes` is set. `options` go to `subprocess.run`."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}"] if processes else []
    command = [sys.executable, *torchrun, *map(str, arguments)]
    options = {"cwd": ROOT, "env": os.environ | {"OMP_NUM_THREADS": "1"}, "check": False} | options
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S, **options)


def run_python_checked(*arguments, **options):
    """Return the standard output of `run_python`, which must exit with 0."""
    result = run_python(*arguments, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout
