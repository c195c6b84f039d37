"""Crash-safe checkpoint writing, and the deferral of termination signals until a checkpoint is saved."""

import os
import re
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from safetensors import SafetensorError

from asr_ft.errors import UserError
from asr_ft.files import fix_safetensors_permissions
from asr_ft.training.run_directory import STAGING_PREFIX

TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# torch reports a failed write as a RuntimeError, which only its message identifies.
_TORCH_WRITE_ERROR = re.compile("write|unexpected pos|iostream")


class SignalRecorder:
    """Records a termination signal, so that the training loop can act on it between steps."""

    def __init__(self) -> None:
        self.signal_number = 0
        """The last signal that was received, or 0."""

    @contextmanager
    def intercept_signals(self) -> Iterator[None]:
        """Record TERMINATION_SIGNALS inside this context. After one signal, SIGINT raises KeyboardInterrupt again."""
        previous_handlers = {}
        # Python allows only the main thread to install signal handlers.
        if threading.current_thread() is threading.main_thread():
            previous_handlers = {
                signal_number: signal.signal(signal_number, self._handle_signal)
                for signal_number in TERMINATION_SIGNALS
            }
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self.signal_number = signal_number
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def stage_model_files(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory, and then atomically move each of its files to `output_directory`.

    The weights move last, so that their presence implies that of the config files.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=output_directory) as staging_name:
        staging_directory = Path(staging_name)
        yield staging_directory
        fix_safetensors_permissions(staging_directory)
        fsync_directory(staging_directory)
        for path in sorted(staging_directory.iterdir(), key=lambda path: path.suffix == ".safetensors"):
            path.replace(output_directory / path.name)


def fsync_directory(directory: Path) -> None:
    """Flush every file below `directory` to the disk."""
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Convert each library's exception for a failed write to `directory` to a UserError."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _TORCH_WRITE_ERROR.search(str(error)):
            raise
        raise UserError(
            f"{directory}: could not be written ({str(error).splitlines()[0]}). If the disk is full, free some space. "
            "The same command then resumes from the last complete checkpoint."
        ) from error
