"""Add the adapter to a loaded model, train it, and save it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import peft
import torch
from transformers import set_seed
from transformers.trainer_utils import TrainOutput

from asr_ft.config.schema import RunConfig
from asr_ft.data.recording import Recording
from asr_ft.evaluation.evaluators import create_evaluator
from asr_ft.models.base import AnyModel, ModelSpec
from asr_ft.models.protocols import SupportsStaticShapes
from asr_ft.runtime import distributed
from asr_ft.runtime.compat import get_resumed_step
from asr_ft.runtime.device import GB, Placement
from asr_ft.training.arguments import TrainingSetup, derive_trainer_arguments
from asr_ft.training.dataloader import BatchLoader
from asr_ft.training.forward import TrainingForward
from asr_ft.training.memory_budget import calibrate_memory_plan
from asr_ft.training.memory_planner import MemoryPlanner
from asr_ft.training.parameters import count_trainable_parameters, prepare_trainable_module, scale_lora_weights
from asr_ft.training.run_directory import RunDirectory
from asr_ft.training.tracking import ExperimentTracker
from asr_ft.training.trainer import PeriodicEvaluation, SpeechTrainer
from asr_ft.training.validation import GenerationEvaluator, build_evaluation_options

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingJob:
    """The settings of a run that are resolved before its weights load."""

    config: RunConfig
    setup: TrainingSetup
    spec: ModelSpec
    peft_config: peft.PeftConfig | None
    """The adapter config, or None for full fine-tuning."""
    planner: MemoryPlanner
    placement: Placement


def fit_model(
    job: TrainingJob,
    model: AnyModel,
    train_loader: BatchLoader,
    eval_loader: BatchLoader | None,
    validation_subset: Sequence[Recording],
    tracker: ExperimentTracker,
    run_directory: RunDirectory,
) -> dict[str, Any]:
    """Train `model` in place, save the result to `run_directory`, and return the training entries of metrics.json."""
    config = job.config
    args = derive_trainer_arguments(job.setup.args, model, run_directory.path)
    set_seed(args.seed)
    module = prepare_trainable_module(model, job.peft_config)
    trainable_count = count_trainable_parameters(module)
    example_count = len(train_loader.dataset)
    log.info(
        "Training %s parameters on %d examples. Run directory: %s",
        f"{trainable_count:,}",
        example_count,
        run_directory.path,
    )

    forward = TrainingForward(model, job.planner, args.label_smoothing_factor, _can_use_cuda_graphs(job), config.loss)
    with forward, ExitStack() as stack:
        largest_batch = train_loader.get_largest_batch()
        log.info("Memory plan: %s", job.planner.format_plan(largest_batch.sequence_lengths))
        if args.device.type == "cuda" and not args.fsdp:
            distributed.run_and_all_gather(lambda: calibrate_memory_plan(forward, module, largest_batch, job.setup))
        stack.enter_context(closing(train_loader))

        evaluation = None
        if eval_loader is not None:
            stack.enter_context(closing(eval_loader))
            evaluation = _create_periodic_evaluation(job, forward, eval_loader, validation_subset, tracker)
        save_config = None
        if job.peft_config is None:
            save_config = partial(job.spec.save_config_and_processor, layout=job.spec.export_formats[0])
        trainer = SpeechTrainer(module, args, forward, train_loader, evaluation, tracker.callbacks, save_config)

        if run_directory.resume_from:
            log.info("Resuming from %s", run_directory.resume_from)
        train_output = trainer.train(str(run_directory.resume_from) if run_directory.resume_from else None)
        scale_lora_weights(module, config.lora.final_scale)
        trainer.save_model(args.output_dir)
        trainer.accelerator.free_memory()
    return _collect_metrics(trainer, train_output, trainable_count)


def _create_periodic_evaluation(
    job: TrainingJob,
    forward: TrainingForward,
    eval_loader: BatchLoader,
    validation_subset: Sequence[Recording],
    tracker: ExperimentTracker,
) -> PeriodicEvaluation:
    generation_evaluator = None
    # FSDP needs every rank in each decoding step, but the ranks' transcripts differ in length.
    if not job.setup.args.fsdp:
        evaluator = create_evaluator(job.spec, build_evaluation_options(job.config, job.setup))
        generation_evaluator = GenerationEvaluator(forward, evaluator, validation_subset, tracker)
    return PeriodicEvaluation(eval_loader, generation_evaluator, job.setup.objective, job.config.eval.patience)


def _collect_metrics(trainer: SpeechTrainer, train_output: TrainOutput, trainable_count: int) -> dict[str, Any]:
    history = [entry for entry in trainer.state.log_history if "train_loss" not in entry]
    metrics = {"steps": train_output.global_step}
    if trainer.args.load_best_model_at_end and trainer.state.best_global_step:
        metrics["best_step"] = trainer.state.best_global_step
    metrics["train_loss"] = _compute_mean_loss(history, get_resumed_step(trainer), train_output)
    metrics["trainable_parameters"] = trainable_count
    metrics["audio_seconds"] = trainer.train_dataset.compute_epoch_duration_s(0)
    if trainer.args.device.type == "cuda":
        metrics["peak_gpu_gb"] = torch.cuda.max_memory_reserved(trainer.args.device) / GB
    metrics["history"] = history
    return metrics


def _compute_mean_loss(history: Sequence[Mapping[str, float]], resumed_step: int, train_output: TrainOutput) -> float:
    """Return the mean loss of all steps: from `history` up to `resumed_step`, and from `train_output` after it."""
    interval_loss_sums = []
    logged_step = 0.0
    for entry in history:
        if "loss" in entry and entry["step"] <= resumed_step:
            interval_loss_sums.append(entry["loss"] * (entry["step"] - logged_step))
            logged_step = entry["step"]
    new_step_count = train_output.global_step - resumed_step
    loss_sum = sum(interval_loss_sums) + train_output.training_loss * new_step_count
    return loss_sum / max(logged_step + new_step_count, 1)


def _can_use_cuda_graphs(job: TrainingJob) -> bool:
    """Return whether the steps of `job` can be captured, which needs static shapes and fused LoRA layers."""
    setup = job.setup
    if setup.args.device.type != "cuda" or not isinstance(job.spec, SupportsStaticShapes):
        return False
    # Autocast may scale the loss. FSDP gathers the weights at each step, and 4-bit layers dequantize them.
    if setup.uses_autocast or setup.args.fsdp or job.placement.load_in_4bit:
        return False
    return isinstance(job.peft_config, peft.LoraConfig) and not job.peft_config.use_dora
