"""Demux an audio stream, and remove discontinuities and corrupt values from its timestamps."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import av

# A larger step between packets is a gap or a discontinuity. TrackDecoder corrects a smaller one.
MIN_TIMESTAMP_JUMP_S = 0.5
# A longer gap is a corrupt timestamp or a clock reset, and is not filled with silence.
MAX_GAP_S = 3600
# A gap is accepted if the timestamps do not return within this many packets, which is more than a Matroska cluster has.
GAP_LOOKAHEAD_PACKETS = 500
# Checking timestamps a batch at a time reduces the interpreter overhead per packet.
BATCH_PACKETS = 32

ADTS_SAMPLE_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)
ADTS_FRAME_SAMPLES = 1024

type AudioPacket = av.Packet[av.AudioStream]


def make_peekable[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Return an iterator over `items` that supports `peek_items`."""
    return itertools.tee(items, 1)[0]


def peek_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Iterate over the remaining `items` without consuming them. `items` must come from `make_peekable`."""
    return itertools.tee(items, 1)[0]


class PacketReader:
    """Reads `packets` once and repairs their timestamps.

    Names that end in `_pts` or `_ticks` are in units of `tick_s`.
    `start_pts` is where the stream is expected to begin, or None to accept any first timestamp, as after a seek.
    `is_cumulative` means that timestamps are sums of durations, so that an isolated one cannot be corrupt.
    """

    def __init__(
        self, packets: Iterator[AudioPacket], tick_s: float, start_pts: int | None, is_cumulative: bool
    ) -> None:
        self.end_pts = start_pts or 0
        """The end of `last_packet`."""
        self.shift_ticks = 0
        """The offset that is added to timestamps to remove the preceding discontinuities."""
        self.last_packet: AudioPacket | None = None
        self.error: str | None = None
        """The error that ended demuxing before the end of the file, if any."""
        self._packets = packets
        self._pending_packets: list[AudioPacket] = []
        self._start_pts = start_pts
        self._is_cumulative = is_cumulative
        self._jump_ticks = int(MIN_TIMESTAMP_JUMP_S / tick_s)
        self._max_gap_ticks = int(MAX_GAP_S / tick_s)
        self._duration_ticks = 0

    def iter_batches(self) -> Iterator[list[AudioPacket]]:
        first_packets = self._peek_packets(1)
        # The first packet can precede the start by the codec's delay, or by the duration that an edit list trims.
        first_pts = first_packets[0].pts if first_packets else None
        if first_pts is not None and (self._start_pts is None or first_pts < self._start_pts):
            self.end_pts = first_pts
        while batch := self._peek_packets(BATCH_PACKETS):
            if self._is_continuous(batch):
                del self._pending_packets[: len(batch)]
                self._advance(batch[-1], batch[-1].pts or 0)
            else:
                for _ in batch:
                    self._retime_packet(self._pending_packets.pop(0))
            yield batch

    def _peek_packets(self, packet_count: int) -> list[AudioPacket]:
        try:
            self._pending_packets.extend(
                itertools.islice(self._packets, max(packet_count - len(self._pending_packets), 0))
            )
        except av.InvalidDataError as error:  # Some demuxers raise this at a partial last packet.
            self.error = error.strerror
        except IndexError:  # PyAV raises this after the last packet if a stream has appeared midway.
            pass
        # PyAV ends with an empty packet.
        if self._pending_packets and not self._pending_packets[-1].size and self._pending_packets[-1].pts is None:
            self._pending_packets.pop()
        return self._pending_packets[:packet_count]

    def _is_continuous(self, batch: list[AudioPacket]) -> bool:
        last_packet = batch[-1]
        if self.shift_ticks or last_packet.pts is None or not 0 < (last_packet.duration or 0) <= self._max_gap_ticks:
            return False
        if self._is_cumulative:
            return 0 <= last_packet.pts - self.end_pts <= self._max_gap_ticks
        timestamps: list[Any] = [packet.pts for packet in batch]
        try:
            steps_ticks = sorted(
                current - previous for previous, current in itertools.pairwise([self.end_pts, *timestamps])
            )
        except TypeError:  # A packet has no timestamp.
            return False
        return max(-steps_ticks[0], steps_ticks[-1]) <= self._jump_ticks

    def _retime_packet(self, packet: AudioPacket) -> None:
        pts = self.end_pts - self.shift_ticks if packet.pts is None else packet.pts
        if abs(pts + self.shift_ticks - self.end_pts) > self._jump_ticks and not packet.is_discard:
            self.shift_ticks = self._resolve_jump(pts)
        if packet.pts is not None:
            packet.pts = pts + self.shift_ticks
        self._advance(packet, pts + self.shift_ticks)

    def _resolve_jump(self, pts: int) -> int:
        """Return the new shift for a packet whose `pts`, with the current shift, is far from `end_pts`."""
        if abs(pts - self.end_pts) <= self._jump_ticks:  # The end of a run of corrupt timestamps.
            return 0
        if 0 < pts + self.shift_ticks - self.end_pts <= self._max_gap_ticks:
            next_timestamps = [
                packet.pts for packet in self._peek_packets(GAP_LOOKAHEAD_PACKETS) if packet.pts is not None
            ]
            # A jump is accepted if later packets confirm it, or if it is the start offset of the only packet.
            is_confirmed = (
                min(next_timestamps) >= pts - self._jump_ticks if next_timestamps else self.last_packet is None
            )
            if is_confirmed:
                return self.shift_ticks
        return self.end_pts - pts

    def _advance(self, packet: AudioPacket, pts: int) -> None:
        if packet.duration:
            # MP4 stores a gap as the duration of the packet before it.
            if 0 < packet.duration <= self._max_gap_ticks:
                self._duration_ticks = packet.duration
        elif self.last_packet is not None:
            # Matroska has no packet durations for some codecs. The previous packet's is the estimate.
            step_ticks = pts - (self.end_pts - self._duration_ticks)
            if step_ticks > 0 and (step_ticks <= self._jump_ticks or not self._duration_ticks):
                self._duration_ticks = step_ticks
        self.end_pts = pts + self._duration_ticks
        self.last_packet = packet


def retime_adts(packets: Iterator[AudioPacket], tick_s: float) -> Iterator[AudioPacket]:
    """Correct the timestamps of raw AAC `packets` after a change of the sample rate.

    ADTS stores no timestamps, and FFmpeg derives them from the first sample rate even if the rate changes.
    """
    first_rate_index = None
    shift_ticks = 0
    for packet in packets:
        if packet.size > 2 and (header := memoryview(packet))[0] == 0xFF:
            rate_index = header[2] >> 2 & 0xF
            if first_rate_index is None:
                first_rate_index = rate_index
            if shift_ticks and packet.pts is not None:
                packet.pts += shift_ticks
            if rate_index != first_rate_index and rate_index < len(ADTS_SAMPLE_RATES):
                duration_ticks = round(ADTS_FRAME_SAMPLES / ADTS_SAMPLE_RATES[rate_index] / tick_s)
                shift_ticks += duration_ticks - (packet.duration or 0)
                packet.duration = duration_ticks
        yield packet
