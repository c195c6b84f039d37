"""Open a file's audio track and align its packets with the container timeline, for both probing and decoding."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Discard, Disposition

from asr_ft.audio.headers import find_ogg_links, identify_format, read_header
from asr_ft.audio.packets import MAX_GAP_S, AudioPacket, PacketReader, retime_adts
from asr_ft.errors import UserError

EMPTY_AUDIO_MESSAGE = "the file contains no audio samples. Replace or remove it."

CONTAINER_OPTIONS = {
    # Only self-contained formats. A playlist, whatever its suffix, would open the files and URLs that it lists.
    "format_whitelist": (
        "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,g722,gsm,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,"
        "wav,wv"
    ),
    # FFmpeg would search the start of each WAV file for an embedded compressed stream, at twenty times the cost.
    "max_probe_packets": "1",
}
# `max_size` is in bytes per packet. Larger packets take fewer iterations in Python.
WAV_OPTIONS = CONTAINER_OPTIONS | {"max_size": "16384"}
# Tags are often not UTF-8. PyAV 19 tolerates that, and has dropped the parameter.
METADATA_ARGUMENTS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}

# These containers count from timestamp 0. The others count from their earliest stream, which can start at any value.
ZERO_BASED_FORMATS = frozenset({"mov", "matroska"})
# Timestamps can restart anywhere in these containers, so a timestamp does not identify a position.
DISCONTINUOUS_FORMATS = frozenset({"mpeg", "mpegts"})
# These common formats store no timestamp per packet. FFmpeg sums the packet durations.
CUMULATIVE_FORMATS = frozenset({"aac", "mov", "mp3", "ogg", "wav"})
# A smaller start offset is the codec's delay.
MIN_START_OFFSET_S = 0.01
# The header can end the audio this far before the end of the last packet, as an MP4 edit list does.
MAX_END_PADDING_S = 0.5


@dataclass(frozen=True, slots=True)
class Source:
    """The input that is opened as one container: a file, or one link of a chained Ogg file."""

    path: Path
    header: bytes
    """The first bytes of the file."""
    byte_range: range | None = None


class Track:
    """The default audio stream of an open container. Names that end in `_pts` or `_ticks` are in its time base."""

    def __init__(self, container: InputContainer, stream: av.AudioStream) -> None:
        assert stream.time_base is not None
        self.container = container
        self.stream = stream
        self.format_name = container.format.name.partition(",")[0]
        self.tick_s = float(stream.time_base)
        self.initial_rate = stream.codec_context.sample_rate
        self.origin_pts = self._find_origin_pts()
        self.demux_error: str | None = None
        """The error that ended `iter_packet_batches` before the end of the file, if any."""
        self.header_end_pts = self._find_header_end_pts()
        """The end of the audio that the header declares. For some formats this is an estimate from the bit rate."""
        self._end_pts = self.origin_pts

    @property
    def duration_s(self) -> float:
        """The end of the audio, once `iter_packet_batches` is exhausted."""
        return max(self._end_pts - self.origin_pts, 0) * self.tick_s

    @property
    def is_seekable(self) -> bool:
        """Whether the timestamps after a seek identify samples."""
        if self.format_name in DISCONTINUOUS_FORMATS:
            return False
        if self.format_name in ("wav", "w64"):
            # FFmpeg computes the timestamp from the byte rate, which is approximate for compressed audio.
            return self.stream.codec_context.name.startswith("pcm_")
        # Matroska, FLV and ASF round to milliseconds.
        return self.tick_s * self.initial_rate < 1.001

    def get_time_s(self, pts: int) -> float:
        return (pts - self.origin_pts) * self.tick_s

    def seek(self, time_s: float) -> None:
        self.container.seek(self.origin_pts + int(time_s / self.tick_s), stream=self.stream)

    def iter_packet_batches(self, after_seek: bool = False) -> Iterator[list[AudioPacket]]:
        """Yield the packets from the current position, with discontinuities removed from their timestamps."""
        packets = self.container.demux(self.stream)
        if self.format_name == "aac":
            packets = retime_adts(packets, self.tick_s)
        start_pts = None if after_seek else self.origin_pts
        reader = PacketReader(packets, self.tick_s, start_pts, self.format_name in CUMULATIVE_FORMATS)
        yield from reader.iter_batches()
        self.demux_error = reader.error
        self.header_end_pts += reader.shift_ticks
        if reader.last_packet is not None:
            self._end_pts = reader.end_pts - self._get_end_padding_ticks(reader.last_packet, reader.end_pts)

    def _find_origin_pts(self) -> int:
        """Return the timestamp of time 0."""
        stream_start_pts = self.stream.start_time or 0
        origin_s = (self.container.start_time or 0) / av.time_base
        if self.format_name in ZERO_BASED_FORMATS and origin_s <= MAX_GAP_S:
            origin_s = 0
        if stream_start_pts * self.tick_s - origin_s < MIN_START_OFFSET_S:
            return stream_start_pts
        return round(origin_s / self.tick_s)

    def _find_header_end_pts(self) -> int:
        if self.format_name == "matroska":  # It has one duration for all streams, which counts from timestamp 0.
            return round((self.container.duration or 0) / av.time_base / self.tick_s)
        return (self.stream.start_time or 0) + (self.stream.duration or 0)

    def _get_end_padding_ticks(self, last_packet: AudioPacket, end_pts: int) -> int:
        """Return the ticks of encoder padding that the demuxer includes in the last packets' durations."""
        if self.format_name == "mp3" and last_packet.has_sidedata("skip_samples"):
            sample_count = int.from_bytes(bytes(last_packet.get_sidedata("skip_samples"))[4:8], "little")
            return round(sample_count / self.initial_rate / self.tick_s)
        if self.format_name == "mov" or (self.format_name == "matroska" and not last_packet.duration):
            padding_ticks = end_pts - self.header_end_pts
            return padding_ticks if 0 < padding_ticks * self.tick_s <= MAX_END_PADDING_S else 0
        return 0


