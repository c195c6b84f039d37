"""Deployment benchmarks: long-form transcription, adapter switching and export."""

import time
from functools import partial
from unittest import mock

import numpy as np
import psutil

from asr_ft import Recording, Segment
from asr_ft.audio.decode import read_audio
from asr_ft.data.readers import read_recordings
from asr_ft.export import verification
from asr_ft.export.exporter import export_model
from asr_ft.scoring.scores import compute_scores
from asr_ft.testing import synthetic
from bench import baseline_whisper
from bench.checkpoints import ensure_vibevoice_checkpoint, write_vibevoice_adapter
from bench.harness import add_speedups, get_peak_ram_gb, load_transcriber, run_in_subprocess, time_call

REPEATED_AUDIO_DURATION_S = 7200
SWAP_REPETITIONS = 9


def benchmark_vibevoice_export(work_directory, options):
    """Merge a LoRA adapter into the 7B model, without the verification that runs if memory allows."""
    model_path = ensure_vibevoice_checkpoint(options, "toy" if options.toy else "7b")
    adapter_path = work_directory / "adapter"
    run_in_subprocess(write_vibevoice_adapter, model_path, adapter_path)
    return [run_in_subprocess(_measure_unverified_export, work_directory / "merged", model_path, adapter_path)]


def benchmark_whisper_long(work_directory, options):
    """Transcribe --test concatenated into one file. The baseline is faster-whisper."""
    clips = read_recordings([options.test])
    audio_path = work_directory / "long.wav"
    synthetic.write_wav(audio_path, _concatenate_clips(clips))
    reference = Recording(audio_path, (Segment(" ".join(clip.text for clip in clips)),))
    ct2_directory = work_directory / "long-ct2"
    run_in_subprocess(export_model, ct2_directory, options.model, options.lora_path, format="ct2")

    measure_baseline = partial(baseline_whisper.measure_faster_whisper_long_form, ct2_directory, options.language)
    measure_asr_ft = partial(_measure_long_form, options.model, options.lora_path, options.language)
    sides = {
        "faster-whisper int8": partial(measure_baseline, is_batched=False),
        "faster-whisper int8, batched": partial(measure_baseline, is_batched=True),
        "ours": measure_asr_ft,
    }
    rows = []
    for side, measure_side in sides.items():
        result = run_in_subprocess(measure_side, audio_path)
        hypothesis = Recording(audio_path, (Segment(result.pop("text")),))
        wer = compute_scores([reference], [hypothesis]).get_rates()["wer"]
        rows.append({"side": side, **result, "wer_%": 100 * wer})
    return list(add_speedups(rows))


def benchmark_whisper_hours(work_directory, options):
    """Transcribe --test repeated to two hours, which shows whether memory use grows."""
    samples = _concatenate_clips(read_recordings([options.test]))
    audio_path = work_directory / "hours.wav"
    synthetic.write_wav(audio_path, np.resize(samples, REPEATED_AUDIO_DURATION_S * synthetic.SAMPLE_RATE))
    result = run_in_subprocess(_measure_long_form, options.model, options.lora_path, options.language, audio_path)
    del result["text"]
    return [result]


def _concatenate_clips(clips):
    return np.concatenate([read_audio(clip.audio_path, synthetic.SAMPLE_RATE) for clip in clips])


def benchmark_whisper_swap(work_directory, options):
    """Load --lora_path as a second adapter, and switch between the two adapters and the base model."""
    transcriber = load_transcriber(options.model, options.lora_path)
    load_adapter = partial(transcriber.load_lora_weights, options.lora_path, "second")
    load_times_s = [time_call(load_adapter) for _ in range(SWAP_REPETITIONS)]
    adapter_names = ["default", "second", None] * SWAP_REPETITIONS
    swap_times_s = [time_call(partial(transcriber.use_lora, name)) for name in adapter_names]
    return [{"load_ms": 1000 * float(np.median(load_times_s)), "slowest_swap_ms": 1000 * max(swap_times_s)}]


def _measure_unverified_export(output_directory, model_path, adapter_path):
    with mock.patch.object(verification, "MAX_MEMORY_FRACTION", 0):
        elapsed_s = time_call(partial(export_model, output_directory, model_path, adapter_path))
    return {"seconds": elapsed_s, "peak_ram_gb": get_peak_ram_gb()}


def _measure_long_form(model_path, lora_path, language, audio_path):
    """Transcribe `audio_path`. The peak RSS in each quarter of the segments shows whether memory use grows."""
    transcriber = load_transcriber(model_path, lora_path, language=language)
    rss_samples_gb = []

    def record_rss(segment):
        rss_samples_gb.append(psutil.Process().memory_info().rss / 1e9)

    start_time = time.perf_counter()
    result = transcriber.transcribe(audio_path, on_segment=record_rss)
    return {
        "seconds": time.perf_counter() - start_time,
        "audio_s": result.known_duration_s,
        "end_s": result.segments[-1].end_s,
        "text": result.text,
        "gb_by_quarter": " ".join(f"{quarter.max():.2f}" for quarter in np.array_split(rss_samples_gb, 4)),
    }
