"""Progress logging without a terminal."""

import logging
import queue
from logging.handlers import QueueHandler

import pytest

from asr_ft import progress
from asr_ft.progress import report_progress, track_progress


@pytest.fixture
def wait_for_message(monkeypatch):
    """A function that returns the next progress message that starts with its `prefix`."""
    records = queue.SimpleQueue()
    logger = logging.Logger("progress")
    logger.addHandler(QueueHandler(records))
    monkeypatch.setattr(progress, "log", logger)
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", 0.01)

    def wait_for_prefix(prefix):
        for _ in range(3000):
            message = records.get(timeout=30).getMessage()
            if message.startswith(prefix):
                return message
        return None

    return wait_for_prefix


def test_blocked_operation_logs_its_elapsed_time(wait_for_message):
    with report_progress("Loading"):
        assert wait_for_message("Loading: ").endswith(" s elapsed")


def test_innermost_operation_logs_its_counts(wait_for_message):
    with report_progress("Preparing"):
        for clip in track_progress("abc", "Aligning", unit="clips"):
            if clip == "c":
                assert wait_for_message("Aligning: 2/3 clips")
        assert wait_for_message("Preparing: ")


def test_command_without_a_progress_report_logs_its_elapsed_time(cli, wait_for_message, monkeypatch):
    messages = []
    monkeypatch.setattr("asr_ft.cli.check.run_command", lambda _: messages.append(wait_for_message("asr-ft check: ")))
    cli("check", "data")
    assert messages[0]
