"""Batched synthesis reproduces the upstream loop, which generates one sentence at a time."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from asr_ft import Synthesizer
from asr_ft.audio.decode import read_audio
from asr_ft.config.schema import SynthesisOptions
from asr_ft.models.tts import VoicePrompt
from tests.models.voxcpm.helpers import CPU_OPTIONS, TEXT

pytestmark = pytest.mark.xdist_group("voxcpm-batch-synthesis")

TEXTS = [TEXT, "ships", "we can close that item after review", "on friday", "the item"]
OPTIONS = SynthesisOptions(seed=3, inference_timesteps=3, max_seconds=0.7)


@pytest.fixture(scope="module")
def tts_model(voxcpm_directory):
    """A model whose stop prediction varies between patches."""
    tts_model = Synthesizer(voxcpm_directory, **CPU_OPTIONS).model
    generator = torch.Generator().manual_seed(0)
    for layer in (tts_model.module.stop_proj, tts_model.module.stop_head, tts_model.module.fsq_layer.out_proj):
        layer.weight.normal_(generator=generator)
    return tts_model


@pytest.fixture(scope="module")
def prompt_waveforms(tts_model, corpus):
    waveform = (
        read_audio(corpus / "0.wav", tts_model.spec.sample_rate) if tts_model.spec.supports_audio_only_prompt else None
    )
    return [None, waveform, None, waveform, None]


def record_latents(tts_model, synthesize):
    """Return the results of `synthesize`, and the latents that the VAE decoded for them."""
    vae = tts_model.upstream_model.audio_vae
    with patch.object(vae, "decode", wraps=vae.decode) as decode:
        return synthesize(), [call.args[0] for call in decode.call_args_list]


def test_batch_equals_the_upstream_loop(tts_model, prompt_waveforms):
    prompts = [None if waveform is None else VoicePrompt(waveform, text=None) for waveform in prompt_waveforms]
    expected, expected_latents = record_latents(
        tts_model,
        lambda: [tts_model.synthesize(text, prompt, OPTIONS) for text, prompt in zip(TEXTS, prompts, strict=True)],
    )
    actual, actual_latents = record_latents(
        tts_model, lambda: tts_model.synthesize_batch(TEXTS, prompt_waveforms, OPTIONS)
    )
    assert {speech.ran_away for speech in expected} == {True, False}
    assert len(actual_latents) == len(TEXTS)
    torch.testing.assert_close(actual_latents, expected_latents, atol=1e-4, rtol=0)
    for actual_speech, expected_speech in zip(actual, expected, strict=True):
        assert actual_speech.ran_away == expected_speech.ran_away
        assert actual_speech.sample_rate == expected_speech.sample_rate
        np.testing.assert_allclose(actual_speech.samples, expected_speech.samples, atol=1e-5)


def test_batch_runs_in_bfloat16(voxcpm_directory, prompt_waveforms):
    tts_model = Synthesizer(voxcpm_directory, precision="bfloat16", device="cpu").model
    for speech in tts_model.synthesize_batch(TEXTS[:2], prompt_waveforms[:2], OPTIONS):
        assert speech.seconds > 0
        assert np.isfinite(speech.samples).all()
