"""Shorten the startup and the exit of a command. These affect the entire process, so only the CLI calls them."""

import atexit
import gc
import logging
import os
import sys
import threading
from collections.abc import Callable

from asr_ft.runtime.compat import import_transformers_modeling, is_imported


def preload_model_libraries() -> None:
    """Import PyTorch and transformers without garbage collection, and exclude their objects from later collections.

    The imports create hundreds of thousands of objects, which stay reachable until the process exits.
    """
    if is_imported("transformers.modeling_utils"):
        return
    gc.disable()
    try:
        import_transformers_modeling()
    finally:
        gc.freeze()
        gc.enable()
    # nanobind extensions, such as Triton's, print a leak report if their objects are frozen during finalization.
    atexit.register(gc.unfreeze)


def run_without_finalization(command: Callable[[], int]) -> int:
    """Return the exit code of `command`, and make the process exit with it before the interpreter's finalization.

    Threads are still joined, and the `atexit` handlers that were registered during `command` still run. Finalization
    would only destroy the modules. If `command` raises an exception, the process exits normally.
    """
    from tqdm import tqdm

    exit_code = None

    def exit_process() -> None:
        if exit_code is not None and _flush_output():
            os._exit(exit_code)

    # Handlers run in reverse order of registration.
    atexit.register(exit_process)
    # tqdm's default lock is a named semaphore, which starts a second interpreter as its resource tracker.
    tqdm.set_lock(threading.RLock())
    exit_code = command()
    return exit_code


def _flush_output() -> bool:
    """Flush the logs and the standard streams, and return whether that succeeded. Finalization reports a failure."""
    logging.shutdown()
    try:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    except OSError:
        return False
    return True
