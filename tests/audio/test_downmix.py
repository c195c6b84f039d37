"""Channels are averaged, and a signal in opposite polarity is not canceled."""

import numpy as np
import pytest

from asr_ft.audio.decode import AudioReader, read_audio
from tests.support.media_files import SAMPLE_RATE, generate_sweep, write_media


def write_channels(path, channels, layout="stereo", codec="pcm_f32le"):
    return write_media(path, np.array(channels), codec, layout=layout)


def test_downmix_averages_unrelated_channels_exactly(tmp_path):
    channels = np.random.default_rng(0).uniform(-1, 1, (2, 3 * SAMPLE_RATE + 5)).astype(np.float32)
    actual = read_audio(write_channels(tmp_path / "a.wav", channels), SAMPLE_RATE)
    np.testing.assert_array_equal(actual, channels.mean(axis=0))


@pytest.mark.parametrize(("right_gain", "expected_gain"), [(-1, 1), (-0.5, 0.75), (-0.02, 0.49), (0, 0.5), (1, 1)])
def test_downmix_inverts_only_a_channel_that_would_cancel(right_gain, expected_gain, tmp_path):
    signal = generate_sweep(2.01)
    actual = read_audio(write_channels(tmp_path / "a.wav", [signal, right_gain * signal]), SAMPLE_RATE)
    np.testing.assert_allclose(actual, expected_gain * signal, atol=1e-6)


def test_downmix_detects_opposite_polarity_under_common_mode_hum(tmp_path):
    signal = generate_sweep(2)
    hum = 0.3 + 0.3 * np.sin(2 * np.pi * 50 * np.arange(len(signal)) / SAMPLE_RATE)
    actual = read_audio(write_channels(tmp_path / "a.wav", [hum + signal, hum - signal]), SAMPLE_RATE)
    np.testing.assert_allclose(actual, signal, atol=1e-6)


@pytest.mark.parametrize(
    ("layout", "gains"),
    [("5.1", [0, 0, 1, 0, 0, 0]), ("5.1", [1, -1, 0, 0, -1, 1]), ("7.1", [0, 1, 0, 0, 0, 0, 0, -1])],
)
@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.wv", "wavpack")])
def test_downmix_keeps_the_signal_of_every_surround_channel(layout, gains, name, codec, tmp_path):
    signal = generate_sweep(1)
    actual = read_audio(write_channels(tmp_path / name, np.outer(gains, signal), layout, codec), SAMPLE_RATE)
    np.testing.assert_allclose(actual, np.abs(gains).mean() * signal, atol=1 / 256)


@pytest.fixture
def polarity_change_path(tmp_path):
    signal = generate_sweep(16)
    right = np.where(np.arange(len(signal)) < 13 * SAMPLE_RATE, 1, -1) * signal
    return write_channels(tmp_path / "a.wav", [signal, right])


def test_downmix_follows_a_polarity_change(polarity_change_path):
    errors = np.abs(read_audio(polarity_change_path, SAMPLE_RATE) - generate_sweep(16))
    assert np.count_nonzero(errors > 1e-6) <= 0.005 * SAMPLE_RATE


@pytest.mark.parametrize("start_s", [12.5, 13, 14.2])
def test_downmix_is_identical_after_a_seek(start_s, polarity_change_path):
    start = round(start_s * SAMPLE_RATE)
    with AudioReader(polarity_change_path, SAMPLE_RATE) as reader:
        actual = reader.read(start, start + SAMPLE_RATE)
    np.testing.assert_array_equal(actual, read_audio(polarity_change_path, SAMPLE_RATE)[start : start + SAMPLE_RATE])
