"""Benchmarks of reading and validating large corpora. They have no baseline."""

import json
import shutil
import subprocess
import sys
import time

import av
import numpy as np

from asr_ft.audio.decode import AudioReader, read_audio
from asr_ft.testing import synthetic

MANIFEST_LOADER_SOURCE = """
import resource, sys, time
start_time = time.perf_counter()
from asr_ft.data.readers import read_recordings
row_count = len(read_recordings(sys.argv[1:]))
print(row_count, time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
# The header and the row template of each manifest format.
MANIFEST_TEMPLATES = {
    "csv": ("file_name,transcription,speaker\n", "audio/{speaker}/clip_{index}.wav,{text} {index},s{speaker}\n"),
    "jsonl": (
        "",
        '{{"audio_filepath": "audio/{speaker}/clip_{index}.wav", "duration": 4.2, "text": "{text} {index}"}}\n',
    ),
}
ROWS_PER_SPEAKER = 500
# The codec and the sample rate of each audio format.
CODECS = {"wav": ("pcm_s16le", 16_000), "mp3": ("libmp3lame", 44_100), "opus": ("libopus", 48_000)}
MAX_ENCODED_DURATION_S = 60
WINDOW_DURATION_S = 30


def benchmark_data_check(work_directory, options):
    """Run `asr-ft check` on 10,000 clips of 5 s, timed from launch to exit."""
    clip_count = 20 if options.toy else 10_000
    rows = []
    for audio_format in CODECS:
        directory = work_directory / f"clips-{audio_format}"
        directory.mkdir()
        audio_paths = [directory / f"{index}.{audio_format}" for index in range(clip_count)]
        _write_tone(audio_paths[0], duration_s=5)
        for path in audio_paths[1:]:
            shutil.copyfile(audio_paths[0], path)
        lines = (f"{path.name},{' '.join(synthetic.WORDS)}\n" for path in audio_paths)
        (directory / "metadata.csv").write_text("file_name,transcription\n" + "".join(lines))
        start_time = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-m", "asr_ft", "check", directory, "--json"])
        elapsed_s = time.perf_counter() - start_time
        rows.append({"format": audio_format, "clips": json.loads(output)["recordings"], "seconds": elapsed_s})
    return rows


def benchmark_data_manifest(work_directory, options):
    """Load a manifest with a million rows of Chinese and English labels."""
    row_count = 1000 if options.toy else 1_000_000
    text = "今天天气很好，我们去公园散步。" + " ".join(synthetic.WORDS[:6])
    rows = []
    for manifest_format, (header, row_template) in MANIFEST_TEMPLATES.items():
        manifest_path = work_directory / f"million.{manifest_format}"
        with manifest_path.open("w", encoding="utf-8") as file:
            file.write(header)
            for index in range(row_count):
                file.write(row_template.format(speaker=index // ROWS_PER_SPEAKER, index=index, text=text))
        # Without the intermediate shell, the child would inherit the peak RSS of this process.
        command = ["sh", "-c", '"$@"; :', "sh", sys.executable, "-c", MANIFEST_LOADER_SOURCE, manifest_path]
        loaded_count, elapsed_s, peak_kb = map(float, subprocess.check_output(command).split())
        peak_gb = peak_kb * 1024 / 1e9
        rows.append({"format": manifest_format, "rows": int(loaded_count), "seconds": elapsed_s, "peak_gb": peak_gb})
    return rows


def benchmark_data_window(work_directory, options):
    """Read 30 s near the end of a 3-hour file by seeking, compared with decoding the entire file."""
    duration_s = 120 if options.toy else 3 * 3600
    # The offset of 7 samples moves the start away from any packet boundary.
    start_index = round(0.7 * duration_s * synthetic.SAMPLE_RATE) + 7
    rows = []
    for audio_format in ("mp3", "opus"):
        audio_path = work_directory / f"long.{audio_format}"
        _write_tone(audio_path, duration_s)
        start_time = time.perf_counter()
        with AudioReader(audio_path, synthetic.SAMPLE_RATE) as reader:
            window = reader.read(start_index, start_index + WINDOW_DURATION_S * synthetic.SAMPLE_RATE)
        seek_end_time = time.perf_counter()
        expected_window = read_audio(audio_path, synthetic.SAMPLE_RATE)[start_index : start_index + len(window)].copy()
        rows.append(
            {
                "format": audio_format,
                "seconds": seek_end_time - start_time,
                "whole_seconds": time.perf_counter() - seek_end_time,
                "error": f"{np.abs(expected_window - window).max():.0e}",
            }
        )
    return rows


def _write_tone(path, duration_s):
    """Write a frequency-modulated tone. A long file repeats the packets of one minute, because encoding is slow."""
    codec, sample_rate = CODECS[path.suffix[1:]]
    sample_count = round(min(duration_s, MAX_ENCODED_DURATION_S) * sample_rate)
    frequencies_hz = 900 + 600 * np.sin(np.arange(sample_count) / sample_rate)
    samples = 0.3 * np.sin(2 * np.pi * frequencies_hz.cumsum() / sample_rate)
    frame = av.AudioFrame.from_ndarray(np.float32([samples]), "fltp", "mono")
    frame.rate = sample_rate
    frame.pts = 0
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=sample_rate, layout="mono")
        encoded_packets = stream.encode(frame)
        timestamp = encoded_packets[0].pts
        for encoded_packet in encoded_packets * max(1, round(duration_s / MAX_ENCODED_DURATION_S)):
            packet = av.Packet(bytes(encoded_packet))
            packet.stream = stream
            packet.time_base = stream.codec_context.time_base
            packet.duration = encoded_packet.duration
            packet.pts = packet.dts = timestamp
            container.mux(packet)
            timestamp += encoded_packet.duration
