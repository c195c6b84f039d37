"""Write media files with specified tracks, timestamps and channel layouts."""

from fractions import Fraction

import av
import numpy as np
from av.stream import Disposition

SAMPLE_RATE = 16_000


def generate_sweep(duration_s, rate=SAMPLE_RATE):
    """Return a frequency-modulated tone, in which a shift by one sample causes a large error."""
    times_s = np.arange(round(duration_s * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * (900 * times_s - 600 * np.cos(times_s)))).astype(np.float32)


def add_audio_stream(container, codec, rate, layout="mono"):
    # FFmpeg's Vorbis encoder is marked as experimental.
    return container.add_stream(codec, rate=rate, layout=layout, options={"strict": "experimental"})


def encode_packets(stream, samples):
    """Encode `samples`, of shape (sample,) or (channel, sample), and return the packets of `stream`."""
    encoder = stream.codec_context
    channels = np.broadcast_to(samples, (encoder.channels, samples.shape[-1])).astype(np.float32)
    packets = []
    # PCM encoders emit one packet per frame.
    for start in range(0, channels.shape[1], encoder.rate // 10):
        interleaved = channels[:, start : start + encoder.rate // 10].T.reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(interleaved), "flt", encoder.layout.name)
        frame.rate = encoder.rate
        frame.pts = start
        packets += stream.encode(frame)
    return packets + stream.encode(None)


def write_media(path, samples, codec, rate=SAMPLE_RATE, layout="mono", retime=None, video_start_s=None, options=None):
    """Encode `samples` to `path`, and return `path`.

    `retime` maps a packet's time in seconds to the stored time. `video_start_s` adds a video track that starts there.
    """
    with av.open(str(path), "w", options=options or {}) as container:
        audio = add_audio_stream(container, codec, rate, layout)
        packets = [] if video_start_s is None else encode_video(container, video_start_s)
        for packet in encode_packets(audio, samples):
            if retime:
                packet.pts = round(retime(float(packet.pts * packet.time_base)) / packet.time_base)
                packet.dts = packet.pts
            packets.append(packet)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def encode_video(container, start_s):
    stream = container.add_stream("mpeg4", rate=5, width=16, height=16)
    packets = []
    for index in range(10):
        frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
        frame.pts = round(5 * start_s) + index
        frame.time_base = Fraction(1, 5)
        packets += stream.encode(frame)
    return packets + stream.encode(None)


def write_tracks(path, tracks, default_index):
    with av.open(str(path), "w") as container:
        streams = [add_audio_stream(container, "flac", SAMPLE_RATE) for _ in tracks]
        if default_index is not None:
            streams[default_index].disposition = Disposition.default
        for stream, samples in zip(streams, tracks, strict=True):
            container.mux(encode_packets(stream, samples))
    return path


def concatenate_files(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def truncate_file(path):
    """Remove the last two fifths of the file at `path`, and return `path`."""
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 3 // 5 + 1])
    return path
