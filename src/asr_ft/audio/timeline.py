"""Decode a track in sync with its timestamps: gaps become silence, overlaps are dropped, and jitter is ignored."""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

import av

from asr_ft.audio.packets import make_peekable, peek_items
from asr_ft.audio.resample import Block, FrameResampler
from asr_ft.audio.track import Track
from asr_ft.errors import UserError

# The deviation of a frame is its timestamp minus the end of the samples before it.
# A smaller deviation is rounding: many containers store milliseconds.
TIMESTAMP_RESOLUTION_S = 0.002
# A smaller deviation is jitter, unless it is constant. This is also the default of FFmpeg's resampler.
MAX_JITTER_S = 0.1
# A deviation is corrected only if it persists this long.
LOOKAHEAD_S = 0.5
# After a seek, this fraction of the timestamps must agree on the position. Vorbis has isolated inaccurate ones.
MIN_CONSISTENT_FRACTION = 0.6
# A seek that ends further than this before its target has failed.
MAX_SEEK_ERROR_S = 10
# A longer run of undecodable packets at the end is an error, and is not replaced with silence.
MAX_UNDECODABLE_END_S = 5


class TrackDecoder:
    """Decodes `track` to blocks at `sample_rate`. Its time 0 is at `offset_s` of the output."""

    def __init__(self, path: Path, track: Track, sample_rate: int, offset_s: float) -> None:
        self._path = path
        self._track = track
        self._sample_rate = sample_rate
        self._offset_s = offset_s

    def decode_from_start(self) -> Iterator[Block]:
        frames = make_peekable(self._decode_frames(after_seek=False))
        if (first_frame := next(peek_items(frames), None)) is None:
            return
        first_frame_s = self._offset_s if first_frame.pts is None else self._get_time_s(first_frame.pts)
        resampler = FrameResampler(first_frame, min(first_frame_s, self._offset_s), self._sample_rate)
        yield from resampler.pad_to(first_frame_s)
        yield from self._align_frames(frames, resampler)

    def decode_from(self, time_s: float) -> Iterator[Block] | None:
        """Seek to `time_s`, and decode from at most MAX_SEEK_ERROR_S before it or LOOKAHEAD_S after it.

        Returns None if the timestamps there are unreliable.
        """
        try:
            self._track.seek(time_s - self._offset_s)
        except av.FFmpegError:
            return None
        frames = make_peekable(self._decode_frames(after_seek=True))
        if not (start_times_s := list(self._iter_deviations(peek_items(frames), 0))):
            return None
        start_s = statistics.median_low(start_times_s)
        consistent_count = sum(abs(candidate_s - start_s) <= TIMESTAMP_RESOLUTION_S for candidate_s in start_times_s)
        if consistent_count < MIN_CONSISTENT_FRACTION * len(start_times_s):
            return None
        first_frame = next(peek_items(frames))
        if not -MAX_SEEK_ERROR_S <= start_s - time_s <= LOOKAHEAD_S:
            return None
        if self._track.format_name == "aac" and first_frame.rate != self._track.initial_rate:
            return None
        return self._align_frames(frames, FrameResampler(first_frame, start_s, self._sample_rate))

    def _get_time_s(self, pts: int) -> float:
        return self._offset_s + self._track.get_time_s(pts)

    def _decode_frames(self, after_seek: bool) -> Iterator[av.AudioFrame]:
        """Yield the decoded frames from the current position.

        A corrupt packet leaves a gap, as in a media player. MP3 files often have one, or a tag that is parsed as one.
        """
        undecodable_s = 0.0
        decode_packet = self._track.stream.codec_context.decode
        packets = itertools.chain.from_iterable(self._track.iter_packet_batches(after_seek))
        # None flushes the decoder.
        for packet in itertools.chain(packets, [None]):
            try:
                frames = decode_packet(packet)
            except av.FFmpegError:
                if packet is not None:
                    undecodable_s += (packet.duration or 0) * self._track.tick_s
                continue
            if frames:
                undecodable_s = 0.0
                yield from frames
        if undecodable_s > min(MAX_UNDECODABLE_END_S, self._track.duration_s / 2):
            raise UserError(
                f"{self._path}: cannot be read as audio (its last {undecodable_s:.2f} s do not decode). "
                "Replace or remove it."
            )

    def _align_frames(self, frames: Iterator[av.AudioFrame], resampler: FrameResampler) -> Iterator[Block]:
        """Write `frames` to `resampler` at their timestamps, and yield its output."""
        tick_s = self._track.tick_s
        zero_pts_s = self._get_time_s(0)
        for frame in frames:
            pts = frame.pts
            frame_s = resampler.end_s if pts is None else zero_pts_s + pts * tick_s
            deviation_s = frame_s - resampler.end_s
            if abs(deviation_s) > TIMESTAMP_RESOLUTION_S and self._is_persistent(deviation_s, frame, frames, resampler):
                overlap_sample_count = round(-deviation_s * frame.rate)
                if overlap_sample_count >= frame.samples:
                    continue
                if overlap_sample_count > 0:
                    frame = _drop_leading_samples(frame, overlap_sample_count)
                else:
                    yield from resampler.pad_to(frame_s)
            try:
                has_output = resampler.write(frame)
            except ValueError:  # The sample rate, the channel layout or the sample format has changed.
                start_s = frame_s if abs(frame_s - resampler.end_s) <= TIMESTAMP_RESOLUTION_S else resampler.end_s
                yield from resampler.finish(start_s)
                resampler = resampler.create_successor(frame, start_s)
                has_output = resampler.write(frame)
            if has_output:
                yield from resampler.read_blocks()
        yield from resampler.finish(self._offset_s + self._track.duration_s)

    def _is_persistent(
        self, deviation_s: float, frame: av.AudioFrame, frames: Iterator[av.AudioFrame], resampler: FrameResampler
    ) -> bool:
        """Return whether the `frames` that follow `frame` confirm its deviation."""
        next_deviations_s = self._iter_deviations(peek_items(frames), resampler.end_s + frame.samples / frame.rate)
        if abs(deviation_s) > MAX_JITTER_S:
            return all(next_deviation_s / deviation_s > 0.5 for next_deviation_s in next_deviations_s)
        return all(
            abs(next_deviation_s - deviation_s) <= TIMESTAMP_RESOLUTION_S / 2 for next_deviation_s in next_deviations_s
        )

    def _iter_deviations(self, frames: Iterator[av.AudioFrame], start_s: float) -> Iterator[float]:
        """Yield the deviations that LOOKAHEAD_S of `frames` would have if they were contiguous from `start_s`."""
        elapsed_s = 0.0
        for frame in frames:
            if frame.pts is not None:
                yield self._get_time_s(frame.pts) - start_s - elapsed_s
            elapsed_s += frame.samples / frame.rate
            if elapsed_s >= LOOKAHEAD_S:
                return


def _drop_leading_samples(frame: av.AudioFrame, sample_count: int) -> av.AudioFrame:
    fifo = av.AudioFifo()
    frame.pts = None
    fifo.write(frame)
    fifo.read(sample_count)
    remainder = fifo.read()
    assert remainder is not None
    return remainder
