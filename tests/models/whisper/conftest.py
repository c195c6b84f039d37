"""A Whisper model with random weights, which the tests of this directory share."""

import pytest

from asr_ft import Transcriber


@pytest.fixture(scope="session")
def whisper_model(whisper):
    """The WhisperModel in float32. Its language is given by name, and has a token only since large-v3."""
    return Transcriber(whisper, language="Cantonese", device="cpu", precision="float32").model


@pytest.fixture(scope="session")
def prompt_builder(whisper_model):
    return whisper_model.spec.prompt_builder
