"""The `asr-ft` command. Each subcommand imports its heavy dependencies only when it runs, so `--help` is fast."""

import re
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from asr_ft.cli import check, evaluate, export, score, serve, synthesize, train, transcribe
from asr_ft.cli.console import configure_console_logging, is_main_process
from asr_ft.errors import UserError
from asr_ft.progress import report_progress
from asr_ft.runtime.allocator import configure_malloc
from asr_ft.runtime.process import run_without_finalization

COMMANDS = {
    "check": check,
    "train": train,
    "transcribe": transcribe,
    "synthesize": synthesize,
    "evaluate": evaluate,
    "score": score,
    "export": export,
    "serve": serve,
}
# These commands run a model repeatedly. `export` streams the weights, so retaining freed memory would raise its peak.
MODEL_COMMANDS = {"train", "transcribe", "synthesize", "evaluate", "serve"}
# These commands close their output files, and leave no process group or experiment tracker to finalize.
FAST_EXIT_COMMANDS = {"transcribe", "synthesize"}
RANK_ZERO_REPORT_TIMEOUT_S = 10
INTERRUPTED_EXIT_CODE = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit code.

    Without `argv`, this is the entry point of the process: it reads `sys.argv`, and the caller must exit with the code.
    """
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    if argv is None and arguments.command in FAST_EXIT_COMMANDS:
        return run_without_finalization(partial(_run_command, arguments))
    return _run_command(arguments)


def _run_command(arguments: Namespace) -> int:
    if arguments.command in MODEL_COMMANDS:
        configure_malloc()
    try:
        with configure_console_logging(), _report_command_progress(arguments.command):
            arguments.run(arguments)
    except (UserError, OSError) as error:
        if not is_main_process():
            # Most errors are raised on every rank. torchrun terminates this process once rank 0 has reported it.
            time.sleep(RANK_ZERO_REPORT_TIMEOUT_S)
        print(f"error: {replace_parameters_with_flags(str(error), arguments.command)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_CODE
    return 0


def parse_arguments(argv: Sequence[str]) -> Namespace:
    """Parse `argv`. The `command` attribute of the result is the name of the subcommand."""
    parser, command_parsers = _create_parsers()
    if argv and argv[0] in command_parsers:
        # Only a subcommand's parser accepts flags between positional arguments, as in `a=1 -m b=2`.
        return command_parsers[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def replace_parameters_with_flags(message: str, command: str) -> str:
    """Replace each backticked parameter name in `message` with the flag of that name, if `command` has one."""
    _, command_parsers = _create_parsers()
    for flag in re.findall(r"--[\w-]+", command_parsers[command].format_usage()):
        parameter = flag.removeprefix("--").replace("-", "_")
        message = message.replace(f"`{parameter}`", flag)
    return message


def _create_parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """Return the top-level parser, and the parser of each subcommand by name."""
    parser = ArgumentParser("asr-ft", description="Fine-tune speech models on your own recordings.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command_parser = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command_parser)
        command_parser.set_defaults(run=module.run_command, command=name)
    return parser, subparsers.choices


def _report_command_progress(command: str) -> AbstractContextManager[object]:
    """Report the elapsed time during phases without a progress report. A server is idle by design, so it is exempt."""
    return nullcontext() if command == "serve" else report_progress(f"asr-ft {command}")
