"""Benchmark VibeVoice decoding with random weights. Both sides are forced to generate the same number of tokens."""

import itertools
import json
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import peft
import torch
from transformers import AutoProcessor, VibeVoiceAsrForConditionalGeneration

from asr_ft import Decoding
from asr_ft.generation.engine import Engine
from asr_ft.models.vibevoice.generation import RequestInput, SegmentStreamParser, VibeVoiceRequest
from asr_ft.models.vibevoice.prompt import SAMPLE_RATE, count_frames
from asr_ft.runtime.device import disable_cudnn_attention, resolve_device, resolve_dtype
from bench.checkpoints import ensure_vibevoice_checkpoint, select_size, write_vibevoice_adapter
from bench.harness import get_device, iter_in_subprocess, load_transcriber, run_in_subprocess, time_call


class Workload(NamedTuple):
    name: str
    duration_s: int
    token_counts: list[int]
    """The output length of each recording of the batch."""
    context_token_count: int = 0


# The transcript length of one hour of audio. A context of this length fills the KV cache without generating it.
TOKENS_PER_HOUR = 18_000
# The first workload has one recording, and is also measured with drafts and with an adapter.
WORKLOADS = {
    "7b": [
        Workload("a minute", 60, [256]),
        Workload("64 clips", 6, [40] * 64),
        Workload("an hour", 3600, [128], TOKENS_PER_HOUR),
    ],
    "slice": [Workload("a clip", 5, [64]), Workload("short and long outputs", 2, [256] * 2 + [32] * 14)],
    "toy": [Workload("a clip", 5, [8]), Workload("short and long outputs", 1, [8, 2])],
}
# A pass is the number of drafted tokens and the number of them that are accepted.
NO_DRAFTS = [(0, 0)]
EIGHT_REJECTED_DRAFTS = [(8, 0)]
GPU_MEMORY_BYTES = 24e9
CUDA_CONTEXT_BYTES = 0.9e9
BANDWIDTH_PROBE_BYTES = 2 << 30


def benchmark_vibevoice_decoding(work_directory, options):
    """Measure decoding of a minute, an hour and a batch, with --passes as drafts. The baseline is `generate`."""
    size = select_size(options, cuda_size="7b", cpu_size="slice")
    model_path = ensure_vibevoice_checkpoint(options, size)
    adapter_path = work_directory / "adapter"
    run_in_subprocess(write_vibevoice_adapter, model_path, adapter_path)
    passes_by_name = {"none": NO_DRAFTS, "8, rejected": EIGHT_REJECTED_DRAFTS}
    passes_by_name |= {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in options.passes}
    yield from iter_in_subprocess(_measure_asr_ft, model_path, adapter_path, WORKLOADS[size], passes_by_name)
    yield from iter_in_subprocess(_measure_baseline, model_path, adapter_path, WORKLOADS[size])


