"""Convert decoded frames of one format to blocks of mono float32 samples at the output rate."""

import math
from collections.abc import Iterator

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from asr_ft.audio.downmix import Downmixer

# A block consists of the index of its first sample at the output rate, and its samples.
type Block = tuple[int, NDArray[np.float32]]

# Codecs produce frames of about 20 ms. Coalescing them in FFmpeg reduces the interpreter overhead per frame.
MONO_BLOCK_SAMPLES = 1 << 15
# This duration stays buffered, so that `finish` can trim the encoder's padding.
RETAINED_S = 0.5


class FrameResampler:
    """Buffers, downmixes and resamples frames that have the format of `template`. Output begins at `start_s`.

    Input begins on an integer second, padded with silence. The samples of both rates coincide there and downmix blocks
    begin there, so the result does not depend on where decoding started.

    PyAV's resampler is not used: it has threads, and a forked process that garbage-collects one deadlocks.
    """

    def __init__(self, template: av.AudioFrame, start_s: float, output_rate: int) -> None:
        self._template = template
        self._rate = template.rate
        start_second = math.floor(start_s)
        self._input_position = start_second * self._rate
        self._read_position = self._input_position
        self._output_position = start_second * output_rate
        self._output_start = max(math.floor(start_s * output_rate + 0.5), 0)
        self._output_rate = output_rate
        is_mono = template.layout.nb_channels == 1
        self._block_samples = max(MONO_BLOCK_SAMPLES, self._rate) if is_mono else self._rate
        self._min_buffered_samples = self._block_samples + round(RETAINED_S * self._rate)
        self._fifo = av.AudioFifo()
        self._downmixer = Downmixer(self._rate)
        self._resampler = soxr.ResampleStream(self._rate, output_rate, num_channels=1)
        self.end_s = float(start_second)
        """The time at which the next frame would start."""
        self._write_silence(round(start_s * self._rate) - self._input_position)

    def write(self, frame: av.AudioFrame) -> bool:
        """Append `frame`, and return whether `read_blocks` has output. Raises ValueError for another format."""
        frame.pts = None
        self._fifo.write(frame)
        self._input_position += frame.samples
        self.end_s = self._input_position / self._rate
        return self._input_position - self._read_position >= self._min_buffered_samples

    def read_blocks(self) -> Iterator[Block]:
        while self._input_position - self._read_position >= self._min_buffered_samples:
            yield self._read_block(self._block_samples)

    def pad_to(self, time_s: float) -> Iterator[Block]:
        """Append silence up to `time_s`, one block at a time."""
        while (sample_count := round(time_s * self._rate) - self._input_position) > 0:
            self._write_silence(min(sample_count, self._block_samples))
            yield from self.read_blocks()

    def finish(self, end_s: float) -> Iterator[Block]:
        """Yield the remaining output, padded or trimmed to `end_s`."""
        yield from self.pad_to(end_s)
        while (sample_count := round(end_s * self._rate) - self._read_position) > 0:
            yield self._read_block(min(sample_count, self._block_samples))
        yield self._resample(np.zeros(0, np.float32), is_last=True)

    def create_successor(self, template: av.AudioFrame, start_s: float) -> FrameResampler:
        """After `finish`, return a resampler for another format whose output is contiguous with this one's."""
        successor = FrameResampler(template, start_s, self._output_rate)
        successor._output_start = max(self._output_position, self._output_start)
        return successor

    def _write_silence(self, sample_count: int) -> None:
        if not sample_count:
            return
        silence = av.AudioFrame(self._template.format.name, self._template.layout, sample_count)
        silence.rate = self._rate
        silence_byte = b"\x80" if silence.format.name.startswith("u8") else b"\x00"
        for plane in _get_planes(silence):
            plane.update(silence_byte * plane.buffer_size)
        self.write(silence)

    def _read_block(self, sample_count: int) -> Block:
        frame = self._fifo.read(sample_count)
        assert frame is not None
        self._read_position += sample_count
        return self._resample(self._convert_to_mono(frame))

    def _convert_to_mono(self, frame: av.AudioFrame) -> NDArray[np.float32]:
        dtype = np.dtype(av.audio.frame.format_dtypes[frame.format.name])
        if frame.format.is_planar:
            planes = [np.frombuffer(plane, dtype, frame.samples) for plane in _get_planes(frame)]
            channels = np.array(planes, np.float32)
        else:
            interleaved_samples = np.frombuffer(frame.planes[0], dtype, frame.samples * frame.layout.nb_channels)
            channels = interleaved_samples.reshape(frame.samples, -1).T.astype(np.float32, order="C")
        if dtype.kind == "u":
            channels -= 2 ** (8 * dtype.itemsize - 1)
        elif dtype.kind == "f" and not np.isfinite(channels).all():
            # One NaN sample would make the features of its entire window NaN.
            np.nan_to_num(channels, copy=False, posinf=1, neginf=-1)
        mono_samples = self._downmixer.downmix(channels)
        if dtype.kind != "f":
            mono_samples *= np.float32(2.0 ** (1 - 8 * dtype.itemsize))
        return mono_samples

    def _resample(self, samples: NDArray[np.float32], is_last: bool = False) -> Block:
        output = self._resampler.resample_chunk(samples, last=is_last)
        position = max(self._output_position, self._output_start)
        skip_count = position - self._output_position
        self._output_position += len(output)
        return position, output[skip_count:]


def _get_planes(frame: av.AudioFrame) -> list[av.audio.plane.AudioPlane]:
    """Return the sample planes of `frame`.

    `AudioFrame.planes` counts up to a null pointer, which a planar frame with 8 or more channels does not have.
    """
    plane_count = frame.layout.nb_channels if frame.format.is_planar else 1
    return [av.audio.plane.AudioPlane(frame, index) for index in range(plane_count)]
