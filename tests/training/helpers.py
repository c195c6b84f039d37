"""Overrides for short training runs, and readers of a run directory."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file

SHORT_RUN = ["trainer.num_train_epochs=2", "trainer.logging_steps=1", "trainer.warmup_steps=0"]
DETERMINISTIC_RUN = [*SHORT_RUN, "model.precision=float32", "trainer.use_cpu=true"]


@dataclass(frozen=True)
class CompletedRun:
    directory: Path
    output: str
    """The standard output of `asr-ft train`."""


def build_whisper_overrides(model_path):
    return ["model=whisper", f"model.path={model_path}", "model.language=en"]


def load_metrics(run_directory):
    return json.loads((run_directory / "metrics.json").read_bytes())


def load_history_values(run_directory, name="loss"):
    return [entry[name] for entry in load_metrics(run_directory)["history"] if name in entry]


def load_stored_config(run_directory):
    return yaml.safe_load((run_directory / "config.yaml").read_bytes())


def load_adapter_config(run_directory):
    return json.loads((run_directory / "adapter_config.json").read_bytes())


def load_weights(directory):
    """Return the adapter's or the full model's tensors in `directory`."""
    (path,) = directory.glob("*model.safetensors")
    return load_file(path)


def read_training_log(run_directory):
    return (run_directory / "train.log").read_text(encoding="utf-8")


def get_adapter_mtime(run_directory):
    return (run_directory / "adapter_model.safetensors").stat().st_mtime_ns


def assert_weights_equal(actual_directory, expected_directory):
    torch.testing.assert_close(load_weights(actual_directory), load_weights(expected_directory), rtol=0, atol=0)


def find_files_containing(directory, content):
    return [path for path in directory.rglob("*") if path.is_file() and content in path.read_bytes()]


def write_manifest(path, audio_directory, indices):
    """Write a manifest with one row for each of the files `audio_directory`/INDEX.wav, and return `path`."""
    rows = [{"audio_path": str(audio_directory / f"{index}.wav"), "text": "the valve ships"} for index in indices]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path
