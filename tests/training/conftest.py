"""Fixtures that run `asr-ft train` in this process."""

import pytest

from tests.training.helpers import CompletedRun


@pytest.fixture(scope="session")
def completed_runs():
    return {}


@pytest.fixture
def train_once(cli, completed_runs, tmp_path_factory):
    """Return the CompletedRun of the given overrides, which is trained once per session. Tests must not modify it."""

    def get_or_train(*overrides, directory_name="run"):
        key = (overrides, directory_name)
        if key not in completed_runs:
            directory = tmp_path_factory.mktemp("shared") / directory_name
            completed_runs[key] = CompletedRun(directory, cli("train", *overrides, f"output_dir={directory}"))
        return completed_runs[key]

    return get_or_train


@pytest.fixture
def data_overrides(corpus):
    """Train on six recordings of the corpus, and hold out the first."""
    return [f"data.dir={corpus}", f"data.eval_dir={corpus / '0.json'}", "trainer.warmup_steps=0"]