def find_sources(path: Path) -> list[Source]:
    """Return one source for `path`, or one for each link if it is a chained Ogg file.

    FFmpeg fails at a link that changes the codec, the sample rate or the channel count.
    """
    with translate_errors(path):
        if not path.is_file():
            raise UserError(f"{path}: no such audio file. Check the path.")
        if not (header := read_header(path)):
            raise UserError(f"{path}: the file is empty. Replace or remove it.")
        if identify_format(header) == "ogg" and len(links := find_ogg_links(path)) > 1:
            return [Source(path, header, link) for link in links]
    return [Source(path, header)]


@contextmanager
def open_track(source: Source) -> Iterator[Track]:
    path = source.path
    with translate_errors(path):
        # An absolute path, because FFmpeg reads a name such as `10:30.wav` as a URL.
        input_file = str(path.absolute()) if source.byte_range is None else _read_range(path, source.byte_range)
        format_name = identify_format(source.header)
        options = WAV_OPTIONS if format_name == "wav" else CONTAINER_OPTIONS
        with av.open(input_file, "r", format_name, container_options=options, **METADATA_ARGUMENTS) as container:
            yield Track(container, _select_stream(container, path))


def _read_range(path: Path, byte_range: range) -> io.BytesIO:
    with path.open("rb") as file:
        file.seek(byte_range.start)
        return io.BytesIO(file.read(len(byte_range)))


def _select_stream(container: InputContainer, path: Path) -> av.AudioStream:
    """Select the first audio stream that is flagged as default, or else the first. Others are not demuxed."""
    if not (streams := container.streams.audio):
        raise UserError(f"{path}: the file has no audio track. Replace or remove it.")
    if not (decodable_streams := [stream for stream in streams if stream.codec_context is not None]):
        raise UserError(f"{path}: cannot be read as audio (no decoder for its codec). Convert it to WAV or FLAC.")
    selected_stream = decodable_streams[0]
    if len(container.streams) > 1:
        default_streams = (stream for stream in decodable_streams if stream.disposition & Disposition.default)
        selected_stream = next(default_streams, selected_stream)
        for stream in container.streams:
            if stream is not selected_stream:
                stream.discard = Discard.all
    return selected_stream


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Convert FFmpeg and OS errors to a `UserError` that names `path`."""
    try:
        yield
    except av.FFmpegError as error:
        raise UserError(f"{path}: cannot be read as audio ({error.strerror}). Replace or remove it.") from error
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check its name and permissions.") from error
