"""Decode audio to mono samples. PyAV bundles FFmpeg, so any common container opens with no system package."""

from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from asr_ft.audio.resample import Block
from asr_ft.audio.timeline import TrackDecoder
from asr_ft.audio.track import EMPTY_AUDIO_MESSAGE, find_sources, open_track
from asr_ft.errors import UserError

type Samples = NDArray[np.float32]

AUDIO_SUFFIXES = frozenset(
    {".aif", ".aifc", ".aiff", ".au", ".bwf", ".caf", ".rf64", ".sph", ".w64", ".wav", ".wave"}  # PCM
    | {".ape", ".flac", ".wv"}  # Lossless
    | {".aac", ".ac3", ".eac3", ".mp2", ".mp3", ".mpga"}  # Elementary streams
    | {".amr", ".awb", ".g722", ".gsm"}  # Telephony
    | {".oga", ".ogg", ".ogv", ".opus", ".spx"}  # Ogg
    | {".3g2", ".3ga", ".3gp", ".3gpp", ".f4v", ".m4a", ".m4b", ".m4v", ".mov", ".mp4"}  # MP4
    | {".mka", ".mkv", ".weba", ".webm"}  # Matroska
    | {".m2ts", ".mpeg", ".mpg", ".mts", ".ts", ".vob"}  # MPEG-TS and MPEG-PS
    | {".asf", ".avi", ".flv", ".wma", ".wmv"}
)
# After a seek, the codec, the downmix and the resampler need this long to reproduce a sequential read.
SEEK_PREROLL_S = 1
# A target that is closer than this is reached by decoding, without a seek.
MIN_SEEK_DISTANCE_S = 10


def find_audio_files(directory: Path) -> list[Path]:
    """Return the sorted paths of the audio files in `directory` and its subdirectories, except hidden files."""
    paths = sorted(path for path in directory.rglob("[!.]*") if path.suffix.lower() in AUDIO_SUFFIXES)
    if not paths:
        reason = "contains no audio files" if directory.is_dir() else "no such directory"
        raise UserError(f"{directory}: {reason}. Check the path.")
    return paths


def read_audio(path: Path, sample_rate: int) -> Samples:
    """Decode all of `path`, downmixed to mono and resampled to `sample_rate`."""
    with AudioReader(path, sample_rate) as reader:
        return reader.read(0, None)


class AudioReader:
    """Reads sample ranges of `read_audio`'s result. Reading them in order decodes nothing twice."""

    def __init__(self, path: Path, sample_rate: int) -> None:
        self.path = path
        self.sample_rate = sample_rate
        self._blocks = self._decode_blocks()
        self._buffer = np.zeros(0, np.float32)
        self._buffer_start = 0
        self._seek_target = 0

    def __enter__(self) -> AudioReader:
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks.close()

    def read(self, start: int, stop: int | None) -> Samples:
        """Return the samples from index `start` to `stop`, or to the end of the file if `stop` is None."""
        if start < self._buffer_start:
            self._blocks.close()
            self._blocks = self._decode_blocks()
            self._buffer = self._buffer[:0]
            self._buffer_start = 0
        self._seek_target = start
        chunks = [self._buffer[start - self._buffer_start :]]
        end = self._buffer_start + len(self._buffer)
        while (stop is None or end < stop) and (block := next(self._blocks, None)):
            position, samples = block
            end = position + len(samples)
            if end > start:
                chunks.append(samples[max(start - position, 0) :])
        self._buffer = np.concatenate(chunks)
        self._buffer_start = start
        if not len(self._buffer):
            range_message = f"contains no audio at {start / self.sample_rate:.2f} s. Correct the timestamps."
            raise UserError(f"{self.path}: {range_message if start else EMPTY_AUDIO_MESSAGE}")
        return self._buffer if stop is None else self._buffer[: stop - start].copy()

    def iter_blocks(self, start: int, stop: int | None) -> Iterator[Samples]:
        """Yield the samples from index `start` to `stop` block by block. The reader must not have been used yet."""
        self._seek_target = start
        for position, samples in self._blocks:
            if stop is not None and position >= stop:
                return
            block_stop = None if stop is None else stop - position
            yield samples[max(start - position, 0) : block_stop]

    def _decode_blocks(self, allow_seek: bool = True) -> Generator[Block]:
        """Yield blocks that are contiguous from `_seek_target` on. Those before it may be skipped or inaccurate."""
        sources = find_sources(self.path)
        offset_s = 0.0
        for source in sources:
            with open_track(source) as track:
                decoder = TrackDecoder(self.path, track, self.sample_rate, offset_s)
                if not (allow_seek and len(sources) == 1 and track.is_seekable):
                    yield from decoder.decode_from_start()
                else:
                    is_complete = yield from self._decode_with_seeks(decoder)
                    if not is_complete:
                        yield from self._decode_blocks(allow_seek=False)
                offset_s += track.duration_s

    def _decode_with_seeks(self, decoder: TrackDecoder) -> Generator[Block, None, bool]:
        """Seek whenever `_seek_target` is far ahead. Returns False if a seek fails, and True at the end of the file."""
        blocks = decoder.decode_from_start()
        position = 0
        while True:
            if self._seek_target - position > MIN_SEEK_DISTANCE_S * self.sample_rate:
                position = self._seek_target
                blocks_after_seek = decoder.decode_from(position // self.sample_rate - SEEK_PREROLL_S)
                if blocks_after_seek is None:
                    return False
                blocks = blocks_after_seek
            if (block := next(blocks, None)) is None:
                return True
            yield block
            block_start, samples = block
            position = max(position, block_start + len(samples))
