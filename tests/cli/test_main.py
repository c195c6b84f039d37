"""The entry point of `asr-ft`: error reporting and process-wide setup."""

import pytest

from asr_ft.cli import COMMANDS, replace_parameters_with_flags
from asr_ft.errors import UserError


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("transcribe", "Set `batch_size` to 1, or `num_beams`.", "Set --batch_size to 1, or --num_beams."),
        ("train", "`config_dir` is missing.", "--config-dir is missing."),
        ("train", "Set `batch_size` to 1.", "Set `batch_size` to 1."),
        ("train", "`overrides` is positional.", "`overrides` is positional."),
        ("transcribe", "Run `asr-ft check` on batch_size.json.", "Run `asr-ft check` on batch_size.json."),
    ],
)
def test_replace_parameters_rewrites_only_the_flags_of_the_command(command, message, expected):
    assert replace_parameters_with_flags(message, command) == expected


def test_main_names_flags_in_library_errors(cli, monkeypatch):
    def raise_error(arguments):
        raise UserError("`audio_root` does not exist.")

    monkeypatch.setattr(COMMANDS["check"], "run_command", raise_error)
    assert cli("check", "data", fails=True) == "error: --audio_root does not exist.\n"


@pytest.mark.parametrize(("argv", "expected_count"), [(["train"], 1), (["serve"], 1), (["check", "data"], 0)])
def test_main_configures_malloc_only_for_model_commands(cli, monkeypatch, argv, expected_count):
    calls = []
    monkeypatch.setattr("asr_ft.cli.configure_malloc", lambda: calls.append(argv))
    monkeypatch.setattr(COMMANDS[argv[0]], "run_command", lambda arguments: None)
    cli(*argv)
    assert len(calls) == expected_count
