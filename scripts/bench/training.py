"""Training benchmarks that need no data. They use random weights at real model sizes, and noise as audio."""

from functools import partial

import numpy as np

from asr_ft.data.readers import read_recordings
from asr_ft.testing import synthetic
from bench import baseline_vibevoice, baseline_voxcpm, baseline_whisper
from bench.checkpoints import (
    ensure_vibevoice_checkpoint,
    ensure_voxcpm_checkpoint,
    ensure_whisper_checkpoint,
    select_size,
)
from bench.harness import BASELINE_ADAPTER_OVERRIDES, add_speedups, get_device, run_in_subprocess, train_with_asr_ft

EPOCH_COUNT = 3
# The recording count, and the minimum and maximum duration in seconds, by model size.
VIBEVOICE_CORPORA = {"7b": (16, 30, 600), "slice": (6, 10, 90), "toy": (3, 2, 6)}
WHISPER_CLIP_COUNTS = {"large-v3": 896, "tiny": 32, "toy": 4}
VOXCPM_CLIP_COUNTS = {"cuda": 512, "cpu": 12, "toy": 4}
# The VAD would reject the noise of these corpora.
NO_VAD_OVERRIDE = "model.vad=false"


def benchmark_vibevoice(work_directory, options):
    """Train for three epochs on recordings of mixed length. The baseline is Microsoft's recipe."""
    size = select_size(options, cuda_size="7b", cpu_size="slice")
    model_path = ensure_vibevoice_checkpoint(options, size)
    data_directory = work_directory / "mixed"
    recording_count, min_duration_s, max_duration_s = VIBEVOICE_CORPORA[size]
    synthetic.write_corpus(data_directory, np.linspace(min_duration_s, max_duration_s, recording_count))
    recordings = read_recordings([data_directory])
    train_baseline = partial(baseline_vibevoice.train, model_path, recordings, work_directory / "baseline", EPOCH_COUNT)
    sides = {"stock": partial(train_baseline, is_optimized=False)}
    if get_device() == "cuda":
        sides["tuned stock"] = partial(train_baseline, is_optimized=True)
    overrides = [
        f"model.path={model_path}",
        "model.precision=bfloat16",
        NO_VAD_OVERRIDE,
        f"data.dir={data_directory}",
        f"lora.dropout={options.dropout}",
        f"trainer.num_train_epochs={EPOCH_COUNT}",
    ]
    sides["ours"] = partial(train_with_asr_ft, work_directory / "vibevoice-run", *overrides)
    return _compare_sides(sides)


def benchmark_vibevoice_hour(work_directory, options):
    """Run one training step on a 60-minute recording, within a memory limit."""
    size = select_size(options, cuda_size="7b", cpu_size="narrow")
    model_path = ensure_vibevoice_checkpoint(options, size)
    data_directory = work_directory / "hour"
    synthetic.write_corpus(data_directory, [20 if options.toy else 3600])
    variants = [["memory.limit_gb=40"], ["memory.limit_gb=22", "model.quantization=4bit"]] if size == "7b" else [[]]
    overrides = [f"model.path={model_path}", NO_VAD_OVERRIDE, f"data.dir={data_directory}"]
    overrides.append("trainer.num_train_epochs=1")
    for index, memory_overrides in enumerate(variants):
        result = run_in_subprocess(train_with_asr_ft, work_directory / f"hour-{index}", *overrides, *memory_overrides)
        yield {"side": " ".join(memory_overrides) or "defaults"} | result


def benchmark_whisper_clips(work_directory, options):
    """Train for three epochs on clips of 2 to 10 s. The baseline is Seq2SeqTrainer."""
    return _compare_whisper_training(work_directory / "clips", options, min_duration_s=2, max_duration_s=10)


def benchmark_whisper_windows(work_directory, options):
    """Train for three epochs on 30 s windows, which have no padding to skip. The baseline is Seq2SeqTrainer."""
    clip_fraction = 1 / 4 if get_device() == "cuda" else 1
    return _compare_whisper_training(
        work_directory / "windows", options, min_duration_s=30, max_duration_s=30, clip_fraction=clip_fraction
    )


def benchmark_voxcpm(work_directory, options):
    """Train LoRA on the 0.5B model for three epochs on clips of 2 to 10 s. The baseline is upstream's procedure."""
    model_path = ensure_voxcpm_checkpoint(options, "toy" if options.toy else "0.5b")
    data_directory = work_directory / "voice"
    clip_count = VOXCPM_CLIP_COUNTS["toy" if options.toy else get_device()]
    synthetic.write_corpus(data_directory, np.linspace(2, 10, clip_count))
    batch_size = 16 if get_device() == "cuda" else 4
    overrides = [
        "model=voxcpm",
        f"model.path={model_path}",
        "model.precision=bfloat16",
        f"data.dir={data_directory}",
        "lora.r=8",
        f"trainer.num_train_epochs={EPOCH_COUNT}",
        f"trainer.per_device_train_batch_size={batch_size}",
    ]
    sides = {
        "stock": partial(baseline_voxcpm.train, model_path, read_recordings([data_directory]), EPOCH_COUNT, batch_size),
        "ours": partial(train_with_asr_ft, work_directory / "voxcpm-run", *overrides),
    }
    return _compare_sides(sides)


def _compare_whisper_training(work_directory, options, min_duration_s, max_duration_s, clip_fraction=1):
    size = select_size(options, cuda_size="large-v3", cpu_size="tiny")
    model_path = ensure_whisper_checkpoint(options, size)
    data_directory = work_directory / "data"
    clip_count = round(WHISPER_CLIP_COUNTS[size] * clip_fraction)
    synthetic.write_corpus(data_directory, np.linspace(min_duration_s, max_duration_s, clip_count))
    recordings = read_recordings([data_directory])
    # A batch of 16 is the largest that the baseline safely fits in 80 GB, and it saturates the GPU.
    trainer_settings = {"num_train_epochs": EPOCH_COUNT, "per_device_train_batch_size": 16 if size == "large-v3" else 8}
    overrides = [
        "model=whisper",
        f"model.path={model_path}",
        "model.language=en",
        NO_VAD_OVERRIDE,
        f"data.dir={data_directory}",
        *BASELINE_ADAPTER_OVERRIDES,
        *(f"trainer.{key}={value}" for key, value in trainer_settings.items()),
    ]
    sides = {
        "stock": partial(
            baseline_whisper.train, model_path, recordings, work_directory / "baseline", **trainer_settings
        ),
        "ours": partial(train_with_asr_ft, work_directory / "run", *overrides),
    }
    return _compare_sides(sides)


def _compare_sides(sides):
    """Yield a row for each side as it finishes. `sides` maps names to functions, with the baseline first."""
    return add_speedups({"side": side} | run_in_subprocess(function) for side, function in sides.items())
