"""Decoded samples follow the container's timestamps, and the probed duration equals the decoded length."""

from functools import partial

import av
import numpy as np
import pytest

from asr_ft.audio.decode import AudioReader, read_audio
from asr_ft.audio.duration import probe_duration
from tests.support.media_files import SAMPLE_RATE, concatenate_files, generate_sweep, write_media, write_tracks


def read_verified_audio(path):
    """Decode `path`, and assert that probing reports the same length and no truncation."""
    samples = read_audio(path, SAMPLE_RATE)
    duration = probe_duration(path)
    assert duration.duration_s * SAMPLE_RATE == pytest.approx(len(samples), abs=1)
    assert duration.describe_truncation() is None
    return samples


def find_active_ranges_s(samples, frame_s=0.01):
    """Return the start and end of each run of frames that are not silent, as a flat list."""
    frame_length = round(frame_s * SAMPLE_RATE)
    frames = samples[: len(samples) // frame_length * frame_length].reshape(-1, frame_length)
    is_active = frames.std(axis=1) > 0.05
    return list(np.flatnonzero(np.diff(is_active, prepend=False, append=False)) * frame_s)


def shift_after_first_second(shift_s, time_s):
    return time_s + shift_s if time_s > 1 else time_s


def assert_seeking_matches(path, start_s):
    start = round(start_s * SAMPLE_RATE)
    with AudioReader(path, SAMPLE_RATE) as reader:
        actual = reader.read(start, start + SAMPLE_RATE)
    np.testing.assert_allclose(actual, read_audio(path, SAMPLE_RATE)[start : start + SAMPLE_RATE], atol=2e-3)


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.mka", "aac", 48000),
        ("a.m4a", "aac", 44100),
        ("a.3gp", "aac", 16000),
        ("a.mp3", "libmp3lame", 44100),
        ("a.opus", "libopus", 48000),
        ("a.webm", "libopus", 48000),
        ("a.mp4", "libopus", 48000),
        ("a.avi", "pcm_s16le", 16000),
        ("a.g722", "g722", 16000),
    ],
)
def test_probe_duration_excludes_encoder_padding(name, codec, rate, tmp_path):
    path = write_media(tmp_path / name, generate_sweep(2, rate), codec, rate)
    assert len(read_verified_audio(path)) / SAMPLE_RATE == pytest.approx(2, abs=0.006)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.ts", "aac"), ("a.mpg", "mp2"), ("a.flv", "aac"), ("a.aac", "aac"), ("a.ac3", "ac3"), ("a.ogg", "vorbis")],
)
def test_probe_duration_equals_decoded_length_without_gapless_metadata(name, codec, tmp_path):
    path = write_media(tmp_path / name, generate_sweep(1, 44100), codec, 44100, "stereo")
    assert len(read_verified_audio(path)) / SAMPLE_RATE == pytest.approx(1, abs=0.05)


def test_probe_duration_measures_webm_without_duration(tmp_path):
    path = write_media(tmp_path / "a.webm", generate_sweep(2), "libopus", options={"live": "1"})
    with av.open(str(path)) as container:
        assert container.duration is None
    assert len(read_verified_audio(path)) / SAMPLE_RATE == pytest.approx(2, abs=0.002)


@pytest.mark.parametrize("name", ["a.m4a", "a.mov"])
def test_read_audio_applies_an_edit_list(name, tmp_path):
    samples = generate_sweep(3)
    path = write_media(tmp_path / name, samples, "alac", retime=lambda time_s: time_s - 1.3)
    np.testing.assert_allclose(read_verified_audio(path), samples[round(1.3 * SAMPLE_RATE) :], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "video_start_s"),
    [("a.mkv", 0), ("a.mp4", 0), ("a.ts", 0), ("a.ts", 50_000), ("a.mka", None), ("a.m4a", None)],
)
def test_read_audio_starts_late_audio_at_its_offset(name, video_start_s, tmp_path):
    offset_s = (video_start_s or 0) + 1.5
    samples = generate_sweep(1, 44100)
    path = write_media(tmp_path / name, samples, "aac", 44100, "mono", lambda time_s: time_s + offset_s, video_start_s)
    assert find_active_ranges_s(read_verified_audio(path)) == pytest.approx([1.5, 2.5], abs=0.03)


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "aac"), ("a.mka", "flac"), ("a.opus", "libopus")])
def test_read_audio_counts_from_a_large_start_time(name, codec, tmp_path):
    path = write_media(tmp_path / name, generate_sweep(1), codec, retime=lambda time_s: time_s + 50_000)
    assert len(read_verified_audio(path)) / SAMPLE_RATE == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("gap_s", [0.05, 0.3, 12])
