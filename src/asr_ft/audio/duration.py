"""Measure the duration of a file from its packets, without decoding them, and detect truncation."""

from dataclasses import dataclass
from pathlib import Path

from asr_ft.audio import headers
from asr_ft.audio.track import EMPTY_AUDIO_MESSAGE, Source, Track, find_sources, open_track
from asr_ft.errors import UserError

# The declared duration can exceed that of the packets by the codec's padding, or by a trailing tag or index.
MAX_HEADER_EXCESS_S = 0.5


@dataclass(frozen=True, slots=True)
class AudioDuration:
    duration_s: float
    """The length of the decoded audio."""
    header_duration_s: float
    """The duration that the header declares if that is reliable, or else `duration_s`."""
    end_error: str | None = None
    """The error at the end of the stream, which indicates truncation independently of the header."""

    def describe_truncation(self) -> str | None:
        """Return the evidence that the file is truncated, or None if there is none."""
        if self.end_error:
            return f"is truncated at {self.duration_s:.2f} s ({self.end_error})"
        if self.header_duration_s > self.duration_s + min(MAX_HEADER_EXCESS_S, 0.1 + self.duration_s / 10):
            return f"is truncated, at {self.duration_s:.2f} of {self.header_duration_s:.2f} s"
        return None


def probe_duration(path: Path) -> AudioDuration:
    """Return the duration of `path` by demuxing all its packets.

    The header is not sufficient: browsers record WebM without a duration, and that of an MP3 may be an estimate.
    """
    duration_s = 0.0
    for source in find_sources(path):
        with open_track(source) as track:
            # `track.duration_s` is valid only after all packets have been read.
            for _ in track.iter_packet_batches():
                pass
            duration_s += track.duration_s
            header_duration_s = duration_s if track.format_name == "ogg" else _get_header_duration_s(source, track)
    if not duration_s:
        raise UserError(f"{path}: {EMPTY_AUDIO_MESSAGE}")
    if track.format_name == "ogg" and not headers.has_ogg_end_page(path):
        return AudioDuration(duration_s, header_duration_s, "the Ogg stream has no end page")
    return AudioDuration(duration_s, header_duration_s, track.demux_error)


def _get_header_duration_s(source: Source, track: Track) -> float:
    if track.format_name in ("flac", "mov", "wv", "ape"):
        return track.get_time_s(track.header_end_pts)
    file_size = track.container.size or 1
    if track.format_name == "mp3":
        is_undersized = _is_mp3_undersized(track, file_size - headers.parse_id3_size(source.header))
        return track.get_time_s(track.header_end_pts) if is_undersized else track.duration_s
    # FFmpeg silently corrects the duration of these formats, or has only that of the longest stream.
    return track.duration_s * max(headers.parse_declared_size(source.header) / file_size, 1)


def _is_mp3_undersized(track: Track, audio_bytes: int) -> bool:
    """Return whether an MP3 file has fewer bytes than its LAME header declares.

    Only a file with that header has a start time. FFmpeg ignores the header's duration in a concatenation, and
    estimates one from the bit rate and the actual size.
    """
    if not track.stream.start_time:
        return False
    declared_bytes = track.get_time_s(track.header_end_pts) * (track.stream.codec_context.bit_rate or 0) / 8
    return declared_bytes > 1.001 * audio_bytes
