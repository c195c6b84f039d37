"""Serve a time range of an upload as WAV, which every browser plays, whatever the codec of the upload."""

import itertools
import logging
import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from fastapi import Response
from fastapi.responses import StreamingResponse

from asr_ft.audio.decode import AudioReader
from asr_ft.audio.duration import probe_duration
from asr_ft.errors import UserError

log = logging.getLogger(__name__)

SAMPLE_RATE = 24_000
BYTES_PER_SAMPLE = 2
_WAV_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
# The sizes in a WAV header have 32 bits, which is 24 hours at `SAMPLE_RATE`.
MAX_SAMPLE_COUNT = (2**32 - _WAV_HEADER.size) // BYTES_PER_SAMPLE
_BYTE_RANGE_PATTERN = re.compile(r"bytes=(\d{1,12})-(\d{0,12})")


def build_wav_response(path: Path, start_s: float, end_s: float | None, range_header: str) -> Response:
    """Return the audio of `path` from `start_s` to `end_s`, or the bytes of it that `range_header` selects.

    The audio is decoded as it is sent. A byte offset maps to a sample, so a player can seek in a long recording.
    """
    duration_s = _probe_duration_s(path)
    end_s = duration_s if end_s is None else min(end_s, duration_s)
    start_s = min(start_s, end_s)
    sample_count = min(round((end_s - start_s) * SAMPLE_RATE), MAX_SAMPLE_COUNT)
    header = _build_wav_header(sample_count)
    total_bytes = len(header) + sample_count * BYTES_PER_SAMPLE
    byte_range = range(total_bytes)
    headers = {"Accept-Ranges": "bytes"}
    # HTTP allows a server to ignore the other forms of the Range header, which players do not send.
    if match := _BYTE_RANGE_PATTERN.fullmatch(range_header):
        byte_range = byte_range[int(match[1]) : int(match[2] or total_bytes) + 1]
        if not byte_range:
            return Response(status_code=416, headers={"Content-Range": f"bytes */{total_bytes}"})
        headers["Content-Range"] = f"bytes {byte_range[0]}-{byte_range[-1]}/{total_bytes}"
    headers["Content-Length"] = str(len(byte_range))
    chunks = _iter_wav_bytes(path, header, round(start_s * SAMPLE_RATE), byte_range)
    return StreamingResponse(chunks, 206 if match else 200, headers, media_type="audio/wav")


@lru_cache
def _probe_duration_s(path: Path) -> float:
    """Return the duration of `path`. The path of an upload contains the hash of its content, so it is a cache key."""
    return probe_duration(path).duration_s


def _build_wav_header(sample_count: int) -> bytes:
    """Return the header of a mono PCM file. The `wave` module would rewrite its sizes to those of the data written."""
    data_bytes = sample_count * BYTES_PER_SAMPLE
    riff_fields = (b"RIFF", _WAV_HEADER.size - 8 + data_bytes)
    format_fields = (b"WAVEfmt ", 16, 1, 1, SAMPLE_RATE, SAMPLE_RATE * BYTES_PER_SAMPLE, BYTES_PER_SAMPLE, 16)
    return _WAV_HEADER.pack(*riff_fields, *format_fields, b"data", data_bytes)


def _iter_wav_bytes(path: Path, header: bytes, first_sample: int, byte_range: range) -> Iterator[bytes]:
    """Yield `byte_range` of the WAV file that has `header` and the samples of `path` from `first_sample` on."""
    header_chunk = header[byte_range.start : byte_range.stop]
    yield header_chunk
    remaining_bytes = len(byte_range) - len(header_chunk)
    sample_offset, skip_bytes = divmod(max(byte_range.start - len(header), 0), BYTES_PER_SAMPLE)
    pcm_blocks = _iter_pcm_blocks(path, first_sample + sample_offset)
    while remaining_bytes:
        if chunk := next(pcm_blocks)[skip_bytes : skip_bytes + remaining_bytes]:
            skip_bytes = 0
            remaining_bytes -= len(chunk)
            yield chunk


def _iter_pcm_blocks(path: Path, first_sample: int) -> Iterator[bytes]:
    """Yield the 16-bit samples of `path` from `first_sample` on, and then silence without end.

    The response has already declared its length, and the decoded audio can be shorter than the probed duration.
    """
    try:
        with AudioReader(path, SAMPLE_RATE) as reader:
            for samples in reader.iter_blocks(first_sample, None):
                yield (samples.clip(-1, 1) * 32767).round().astype("<i2").tobytes()
    except UserError as error:
        log.warning("Playback continues with silence. %s", error)
    yield from itertools.repeat(bytes(SAMPLE_RATE * BYTES_PER_SAMPLE))