@pytest.mark.parametrize("name", ["a.mkv", "a.mov"])
def test_read_audio_fills_a_timestamp_gap_with_silence(name, gap_s, tmp_path):
    samples = generate_sweep(3)
    path = write_media(tmp_path / name, samples, "alac", retime=partial(shift_after_first_second, gap_s))
    expected = np.insert(samples, 4 * 4096, np.zeros(round(gap_s * SAMPLE_RATE)))
    np.testing.assert_allclose(read_verified_audio(path), expected, atol=1e-4)


@pytest.mark.parametrize(("gap_s", "start_s"), [(0.05, 12), (12, 12.5), (12, 16), (12, 24)])
@pytest.mark.parametrize("name", ["a.mkv", "a.mov"])
def test_audio_reader_seeks_consistently_around_a_gap(name, gap_s, start_s, tmp_path):
    path = write_media(tmp_path / name, generate_sweep(14), "alac", retime=partial(shift_after_first_second, gap_s))
    assert_seeking_matches(path, start_s)


def test_read_audio_drops_samples_with_overlapping_timestamps(tmp_path):
    samples = generate_sweep(3)
    path = write_media(tmp_path / "a.mkv", samples, "alac", retime=partial(shift_after_first_second, -0.2))
    expected = np.delete(samples, slice(4 * 4096, 4 * 4096 + 3200))
    np.testing.assert_allclose(read_verified_audio(path), expected, atol=1e-4)


def write_jittered_audio(path, samples):
    rng = np.random.default_rng(0)

    def add_jitter(time_s):
        return time_s + rng.uniform(-0.04, 0.04) if time_s else time_s

    return write_media(path, samples, "alac", retime=add_jitter)


@pytest.mark.parametrize("name", ["a.mkv", "a.mov"])
def test_read_audio_ignores_timestamp_jitter(name, tmp_path):
    samples = generate_sweep(6)
    actual = read_verified_audio(write_jittered_audio(tmp_path / name, samples))
    np.testing.assert_allclose(actual[: 5 * SAMPLE_RATE], samples[: 5 * SAMPLE_RATE], atol=1e-4)


def test_audio_reader_seeks_consistently_with_timestamp_jitter(tmp_path):
    assert_seeking_matches(write_jittered_audio(tmp_path / "a.mov", generate_sweep(15)), 12)


def test_read_audio_compensates_clock_drift(tmp_path):
    samples = np.concatenate([np.zeros(10 * SAMPLE_RATE), generate_sweep(1)])
    path = write_media(tmp_path / "a.webm", samples, "libopus", retime=lambda time_s: 1.05 * time_s)
    assert find_active_ranges_s(read_verified_audio(path))[0] == pytest.approx(10.5, abs=0.11)


@pytest.mark.parametrize("name", ["a.mkv", "a.mov"])
def test_read_audio_removes_a_timestamp_jump_of_many_hours(name, tmp_path):
    samples = generate_sweep(2)
    path = write_media(tmp_path / name, samples, "alac", retime=partial(shift_after_first_second, 30_000))
    np.testing.assert_allclose(read_verified_audio(path), samples, atol=1e-4)


