"""Run the jobs of a launch sequentially: a single job, or all jobs of a sweep."""

import gc
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from asr_ft.config.compose import SweepJob
from asr_ft.config.schema import RunConfig
from asr_ft.config.serialization import serialize_config
from asr_ft.runtime import distributed
from asr_ft.training.arguments import build_training_setup
from asr_ft.training.run import RunResult, prepare_model, run_training
from asr_ft.training.run_directory import resolve_sweep_directory
from asr_ft.training.run_identity import RunIdentity

MAX_DIRECTORY_NAME_LENGTH = 80


def run_jobs(jobs: Sequence[SweepJob]) -> Iterator[RunResult]:
    """Yield the result of each of `jobs`.

    The first failure ends the launch. Under torchrun, continuing would pair the collectives of different jobs.
    """
    configs = _prepare_sweep(jobs) if len(jobs) > 1 else [job.config for job in jobs]
    for config in configs:
        yield run_training(config, is_sweep_job=len(jobs) > 1)
        gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()


def _prepare_sweep(jobs: Sequence[SweepJob]) -> list[RunConfig]:
    """Validate all `jobs` before the first starts, and return their configs with a separate `output_dir` for each."""
    setups = [build_training_setup(job.config) for job in jobs]
    for job, setup in zip(jobs, setups, strict=True):
        prepare_model(job.config, setup)
    names = [_format_job_directory_name(index, job) for index, job in enumerate(jobs)]
    first_config = jobs[0].config
    first_identity = RunIdentity(serialize_config(first_config), has_objective=bool(setups[0].objective))
    sweep_directory = first_config.output_dir or distributed.run_on_rank_zero(
        lambda: resolve_sweep_directory(first_identity, names[0])
    )
    return [
        replace(job.config, output_dir=str(Path(job.config.output_dir or sweep_directory) / name))
        for job, name in zip(jobs, names, strict=True)
    ]


def _format_job_directory_name(index: int, job: SweepJob) -> str:
    name = "-".join([str(index), *job.sweep_overrides])
    return re.sub(r"[^\w.=-]+", "_", name)[:MAX_DIRECTORY_NAME_LENGTH]
