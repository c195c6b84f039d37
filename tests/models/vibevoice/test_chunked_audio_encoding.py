"""Encoding audio in chunks and batches gives the latents of the upstream encoders."""

import pytest
import torch

from asr_ft.audio.decode import read_audio
from asr_ft.config.schema import ModelConfig
from asr_ft.models.registry import create_spec
from asr_ft.runtime.device import Placement
from tests.support.constants import DEVICES

TOLERANCES = {"cpu": 1e-5, "cuda": 5e-3}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("use_fused_blocks", [False, True])
def test_chunked_encoding_matches_upstream(use_fused_blocks, device, vibevoice, corpus):
    spec = create_spec(ModelConfig(path=str(vibevoice)))
    audio_encoder = spec.load(Placement(torch.device(device), torch.float32)).audio_encoder
    audio_encoder.chunk_frames = 30
    audio_encoder.fused_blocks_guard.is_enabled = use_fused_blocks
    waveforms = [read_audio(corpus / f"{index}.wav", spec.sample_rate) for index in (0, 6, 1)]
    # This impulse makes the peak limit the gain of the loudness normalization.
    waveforms[0][5] = 50.0
    for waveform, features in zip(waveforms, audio_encoder(waveforms), strict=True):
        inputs = spec.processor.feature_extractor(waveform, sampling_rate=spec.sample_rate).input_values.to(device)
        for name, encoder in audio_encoder.encoders.items():
            expected = encoder(inputs).latents[0].cpu()
            assert (features[name] - expected).norm() / expected.norm() < TOLERANCES[device]
    assert audio_encoder.fused_blocks_guard.is_enabled == use_fused_blocks


def negate_states(_block, hidden_states, padding_cache):
    return -hidden_states


def test_faulty_fused_blocks_fall_back_to_upstream(vibevoice, corpus, monkeypatch, caplog):
    spec = create_spec(ModelConfig(path=str(vibevoice)))
    audio_encoder = spec.load(Placement(torch.device("cpu"), torch.float32)).audio_encoder
    waveforms = [read_audio(corpus / "0.wav", spec.sample_rate)]
    expected = audio_encoder(waveforms)
    audio_encoder.fused_blocks_guard.is_enabled = True
    monkeypatch.setattr("asr_ft.models.vibevoice.encoder_kernels._FusedConvBlock.__call__", negate_states)
    torch.testing.assert_close(audio_encoder(waveforms), expected)
    assert len(caplog.messages) == 1
    assert "Disabled the fused audio encoder" in caplog.text
