"""Shared fixtures: tiny models of the real architectures, a small corpus, the CLI and a browser.

Heavy libraries are imported inside the fixtures, so that tests without a model start quickly.
"""

import os
import shutil

import numpy as np
import pytest
from hypothesis import settings

from tests.support.constants import TOY_DATASET
from tests.support.mock_vad import accept_all_frames

RANDOM_MODEL_FIXTURES = {"vibevoice", "whisper", "model"}

# Without a GPU, Triton runs its kernels in an interpreter. It reads this variable on import.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Point the feature cache at a temporary directory. Downloaded models stay in the user's cache."""
    from huggingface_hub.constants import HF_HOME

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def mock_speech_checks(request):
    """Mock the VAD and the transcript mismatch detector in tests that use a model with random weights."""
    fixture_names = set(request.fixturenames)
    with pytest.MonkeyPatch.context() as patch:
        if fixture_names & RANDOM_MODEL_FIXTURES and "real_vad" not in fixture_names:
            patch.setattr("asr_ft.audio.vad.compute_speech_probabilities", accept_all_frames)
            patch.setattr("asr_ft.models.whisper.mismatch.MismatchDetector.find_mismatches", lambda *_: [])
        yield


@pytest.fixture
def real_vad():
    """Disable `mock_speech_checks`."""


@pytest.fixture(scope="session")
def vibevoice(tmp_path_factory):
    """Return the directory of a VibeVoice model with random weights."""
    import torch

    from asr_ft.testing import synthetic

    directory = tmp_path_factory.mktemp("vibevoice")
    synthetic.write_vibevoice(directory, synthetic.VIBEVOICE_SHAPES["toy"], dtype=torch.float32)
    return directory


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    """Return the directory of a Whisper model with random weights, and the mel bins and token layout of large-v3."""
    import torch

    from asr_ft.testing import synthetic

    directory = tmp_path_factory.mktemp("whisper")
    synthetic.write_whisper(directory, **synthetic.WHISPER_SHAPES["toy"], dtype=torch.float32)
    return directory


@pytest.fixture(scope="module", params=["toy", "toy2"])
def voxcpm_directory(request, tmp_path_factory):
    """Return the directory of a VoxCPM or VoxCPM2 model with random weights."""
    from asr_ft.runtime.device import is_package_available
    from bench import baseline_voxcpm

    if not is_package_available("voxcpm"):
        pytest.skip("needs the voxcpm package")
    directory = tmp_path_factory.mktemp(request.param)
    baseline_voxcpm.write_model(directory, request.param)
    return directory


@pytest.fixture(params=["vibevoice", "whisper"])
def model(request):
    """Return the overrides that select each ASR family's random model."""
    path = f"model.path={request.getfixturevalue(request.param)}"
    return [path] if request.param == "vibevoice" else ["model=whisper", path, "model.language=en"]


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Return a directory of random labels on real speech, which the VAD accepts in subprocesses too."""
    from asr_ft.audio.decode import read_audio
    from asr_ft.testing import synthetic

    directory = tmp_path_factory.mktemp("corpus") / "clips"
    durations_s = [1.0, 1.7, 2.3, 3.1, 4.0, 5.2, 6.0]
    synthetic.write_corpus(directory, durations_s)
    for index, duration_s in enumerate(durations_s):
        speech = read_audio(TOY_DATASET / f"train/{index:02}.opus", synthetic.SAMPLE_RATE)[
            round(0.6 * synthetic.SAMPLE_RATE) :
        ]
        synthetic.write_wav(directory / f"{index}.wav", np.resize(speech, round(duration_s * synthetic.SAMPLE_RATE)))
    return directory


@pytest.fixture
def cli(capsys):
    """Return a function that runs `asr-ft` in this process and returns stdout, or stderr if `fails` is set."""
    from asr_ft.cli import main

    def run_command(*arguments, fails=False):
        exit_code = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert exit_code == int(fails), output.err
        return output.err if fails else output.out

    return run_command


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("google-chrome"))
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Yield a browser page, and fail the test if it requests any URL other than a `file:` or `data:` URL."""
    page = browser.new_page()
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    yield page
    assert all(url.startswith(("file:", "data:")) for url in requested_urls)