@pytest.mark.parametrize("timestamp_ms", [0, 600_000, 2**24 - 1])
@pytest.mark.parametrize("packet_index", [20, -1])
def test_read_audio_ignores_one_corrupt_timestamp(timestamp_ms, packet_index, tmp_path):
    path = write_media(tmp_path / "a.flv", generate_sweep(3), "aac")
    expected = read_audio(path, SAMPLE_RATE)
    with av.open(str(path)) as container:
        tag_offset = [packet.pos for packet in container.demux() if packet.size][packet_index]
    content = bytearray(path.read_bytes())
    content[tag_offset + 4 : tag_offset + 7] = timestamp_ms.to_bytes(3)
    path.write_bytes(content)
    np.testing.assert_array_equal(read_verified_audio(path), expected)


@pytest.mark.parametrize(
    ("suffix", "codecs", "second_rate", "second_layout"),
    [
        (".mp3", ("libmp3lame", "libmp3lame"), 16000, "stereo"),
        (".mp3", ("libmp3lame", "libmp3lame"), 48000, "stereo"),
        (".aac", ("aac", "aac"), 16000, "mono"),
        (".ts", ("mp2", "mp2"), 32000, "stereo"),
        (".ogg", ("libopus", "libopus"), 48000, "mono"),
        (".ogg", ("libopus", "vorbis"), 22050, "stereo"),
    ],
)
def test_read_audio_decodes_concatenated_formats(suffix, codecs, second_rate, second_layout, tmp_path):
    first = write_media(tmp_path / f"1{suffix}", np.pad(generate_sweep(1, 48000), (0, 48000)), codecs[0], 48000)
    second_samples = np.pad(generate_sweep(2, second_rate), (0, second_rate))
    second = write_media(tmp_path / f"2{suffix}", second_samples, codecs[1], second_rate, second_layout)
    samples = read_verified_audio(concatenate_files(tmp_path / f"a{suffix}", first, second))
    assert find_active_ranges_s(samples, frame_s=0.05) == pytest.approx([0, 1, 2, 4], abs=0.16)


@pytest.mark.parametrize(("suffix", "codec"), [(".mp3", "libmp3lame"), (".ogg", "flac"), (".ts", "mp2")])
def test_audio_reader_seeks_consistently_after_a_format_change(suffix, codec, tmp_path):
    first = write_media(tmp_path / f"1{suffix}", generate_sweep(1, 22050), codec, 22050)
    second = write_media(tmp_path / f"2{suffix}", generate_sweep(12), codec)
    assert_seeking_matches(concatenate_files(tmp_path / f"a{suffix}", first, second), 11.5)


def test_audio_reader_seeks_consistently_in_adpcm_wav(tmp_path):
    assert_seeking_matches(write_media(tmp_path / "a.wav", generate_sweep(14), "adpcm_ima_wav"), 12)


@pytest.mark.parametrize(("default_index", "expected_index"), [(1, 1), (0, 0), (None, 0)])
@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_read_audio_selects_the_default_track(name, default_index, expected_index, tmp_path):
    tracks = [generate_sweep(1), -generate_sweep(2)]
    path = write_tracks(tmp_path / name, tracks, default_index)
    np.testing.assert_allclose(read_verified_audio(path), tracks[expected_index], atol=1e-4)


def test_read_audio_decodes_raw_gsm(tmp_path):
    # Any 33 bytes that start with the bits 1101 are a frame of 20 ms.
    frames = np.random.default_rng(0).integers(256, size=(100, 33), dtype=np.uint8)
    frames[:, 0] = frames[:, 0] & 0x0F | 0xD0
    path = tmp_path / "a.gsm"
    path.write_bytes(frames.tobytes())
    samples = read_verified_audio(path)
    assert len(samples) == 2 * SAMPLE_RATE
    assert samples.any()


def test_read_audio_ignores_tags_that_are_not_utf8(tmp_path):
    path = write_media(tmp_path / "a.wav", generate_sweep(1), "pcm_s16le")
    path.write_bytes(path.read_bytes().replace(b"Lavf", "录音".encode("gbk"), 1))
    assert len(read_verified_audio(path)) == SAMPLE_RATE
