"""Benchmark the latency of a real `asr-ft serve` process, through the openai client."""

import contextlib
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from asr_ft.audio.decode import read_audio
from asr_ft.testing.synthetic import SAMPLE_RATE, write_wav
from bench.harness import time_call

CLIP_DURATION_S = 5
CLIP_COUNT = 5
# The clips are sent at these fractions of the time that the long file takes alone.
ARRIVAL_FRACTIONS = (0.05, 0.2, 0.4, 0.6, 0.8)


def benchmark_server_latency(work_directory, options):
    """Time 5 s clips alone and beside the long file --audio, and that file's first streamed segment."""
    samples = read_audio(options.audio, SAMPLE_RATE)
    clip_paths = [work_directory / f"clip-{index}.wav" for index in range(CLIP_COUNT)]
    for index, path in enumerate(clip_paths):
        start = index * len(samples) // CLIP_COUNT
        write_wav(path, samples[start : start + CLIP_DURATION_S * SAMPLE_RATE])
    with _start_server(options.model) as client, ThreadPoolExecutor(1) as executor:

        def time_clip(path):
            return time_call(lambda: client.audio.transcriptions.create(model="base", file=path))

        time_clip(clip_paths[0])
        solo_times_s = [statistics.median(time_clip(path) for _ in range(3)) for path in clip_paths]
        first_segment_s, long_s = _time_stream(client, options.audio)
        yield {"request": "long file, alone", "seconds": long_s, "first_segment_s": first_segment_s}
        start_time = time.perf_counter()
        long_request = executor.submit(_time_stream, client, options.audio)
        for path, solo_s, fraction in zip(clip_paths, solo_times_s, ARRIVAL_FRACTIONS, strict=True):
            time.sleep(max(0, start_time + fraction * long_s - time.perf_counter()))
            shared_s = time_clip(path)
            yield {
                "request": f"clip at {fraction:.0%}",
                "seconds": shared_s,
                "alone_s": solo_s,
                "ratio": shared_s / solo_s,
            }
        first_segment_s, long_s = long_request.result()
        yield {"request": "long file, beside the clips", "seconds": long_s, "first_segment_s": first_segment_s}


@contextlib.contextmanager
def _start_server(model_path):
    """Yield an openai client of a new server process."""
    import openai

    command = [sys.executable, "-m", "asr_ft", "serve", "--base_model", model_path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield openai.OpenAI(base_url=f"{process.stdout.readline().strip()}/v1", api_key="unused", max_retries=0)
        finally:
            process.terminate()


def _time_stream(client, audio_path):
    """Return the seconds until the first and the last event of a streamed transcription."""
    start_time = time.perf_counter()
    events = client.audio.transcriptions.create(model="base", file=audio_path, stream=True)
    times_s = [time.perf_counter() - start_time for _ in events]
    return times_s[0], times_s[-1]
