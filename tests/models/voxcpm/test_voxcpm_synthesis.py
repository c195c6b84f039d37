"""Speech synthesis with tiny VoxCPM models: voice prompts, seeds and length limits."""

import sys

import numpy as np
import pytest

from asr_ft import Synthesizer, UserError
from asr_ft.audio.decode import read_audio
from tests.models.voxcpm.helpers import CPU_OPTIONS, TEXT, synthesize_samples

pytestmark = pytest.mark.xdist_group("voxcpm-synthesis")

OPTIONS = {"max_seconds": 0.9, "inference_timesteps": 2}


@pytest.fixture(scope="module")
def synthesizer(voxcpm_directory):
    """A Synthesizer whose model never predicts the end of speech."""
    synthesizer = Synthesizer(voxcpm_directory, **CPU_OPTIONS)
    synthesizer.model.module.stop_head.weight.zero_()
    return synthesizer


@pytest.fixture(scope="module")
def cloned_speech(synthesizer, corpus):
    return synthesizer.synthesize(TEXT, corpus / "0.wav", "we can", **OPTIONS)


def build_synthesize_arguments(voxcpm_directory, output_path):
    return [
        "synthesize",
        "--base_model",
        voxcpm_directory,
        "--text",
        TEXT,
        "--max_seconds",
        "1",
        "--output",
        output_path,
    ]


def test_synthesize_flags_truncated_speech(cloned_speech):
    assert cloned_speech.ran_away


def test_synthesize_rounds_max_seconds_up_to_a_patch(cloned_speech):
    assert cloned_speech.seconds == pytest.approx(0.96)


def test_synthesize_warns_about_truncated_speech(synthesizer, caplog):
    synthesizer.synthesize(TEXT, **OPTIONS)
    assert "did not stop" in caplog.text


def test_synthesize_depends_on_the_voice_prompt(synthesizer, cloned_speech):
    assert not np.array_equal(cloned_speech.samples, synthesizer.synthesize(TEXT, **OPTIONS).samples)


def test_synthesize_depends_on_the_seed(synthesizer):
    assert not np.array_equal(synthesize_samples(synthesizer, seed=1), synthesize_samples(synthesizer))


def test_synthesize_accepts_an_audio_only_prompt_only_for_voxcpm2(synthesizer, corpus):
    if synthesizer.model.spec.config["architecture"] == "voxcpm2":
        assert synthesizer.synthesize(TEXT, corpus / "0.wav", **OPTIONS).ran_away
    else:
        with pytest.raises(UserError, match="Only VoxCPM2"):
            synthesizer.synthesize(TEXT, corpus / "0.wav")


def test_synthesize_rejects_text_that_exceeds_max_length(synthesizer):
    with pytest.raises(UserError, match="Shorten `text`"):
        synthesizer.synthesize("ships " * 300)


def test_synthesize_hides_the_upstream_progress_bar(synthesizer, capsys):
    synthesizer.synthesize(TEXT, **OPTIONS)
    assert "\r" not in capsys.readouterr().err


def test_synthesize_keeps_stderr_output_during_generation(synthesizer, capsys):
    estimator = synthesizer.model.module.feat_decoder.estimator
    with estimator.register_forward_hook(lambda *_: print("a warning", file=sys.stderr)):
        synthesizer.synthesize(TEXT, **OPTIONS)
    assert "a warning" in capsys.readouterr().err


def test_synthesize_command_writes_audio(cli, voxcpm_directory, tmp_path):
    cli(*build_synthesize_arguments(voxcpm_directory, tmp_path / "speech.wav"))
    assert len(read_audio(tmp_path / "speech.wav", 16_000)) > 3000


def test_synthesize_command_rejects_an_existing_output_path(cli, voxcpm_directory, tmp_path):
    output_path = tmp_path / "speech.wav"
    output_path.write_bytes(b"previous content")
    assert "does not exist yet" in cli(*build_synthesize_arguments(voxcpm_directory, output_path), fails=True)


def test_transcribe_command_rejects_a_tts_model(cli, voxcpm_directory, corpus):
    message = cli("transcribe", "--base_model", voxcpm_directory, "--audio_file", corpus / "0.wav", fails=True)
    assert "asr-ft synthesize" in message
