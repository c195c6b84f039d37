"""Synthesis and training helpers for the VoxCPM tests."""

from asr_ft.cli import main

TEXT = "the valve 你好"
CPU_OPTIONS = {"precision": "float32", "device": "cpu"}
MAX_SECONDS = 1
INFERENCE_TIMESTEPS = 3


def synthesize_samples(synthesizer, **options):
    return synthesizer.synthesize(
        TEXT, max_seconds=MAX_SECONDS, inference_timesteps=INFERENCE_TIMESTEPS, **options
    ).samples


def run_command(*arguments):
    """Run `asr-ft` in this process. Unlike the `cli` fixture, this is available to module-scoped fixtures."""
    assert main([str(argument) for argument in arguments]) == 0


def build_train_arguments(base_directory, data_path, run_directory):
    return [
        "train",
        "model=voxcpm",
        f"model.path={base_directory}",
        f"data.dir={data_path}",
        f"output_dir={run_directory}",
        "data.holdout=0",
        "model.precision=float32",
        "trainer.logging_steps=1",
        "trainer.warmup_steps=0",
        "trainer.use_cpu=true",
    ]
