"""Truncation detection at the end of a stream."""

from asr_ft.audio.duration import probe_duration
from tests.support.media_files import generate_sweep, write_media


def test_probe_duration_detects_ogg_truncated_at_a_page_boundary(tmp_path):
    path = write_media(tmp_path / "a.ogg", generate_sweep(3), "flac")
    content = path.read_bytes()
    path.write_bytes(content[: content.rindex(b"OggS")])
    assert "no end page" in probe_duration(path).describe_truncation()


def test_probe_duration_reports_a_partial_last_packet_as_truncation(tmp_path):
    path = tmp_path / "a.gsm"
    path.write_bytes((b"\xd0" + bytes(32)) * 50 + b"\xd0")
    assert "is truncated at 1.00 s" in probe_duration(path).describe_truncation()


def test_probe_duration_accepts_a_tag_after_the_ogg_end_page(tmp_path):
    path = write_media(tmp_path / "a.ogg", generate_sweep(1), "flac")
    path.write_bytes(path.read_bytes() + b"TAG" + bytes(125))
    assert probe_duration(path).describe_truncation() is None


def test_probe_duration_accepts_the_placeholder_size_of_a_piped_wav(tmp_path):
    path = write_media(tmp_path / "a.wav", generate_sweep(1), "pcm_s16le")
    path.write_bytes(b"RIFF\xff\xff\xff\xff" + path.read_bytes()[8:])
    assert probe_duration(path).describe_truncation() is None
