"""Benchmark Whisper decoding with random weights. Both sides are forced to generate the same number of tokens."""

import statistics
from functools import partial

import numpy as np
import torch
from transformers import GenerationMixin, WhisperForConditionalGeneration, WhisperProcessor

from asr_ft import Decoding
from asr_ft.generation.engine import Engine
from asr_ft.models.whisper.request import WhisperRequest, Window
from asr_ft.runtime.device import disable_cudnn_attention, resolve_device, resolve_dtype
from asr_ft.testing.synthetic import SAMPLE_RATE
from bench.checkpoints import ensure_whisper_checkpoint, select_size
from bench.harness import iter_in_subprocess, load_transcriber, time_call

# The clip count, the duration of each clip in seconds, and the number of tokens to generate per clip.
FULL_JOBS = [(1, 6, 24), (16, 6, 24), (1, 30, 120), (16, 30, 120)]
TOY_JOBS = [(2, 1, 3)]
# The first repetition is the warmup, and the median excludes it.
REPETITION_COUNT = 3


def benchmark_whisper_steps(work_directory, options):
    """Decode single clips and batches from waveforms to tokens. The baseline is upstream `generate`."""
    model_path = ensure_whisper_checkpoint(options, select_size(options, cuda_size="large-v3", cpu_size="tiny"))
    jobs = TOY_JOBS if options.toy else FULL_JOBS
    baseline_times_s = []
    for side, measure_side in (("stock", _measure_baseline), ("ours", _measure_asr_ft)):
        for index, elapsed_s in enumerate(iter_in_subprocess(measure_side, model_path, jobs)):
            if side == "stock":
                baseline_times_s.append(elapsed_s)
            clip_count, duration_s, token_count = jobs[index]
            yield {
                "side": side,
                "clips": clip_count,
                "seconds_each": duration_s,
                "tokens": token_count,
                "seconds": elapsed_s,
                "speedup": baseline_times_s[index] / elapsed_s,
            }


@torch.inference_mode()
def _measure_jobs(decode_clips, jobs):
    """Yield the median duration of `decode_clips(clips, token_count)` for each of `jobs`."""
    rng = np.random.default_rng(0)
    for clip_count, duration_s, token_count in jobs:
        clips = list(rng.random((clip_count, duration_s * SAMPLE_RATE), np.float32) - 0.5)
        yield statistics.median(time_call(partial(decode_clips, clips, token_count)) for _ in range(REPETITION_COUNT))


def _measure_baseline(model_path, jobs):
    """Time `generate` of transformers. Unlike asr_ft, it runs without the timestamp logits processor."""
    device = resolve_device()
    dtype = resolve_dtype("auto", device)
    feature_extractor = WhisperProcessor.from_pretrained(model_path).feature_extractor
    model = WhisperForConditionalGeneration.from_pretrained(model_path, dtype=dtype, use_kernels=False).to(device)

    def decode_clips(clips, token_count):
        mels = feature_extractor(
            clips, sampling_rate=SAMPLE_RATE, return_tensors="pt", device=device.type
        ).input_features
        mels = mels.to(device, dtype)
        # cuDNN would build an attention kernel at every step.
        with disable_cudnn_attention():
            GenerationMixin.generate(model, mels, min_new_tokens=token_count, max_new_tokens=token_count)

    yield from _measure_jobs(decode_clips, jobs)


class _EndlessRequest(WhisperRequest):
    def is_finished(self, hypothesis):
        # Random weights enter a repetition loop at once. The stop checks still run, so that their cost counts.
        super().is_finished(hypothesis)
        return False


def _measure_asr_ft(model_path, jobs):
    runner = load_transcriber(model_path, vad=False).get_runners().main

    def decode_clips(clips, token_count):
        engine = Engine(batch_size=len(clips))
        requests = [_EndlessRequest(runner, Decoding(token_count), Window(clip, language="en")) for clip in clips]
        for request in requests:
            engine.add_request(request)
        while engine.scheduler.requests:
            engine.step()
        assert all(len(request.output.tokens) == token_count for request in requests)

    yield from _measure_jobs(decode_clips, jobs)
