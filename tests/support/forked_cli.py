"""Run `asr-ft` in subprocesses, which start quickly because a fork server has preloaded the imports."""

import multiprocessing
import os
import socket
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

TIMEOUT_S = 120
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.forkserver_preload"])


@dataclass
class ProcessResult:
    code: int
    output: str

    def get_error_message(self):
        """Return the last line of a process that exited with 1 and without a traceback."""
        assert self.code == 1 and "Traceback" not in self.output, self.output[-3000:]
        return self.output.splitlines()[-1]


def _run_main(arguments, log_path, environment, cwd, setup_hook):
    from asr_ft.cli import main

    os.environ.update(environment)
    os.chdir(cwd)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), stream.fileno())
    if setup_hook:
        setup_hook()
    sys.exit(main(arguments))


def start_cli(*arguments, setup_hook=None, cwd=".", **environment):
    """Return a function that waits for the ProcessResult. `setup_hook` runs in the new process first."""
    log_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
    process_arguments = (list(map(str, arguments)), log_file.name, {**os.environ, **environment}, cwd, setup_hook)
    process = CONTEXT.Process(target=_run_main, args=process_arguments)
    # The first call starts the fork server, which finds its preloaded modules through PYTHONPATH.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        process.start()
    return partial(_wait_for_result, process, log_file)


def _wait_for_result(process, log_file):
    with log_file:
        process.join(TIMEOUT_S)
        timed_out = process.is_alive()
        process.kill()
        output = Path(log_file.name).read_text()
        assert not timed_out, output
        return ProcessResult(process.exitcode, output)


def run_cli(*arguments, **options):
    return start_cli(*arguments, **options)()


def run_distributed(*arguments, setup_hooks=(None, None), **environment):
    """Run two ranks with the environment variables that torchrun would set."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    group_environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    group_environment |= environment
    wait_functions = [
        start_cli(*arguments, setup_hook=hook, RANK=str(rank), LOCAL_RANK=str(rank), **group_environment)
        for rank, hook in enumerate(setup_hooks)
    ]
    return [wait() for wait in wait_functions]


def assert_distributed_succeeds(*arguments, **environment):
    for result in run_distributed(*arguments, **environment):
        assert result.code == 0, result.output[-4000:]
