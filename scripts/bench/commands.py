"""Time whole `asr-ft` commands from launch to exit, including the imports."""

import json
import resource
import shutil
import statistics
import subprocess
import sys
import time

from asr_ft.audio.decode import read_audio
from asr_ft.testing.synthetic import SAMPLE_RATE, write_wav

CLIP_DURATION_S = 5
REPEAT_COUNT = 5
# These imports are a lower bound for a command that runs a PyTorch model, and one that runs transformers' Whisper.
IMPORT_STATEMENTS = ("import torch", "from transformers import WhisperForConditionalGeneration")


def benchmark_command_transcribe(work_directory, options):
    """Time `asr-ft transcribe` on the first 5 s of --audio, also with --lora_path, beside the imports that it needs."""
    clip_path = work_directory / "clip.wav"
    write_wav(clip_path, read_audio(options.audio, SAMPLE_RATE)[: CLIP_DURATION_S * SAMPLE_RATE])
    command = ["-m", "asr_ft", "transcribe", "--base_model", options.model, "--audio_file", clip_path]
    command += ["--language", options.language]
    arguments_by_name = {"transcribe": command}
    if options.lora_path:
        arguments_by_name["transcribe --lora_path"] = [*command, "--lora_path", options.lora_path]
    arguments_by_name |= {statement: ["-c", statement] for statement in IMPORT_STATEMENTS}
    # This downloads the model, and fills the page cache and the bytecode cache.
    _time_python(command)
    for name, arguments in arguments_by_name.items():
        timings = [_time_python(arguments) for _ in range(1 if options.toy else REPEAT_COUNT)]
        yield {"command": name} | {key: statistics.median(timing[key] for timing in timings) for key in timings[0]}


def benchmark_command_prepare(work_directory, options):
    """Time one step of `asr-ft train recipes=whisper_hotwords` on --train, with an empty and with a full cache."""
    output_directory = work_directory / "prepare-run"
    overrides = [
        "recipes=whisper_hotwords",
        f"model.path={options.model}",
        f"model.language={options.language}",
        f"data.dir={options.train}",
        f"data.cache_dir={work_directory / 'prepare-cache'}",
        "data.holdout=0",
        "trainer.max_steps=1",
        f"output_dir={output_directory}",
    ]
    for name in ("first run", "second run"):
        timing = _time_python(["-m", "asr_ft", "train", *overrides])
        phase_times_s = json.loads((output_directory / "metrics.json").read_bytes())["seconds"]
        shutil.rmtree(output_directory)
        yield {"command": name} | timing | {f"{phase}_seconds": time_s for phase, time_s in phase_times_s.items()}


def _time_python(arguments):
    """Return the wall time and the CPU time of `python *arguments`, whose output is shown only if it fails."""
    start_cpu_s = _get_child_cpu_s()
    start_time = time.perf_counter()
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{result.args} exited with code {result.returncode}:\n{result.stderr}")
    return {"seconds": time.perf_counter() - start_time, "cpu_seconds": _get_child_cpu_s() - start_cpu_s}


def _get_child_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
