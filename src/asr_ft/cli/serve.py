"""Serve a model and its adapters through an OpenAI-compatible transcription API and a web UI."""

import os
import signal
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

from asr_ft.cli.model_options import add_transcriber_arguments, load_transcriber
from asr_ft.errors import UserError

MAX_DRAIN_TIMEOUT_S = 86_400


def add_arguments(parser: ArgumentParser) -> None:
    add_transcriber_arguments(
        parser, nargs="+", action="extend", default=[], metavar="NAME=DIR", help="adapters, by their names in the API"
    )
    parser.add_argument("--host", default="127.0.0.1", help="the bind address (default: loopback only)")
    parser.add_argument("--port", type=int, default=8000, help="0 selects a free port (default: %(default)s)")
    parser.add_argument("--api_key", help="also the web UI's password (default: $ASR_FT_API_KEY, else none)")
    parser.add_argument(
        "--max_upload_mb", type=float, default=500, metavar="MB", help="the upload size limit (default: %(default)s)"
    )
    parser.add_argument(
        "--max_queue",
        type=int,
        default=32,
        metavar="N",
        help="the maximum number of queued requests (default: %(default)s)",
    )
    parser.add_argument(
        "--drain_timeout_s",
        type=float,
        default=5,
        metavar="SECONDS",
        help="how long accepted requests may continue after SIGTERM or Ctrl-C (default: %(default)s)",
    )


def run_command(arguments: Namespace) -> None:
    from asr_ft.runtime.device import is_package_available

    if not is_package_available("gradio"):
        raise UserError('The server needs an optional dependency. Install it with: pip install ".[serve]"')
    from asr_ft.serving.request_queue import BASE_MODEL_NAME, RequestQueue
    from asr_ft.serving.server import ServerConfig, run_server

    adapter_paths = _parse_adapter_specs(arguments.lora_path, reserved_name=BASE_MODEL_NAME)
    if min(arguments.batch_size, arguments.max_queue) < 1:
        raise UserError(
            f"--batch_size {arguments.batch_size} --max_queue {arguments.max_queue}: both must be 1 or more."
        )
    if not 0 <= arguments.drain_timeout_s <= MAX_DRAIN_TIMEOUT_S:
        raise UserError(f"--drain_timeout_s {arguments.drain_timeout_s:g}: must be from 0 to {MAX_DRAIN_TIMEOUT_S}.")
    base_options = _resolve_shared_base(arguments, adapter_paths.values())
    api_key = arguments.api_key or os.environ.get("ASR_FT_API_KEY")
    max_upload_bytes = round(arguments.max_upload_mb * 1e6)
    server_config = ServerConfig(arguments.host, arguments.port, api_key, max_upload_bytes, arguments.drain_timeout_s)
    # Until the server handles signals, SIGTERM raises KeyboardInterrupt, so that temporary files are removed on exit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with server_config.bind_socket() as listener:
        transcriber = load_transcriber(arguments, **base_options, lora_path=None)
        for name, path in adapter_paths.items():
            transcriber.load_lora_weights(path, name)
        run_server(RequestQueue(transcriber, arguments.batch_size, arguments.max_queue), server_config, listener)


def _resolve_shared_base(arguments: Namespace, adapter_paths: Iterable[Path]) -> dict[str, str | None]:
    """Return the `base_model`, `revision` and `tokenizer` from `arguments`, or else those that the adapters record."""
    from asr_ft.models.model_source import TunedDirectory

    directories = [TunedDirectory.from_path(path) for path in adapter_paths]
    base_model = arguments.base_model or _require_single_value(
        {directory.base_model for directory in directories},
        "The adapters have different base models ({values}). Start one server per base model.",
    )
    revision = arguments.revision or _require_single_value(
        {directory.base_revision for directory in directories if directory.base_model == base_model} - {None},
        "The adapters use different commits of their base model ({values}). Select one with --revision.",
    )
    recorded_tokenizer = directories[0].get_run_setting("tokenizer") if directories else None
    return {"base_model": base_model, "revision": revision, "tokenizer": arguments.tokenizer or recorded_tokenizer}


def _require_single_value(values: set[str | None], message: str) -> str | None:
    """Return the single element of `values`, or None if it is empty. Raise UserError(`message`) if it has several."""
    if len(values) > 1:
        raise UserError(message.format(values=", ".join(sorted(map(str, values)))))
    return next(iter(values), None)


def _parse_adapter_specs(entries: Iterable[str], reserved_name: str) -> dict[str, Path]:
    """Parse `NAME=DIR` entries. NAME defaults to the directory's base name, which can contain `=` in a sweep."""
    adapter_paths: dict[str, Path] = {}
    for entry in entries:
        if "=" not in entry or Path(entry).expanduser().is_dir():
            name = Path(entry).resolve().name
            directory = entry
        else:
            name, directory = entry.split("=", 1)
        if name in (*adapter_paths, reserved_name, ""):
            raise UserError(
                f"--lora_path {entry}: the name '{name}' is already in use. Set a unique one with NAME=DIR."
            )
        adapter_paths[name] = Path(directory).expanduser()
    return adapter_paths