def _measure_workload(generate, workload):
    """Return the figures of `workload`. `generate(samples, context, token_counts)` returns each step's end time."""
    samples = np.random.default_rng(0).random(workload.duration_s * SAMPLE_RATE, np.float32) - 0.5
    context = " valve" * workload.context_token_count
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        # The warmup initializes the libraries, and compiles the kernels of every shape.
        if not context:
            generate(samples, context, workload.token_counts)
    start_time = time.perf_counter()
    step_times = generate(samples, context, workload.token_counts)
    row = {"job": workload.name, "seconds": step_times[-1] - start_time, "first_token_s": step_times[0] - start_time}
    row["tokens_per_s"] = (sum(workload.token_counts) - 1) / (step_times[-1] - step_times[0])
    row["median_step_ms"] = 1000 * float(np.median(np.diff(step_times)))
    if torch.cuda.is_available():
        row["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9
    return row


class _TimingStreamer:
    """Record when each token reaches the host. `generate` calls `put` with the prompt, and then with each token."""

    def __init__(self):
        self.times = []

    def put(self, token_ids):
        self.times.append(time.perf_counter())

    def end(self):
        del self.times[0]


def _measure_baseline(model_path, adapter_path, workloads):
    processor = AutoProcessor.from_pretrained(model_path)
    model = VibeVoiceAsrForConditionalGeneration.from_pretrained(
        model_path, dtype=_get_dtype(), device_map={"": get_device()}, use_kernels=False
    )

    def generate(samples, context, token_counts):
        inputs = processor.apply_transcription_request([samples] * len(token_counts), prompt=context or None)
        streamer = _TimingStreamer()
        # A static batch runs until its longest output ends.
        lengths = {"min_new_tokens": max(token_counts), "max_new_tokens": max(token_counts)}
        # cuDNN would build an attention kernel at every step.
        with disable_cudnn_attention():
            model.generate(**inputs.to(model.device, model.dtype), **lengths, do_sample=False, streamer=streamer)
        return streamer.times

    for workload in workloads:
        yield {"side": "stock", "drafts": "none"} | _measure_workload(generate, workload)
    peft.PeftModel.from_pretrained(model, adapter_path)
    yield {"side": "stock + adapter", "drafts": "none"} | _measure_workload(generate, workloads[0])


class _AcceptedToken(int):
    """A drafted token that the verification accepts, whichever token the random weights select."""

    def __ne__(self, other):
        return False


class _ScriptedRequest(VibeVoiceRequest):
    """Generates `token_count` tokens in `passes`. The stop rule and the drafter run, so that their cost counts."""

    def __init__(self, runner, request_input, token_count, passes):
        super().__init__(runner, Decoding(max_new_tokens=token_count), request_input)
        # Evenly spaced passes represent a long replay.
        self.passes = itertools.cycle(passes[:: max(1, len(passes) // token_count)])

    def is_finished(self, hypothesis):
        super().is_finished(hypothesis)
        return False

    def propose_tokens(self, max_count):
        super().propose_tokens(max_count)
        draft_count, accepted_count = next(self.passes)
        return ([_AcceptedToken()] * accepted_count + [0] * (draft_count - accepted_count))[:max_count]


def _generate_with_engine(runner, passes, samples, context, token_counts):
    engine = Engine(batch_size=len(token_counts))
    parsers = {}
    for token_count in token_counts:
        request = _ScriptedRequest(runner, RequestInput(samples, [context]), token_count, passes)
        parsers[request] = SegmentStreamParser(request)
        engine.add_request(request)
    step_times = []
    while engine.scheduler.requests:
        advanced_requests = engine.step()
        for request in advanced_requests:
            if request.error:
                raise request.error
            for token_id in request.output.tokens[len(parsers[request].tokens) :]:
                parsers[request].feed_token(token_id)
        if advanced_requests:
            step_times.append(time.perf_counter())
    return step_times


def _measure_asr_ft(model_path, adapter_path, workloads, passes_by_name):
    bandwidth = None
    if torch.cuda.is_available():
        bandwidth = _measure_bandwidth()
        total_bytes = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (GPU_MEMORY_BYTES - CUDA_CONTEXT_BYTES) / total_bytes))
    transcriber = load_transcriber(model_path, precision=str(_get_dtype()).removeprefix("torch."), vad=False)
    for side in ("ours", "ours + adapter"):
        runner = transcriber.get_runners().main
        for workload in workloads if side == "ours" else workloads[:1]:
            is_single = len(workload.token_counts) == 1
            for name, passes in passes_by_name.items() if is_single else [("none", NO_DRAFTS)]:
                row = _measure_workload(partial(_generate_with_engine, runner, passes), workload)
                if bandwidth and is_single:
                    min_step_ms = 1000 * _count_step_bytes(transcriber.model, workload) / bandwidth
                    row["bandwidth_%"] = 100 * min_step_ms / row["median_step_ms"]
                    row["uses_graph"] = (
                        runner.fused_step.kernel_guard.is_enabled and runner.fused_step.graph_guard.is_enabled
                    )
                yield {"side": side, "drafts": name} | row
        runner.release_memory()
        transcriber.load_lora_weights(adapter_path)


def _get_dtype():
    return resolve_dtype("auto", resolve_device())


def _measure_bandwidth():
    """Return the bytes per second that a large copy on the GPU reads and writes."""
    source = torch.randint(256, (BANDWIDTH_PROBE_BYTES,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / min(time_call(partial(target.copy_, source)) for _ in range(10))


def _count_step_bytes(model, workload):
    """Return the size of the weights and of the KV cache that one decode step of `workload` reads."""
    layers = model.language_model.layers
    weight_bytes = sum(weight.nbytes for weight in (*layers.parameters(), model.get_lm_head().weight))
    prompt_ids = model.spec.prompt_builder.encode_prompt(0, [" valve" * workload.context_token_count])
    position_count = len(prompt_ids) + count_frames(workload.duration_s * SAMPLE_RATE)
    key_size = layers[0].self_attn.k_proj.out_features
    return weight_bytes + 2 * len(layers) * position_count * key_size * _get_dtype().itemsize
