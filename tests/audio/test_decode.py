"""Decoding of entire files and of sample ranges."""

from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import pytest
import soundfile

from asr_ft.audio.decode import AudioReader, find_audio_files, read_audio
from asr_ft.audio.duration import probe_duration
from asr_ft.audio.resample import FrameResampler
from asr_ft.errors import UserError
from tests.support.audio import generate_sine, write_encoded_audio
from tests.support.media_files import SAMPLE_RATE, generate_sweep, write_media

SEEK_RATE = 24_000
RANGE_LENGTH = 2 * SEEK_RATE


class SweepFile(NamedTuple):
    path: Path
    is_seekable: bool


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("10:30 录音.wav", "pcm_s24le", 44100, "stereo"),
        ("a.wav", "pcm_mulaw", 8000, "mono"),
        ("a.flac", "flac", 96000, "5.1"),
        ("a.mp3", "libmp3lame", 44100, "stereo"),
        ("a.m4a", "aac", 48000, "stereo"),
        ("a.webm", "libopus", 48000, "mono"),
    ],
)
def test_read_audio_converts_any_format_to_mono_float32(name, codec, rate, layout, tmp_path, monkeypatch):
    write_encoded_audio(tmp_path / name, generate_sine(2, sample_rate=rate), rate, codec, layout)
    monkeypatch.chdir(tmp_path)
    samples = read_audio(Path(name), SAMPLE_RATE)
    assert samples.dtype == np.float32
    assert samples.ndim == 1
    assert len(samples) / SAMPLE_RATE == pytest.approx(2, abs=0.03)
    assert probe_duration(Path(name)).duration_s == pytest.approx(len(samples) / SAMPLE_RATE, abs=1 / SAMPLE_RATE)
    assert np.abs(np.fft.rfft(samples[:SAMPLE_RATE])).argmax() == 440
    assert samples.std() == pytest.approx(0.3 / np.sqrt(2), rel=0.05)


@pytest.fixture(
    scope="module",
    params=[
        ("a.mp3", "libmp3lame", 44100, True),
        ("a.mp3", "libmp3lame", 16000, True),
        ("a.opus", "libopus", 48000, True),
        ("a.flac", "flac", 22050, True),
        ("a.wav", "pcm_s16le", 8000, True),
        ("a.m4a", "aac", 32000, True),
        ("a.webm", "libopus", 48000, False),
    ],
    ids=lambda parameters: f"{parameters[0]}-{parameters[2]}",
)
def sweep_file(request, tmp_path_factory):
    name, codec, rate, is_seekable = request.param
    path = tmp_path_factory.mktemp("sweep") / name
    write_encoded_audio(path, generate_sweep(37, rate), rate, codec)
    return SweepFile(path, is_seekable)


def test_audio_reader_returns_sample_accurate_ranges(sweep_file):
    expected = read_audio(sweep_file.path, SEEK_RATE)
    with AudioReader(sweep_file.path, SEEK_RATE) as reader:
        # A seek, an overlapping range, a second seek, a rewind, and a seek after the rewind.
        for start in (400_567, 406_000, 820_001, 7, 390_003):
            stop = start + RANGE_LENGTH
            np.testing.assert_allclose(reader.read(start, stop), expected[start:stop], atol=2e-3)


def test_audio_reader_skips_preceding_audio_of_seekable_file(sweep_file, monkeypatch):
    frame_durations_s = []
    write_frame = FrameResampler.write

    def record_frame(resampler, frame):
        frame_durations_s.append(frame.samples / frame.rate)
        return write_frame(resampler, frame)

    monkeypatch.setattr(FrameResampler, "write", record_frame)
    with AudioReader(sweep_file.path, SEEK_RATE) as reader:
        reader.read(400_567, 400_567 + RANGE_LENGTH)
    assert (sum(frame_durations_s) < 10) == sweep_file.is_seekable


def test_read_audio_preserves_timing_after_corrupt_frame(tmp_path):
    path = tmp_path / "a.mp3"
    write_encoded_audio(path, np.concatenate([generate_sine(3), generate_sine(1, 900)]), SAMPLE_RATE, "libmp3lame")
    expected = read_audio(path, SAMPLE_RATE)
    with av.open(str(path)) as container:
        frame_offset = list(container.demux())[20].pos
    content = bytearray(path.read_bytes())
    content[frame_offset + 4 : frame_offset + 13] = b"\xff" * 9
    path.write_bytes(content)
    np.testing.assert_allclose(read_audio(path, SAMPLE_RATE)[2 * SAMPLE_RATE :], expected[2 * SAMPLE_RATE :], atol=1e-3)


def test_read_audio_rejects_a_track_that_does_not_decode(tmp_path):
    path = write_media(tmp_path / "a.m4a", generate_sweep(1), "aac")
    content = path.read_bytes()
    start = content.index(b"mdat") + 4
    end = content.index(b"moov") - 4
    path.write_bytes(content[:start] + b"\x47" * (end - start) + content[end:])
    with pytest.raises(UserError, match=r"a\.m4a: cannot be read as audio"):
        read_audio(path, SAMPLE_RATE)


@pytest.mark.parametrize("function", [probe_duration, lambda path: read_audio(path, SAMPLE_RATE)])
def test_open_track_rejects_a_playlist(function, tmp_path):
    write_media(tmp_path / "a.wav", generate_sweep(1), "pcm_s16le")
    playlist = tmp_path / "playlist.ts"
    playlist.write_text("ffconcat version 1.0\nfile 'a.wav'\n")
    with pytest.raises(UserError, match="cannot be read as audio"):
        function(playlist)


def test_find_audio_files_accepts_video_or_telephony_suffixes(tmp_path):
    names = ["a.3gp", "b.AVI", "c.g722", "d.gsm", "e.m4b", "f.mts", "g.wmv"]
    for name in [*names, "h.m3u8", "i.txt"]:
        (tmp_path / name).touch()
    assert [path.name for path in find_audio_files(tmp_path)] == names


def test_non_finite_samples_are_replaced(tmp_path):
    soundfile.write(tmp_path / "float.wav", [0.5, np.nan, np.inf, -np.inf] * 100, SAMPLE_RATE, "FLOAT")
    assert read_audio(tmp_path / "float.wav", SAMPLE_RATE).tolist() == [0.5, 0, 1, -1] * 100
