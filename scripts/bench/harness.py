"""Run and time each side of a comparison in a separate process.

In result rows, the side `stock` is the upstream baseline and the side `ours` is asr_ft.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import resource
import sys
import tempfile
import time
from unittest import mock

import torch

from asr_ft import Transcriber
from asr_ft.config.compose import compose_config
from asr_ft.models.registry import SPEC_CLASS_PATHS
from asr_ft.runtime.allocator import configure_malloc
from asr_ft.runtime.compat import import_bitsandbytes
from asr_ft.runtime.device import resolve_device
from asr_ft.training.run import run_training

# The adapter and the learning rate of the common Whisper tutorial, which the Whisper baseline uses.
BASELINE_ADAPTER_OVERRIDES = ["lora=attention", "lora.r=32", "trainer.learning_rate=1e-3"]
# These overrides disable features that the baselines lack. Saving the final adapter is still timed.
BASELINE_PARITY_OVERRIDES = [
    "trainer.save_strategy=no",
    "data.holdout=0",
    "data.hotwords.mode=static",
    "data.augment.non_speech=0",
]
# The fork server imports these modules, so that all timings exclude import time.
PRELOADED_MODULES = [
    "bench.vibevoice_decoding",
    "bench.deployment",
    *(class_path.rpartition(".")[0] for class_path in SPEC_CLASS_PATHS.values()),
]


def get_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def run_in_subprocess(function, *arguments, **options):
    """Return the result of `function` from a new process with empty compiler caches. A dict result gains `peak_gb`."""
    (result,) = iter_in_subprocess(_measure_call, function, arguments, options)
    return result


def iter_in_subprocess(generator_function, *arguments):
    """Yield each item of `generator_function` as a new process produces it, so that a later crash loses no item."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_items, args=(sender, generator_function, arguments))
    # The fork server looks for the modules that it preloads on this path.
    with sender, mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        process.start()
    # Dataloader workers inherit `sender`, so the pipe can stay open after a crash.
    with receiver, contextlib.suppress(EOFError):
        while receiver in multiprocessing.connection.wait([receiver, process.sentinel]):
            yield receiver.recv()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"A benchmark process exited with code {process.exitcode}. Its output is above.")


def _send_items(sender, generator_function, arguments):
    # With the default start method, each dataloader worker of a baseline would import torch again.
    multiprocessing.set_start_method("fork", force=True)
    # PEFT imports bitsandbytes on first use, which takes seconds that the timings must exclude.
    import_bitsandbytes()
    with tempfile.TemporaryDirectory() as cache_directory, contextlib.redirect_stdout(sys.stderr):
        os.environ["TRITON_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
        for item in generator_function(*arguments):
            sender.send(item)


def _measure_call(function, arguments, options):
    result = function(*arguments, **options)
    if isinstance(result, dict):
        result["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9 if torch.cuda.is_initialized() else get_peak_ram_gb()
    yield result


def time_call(function):
    """Return the duration of `function()` in seconds, including the CUDA kernels that it launches."""
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def get_peak_ram_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def load_transcriber(*arguments, **options):
    """Return `Transcriber(*arguments, **options)`, with the allocator configured for it."""
    transcriber = Transcriber(*arguments, **options)
    _configure_cpu_allocator()
    return transcriber


def train_with_asr_ft(output_directory, *overrides):
    """Run `asr-ft train` with `overrides` and an empty feature cache. The time excludes only loading the weights."""
    _configure_cpu_allocator()
    with tempfile.TemporaryDirectory() as cache_directory:
        path_overrides = [f"output_dir={output_directory}", f"data.cache_dir={cache_directory}"]
        all_overrides = [*overrides, *path_overrides, *BASELINE_PARITY_OVERRIDES, "trainer.logging_strategy=epoch"]
        metrics = run_training(compose_config(all_overrides)).metrics
    phase_times_s = metrics["seconds"]
    result = {
        "seconds": phase_times_s["check"] + phase_times_s["prepare"] + phase_times_s["train"],
        "loss": metrics["train_loss"],
    }
    epoch_end_times_s = [entry["seconds"] for entry in metrics["history"]]
    if len(epoch_end_times_s) > 1:
        # The steady state excludes the first epoch, which includes the warmup.
        steady_audio_s = metrics["audio_seconds"] * (len(epoch_end_times_s) - 1)
        result["steady_x_real_time"] = steady_audio_s / (epoch_end_times_s[-1] - epoch_end_times_s[0])
    return result | {"prepare_seconds": phase_times_s["prepare"]}


def _configure_cpu_allocator():
    """Tune malloc as the CLI does, if the model runs on a CPU. The baselines keep the default, as their users do."""
    if resolve_device().type == "cpu":
        configure_malloc()


def add_speedups(rows):
    """Yield each of `rows` with a `speedup` column, which is the first row's time divided by this row's time."""
    baseline_s = None
    for row in rows:
        baseline_s = baseline_s or row["seconds"]
        yield row | {"speedup": baseline_s / row["seconds"]}
