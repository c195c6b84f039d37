"""The Trainer subclass that trains every model family, on any number of ranks."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainerControl, TrainingArguments

from asr_ft.errors import UserError
from asr_ft.models.batch import Batch
from asr_ft.progress import Progress, report_progress
from asr_ft.runtime import distributed
from asr_ft.scoring.metrics import compute_objective
from asr_ft.training.arguments import OBJECTIVE_METRIC
from asr_ft.training.checkpointing import SignalRecorder, fsync_directory, stage_model_files, translate_write_errors
from asr_ft.training.dataloader import BatchLoader
from asr_ft.training.forward import TrainingForward
from asr_ft.training.run_directory import STATE_FILE
from asr_ft.training.validation import GenerationEvaluator, is_patience_exhausted

log = logging.getLogger(__name__)

DIVERGENCE_HINT = "Lower trainer.learning_rate, or try model.precision=float32."
# By shell convention, a process that a signal terminates exits with this offset plus the signal's number.
SIGNAL_EXIT_CODE_OFFSET = 128
_LOGGED_METRICS = (
    "loss",
    "loss/diff",
    "loss/stop",
    "learning_rate",
    "eval_loss",
    "eval_mer",
    "eval_wer",
    f"eval_{OBJECTIVE_METRIC}",
)


@dataclass(frozen=True)
class PeriodicEvaluation:
    """The data, metrics and early stopping rule of the evaluations during training."""

    loader: BatchLoader
    generation_evaluator: GenerationEvaluator | None
    objective: Mapping[str, float]
    early_stopping_patience: int | None


@dataclass
class _LossAccumulator:
    """Sums named losses on the device, so that adding a batch needs no synchronization."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    label_count: int = 0

    def add_batch(self, losses: Mapping[str, Tensor], label_count: int) -> None:
        for name, loss in losses.items():
            self.sums[name] = self.sums[name] + loss if name in self.sums else loss
        self.label_count += label_count

    def reduce_means(self, accelerator: Accelerator) -> dict[str, float]:
        """Return the mean of each loss per label, over all ranks."""
        local_count = torch.tensor(self.label_count, device=accelerator.device)
        local_sums = torch.stack([tensor.float() for tensor in (*self.sums.values(), local_count)])
        *loss_sums, label_count = accelerator.reduce(local_sums).tolist()
        return {name: loss_sum / label_count for name, loss_sum in zip(self.sums, loss_sums, strict=True)}


class SpeechTrainer(Trainer):
    """Trains `module` inside the context `forward`, with atomic checkpoints and a checkpoint on SIGINT or SIGTERM.

    The private methods that it overrides are listed in `compat.OVERRIDDEN_TRAINER_METHODS`.
    """

    control: TrainerControl

    def __init__(
        self,
        module: nn.Module,
        args: TrainingArguments,
        forward: TrainingForward,
        train_loader: BatchLoader,
        evaluation: PeriodicEvaluation | None,
        callbacks: list[TrainerCallback],
        save_config_and_processor: Callable[[Path], None] | None,
    ) -> None:
        """`save_config_and_processor` writes the files that a fully fine-tuned model needs besides its weights."""
        eval_dataset = evaluation.loader.dataset if evaluation else None
        super().__init__(
            module, args, train_dataset=train_loader.dataset, eval_dataset=eval_dataset, callbacks=callbacks
        )
        self._forward = forward
        self._train_loader = train_loader
        self._evaluation = evaluation
        self._save_config_and_processor = save_config_and_processor
        self._signal_recorder = SignalRecorder()
        self._loss_accumulator = _LossAccumulator()
        self._is_in_training_mode = False
        self._last_saved_step: int | None = None
        self._last_completed_step: int | None = None
        # These callbacks print to standard output, which is reserved for results.
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)

    def train(self, resume_from_checkpoint: str | None = None) -> Any:
        show_bar = not self.args.disable_tqdm and self.is_world_process_zero()
        with (
            self._signal_recorder.intercept_signals(),
            report_progress("Training", unit="steps", show_bar=show_bar) as progress,
        ):
            self.add_callback(ProgressLogger(progress))
            return super().train(resume_from_checkpoint)

    def get_train_dataloader(self) -> BatchLoader:
        return self._train_loader

    def get_resumed_dataloader(self, dataloader: BatchLoader, num_batches: int) -> BatchLoader:
        dataloader.skip_batches(num_batches)
        return dataloader

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """Skip the epoch if the run was killed after early stopping had triggered, and then resumed."""
        if self._should_stop_early():
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def _should_stop_early(self) -> bool:
        if self._evaluation is None or not self._evaluation.early_stopping_patience:
            return False
        return is_patience_exhausted(self.state.log_history, self._evaluation.early_stopping_patience)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> Tensor | int:
        """Return the label count of one optimizer step, over gradient accumulation and all ranks."""
        label_count = sum(batch.label_count for batch in batch_samples)
        if self.args.world_size == 1:
            return label_count
        return self.accelerator.reduce(torch.tensor(label_count, device=device))

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | int) -> Tensor:
        # `train()` traverses all modules, which would double the duration of a short step.
        if not self._is_in_training_mode:
            model.train()
            self._is_in_training_mode = True
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        # DDP averages the ranks' gradients, so the factor `world_size` turns that mean into their sum.
        loss = model(batch=inputs.move_to(self.args.device)) * (self.args.world_size / num_items_in_batch)
        self.accelerator.backward(loss)
        if loss_terms := self._get_loss_terms():
            self._loss_accumulator.add_batch(loss_terms, inputs.label_count)
        return loss.detach()

    def _get_loss_terms(self) -> dict[str, Tensor]:
        return {f"loss/{name}": term for name, term in self._forward.loss_terms.items()}

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        if self.is_fsdp_enabled:
            return super()._clip_grad_norm(model)
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        return self.accelerator.clip_grad_norm_(parameters, self.args.max_grad_norm)

    def _track_num_input_tokens(self, inputs: Batch) -> None:
        super()._track_num_input_tokens(inputs.get_tensors())

    def floating_point_ops(self, inputs: Batch) -> int:
        # The Trainer's estimate is wrong for these models, and traverses all parameters at every step.
        return 0

    @torch.no_grad()
    def evaluate(self, **_: Any) -> dict[str, float]:
        """Return the validation subset's mean loss per label, and the error rates of its generated transcripts."""
        evaluation = self._evaluation
        assert evaluation is not None
        self.model.eval()
        self._is_in_training_mode = False
        accumulator = _LossAccumulator()
        for batch in evaluation.loader:
            loss = self.model(batch=batch.move_to(self.args.device))
            accumulator.add_batch({"loss": loss} | self._get_loss_terms(), batch.label_count)
        unprefixed_metrics = accumulator.reduce_means(self.accelerator)
        if evaluation.generation_evaluator:
            with self.accelerator.autocast():
                unprefixed_metrics |= evaluation.generation_evaluator(self.state.global_step)
        if evaluation.objective:
            unprefixed_metrics[OBJECTIVE_METRIC] = compute_objective(evaluation.objective, unprefixed_metrics)
        metrics = {f"eval_{name}": value for name, value in unprefixed_metrics.items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        if self._should_stop_early():
            log.info("Stopping early: no improvement in %d evaluations.", evaluation.early_stopping_patience)
            self.control.should_training_stop = True
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if not math.isfinite(logs.get("loss", 0)):
            raise UserError(f"The loss is {logs['loss']} at step {self.state.global_step}. {DIVERGENCE_HINT}")
        entry = dict(logs)
        if "loss" in logs and self._loss_accumulator.sums:
            entry |= self._loss_accumulator.reduce_means(self.accelerator)
            self._loss_accumulator = _LossAccumulator()
        if start_time is not None:
            entry["seconds"] = round(time.time() - start_time, 3)
        super().log(entry, start_time)

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, model: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        """Extend the Trainer's hook after each step: if a termination signal has arrived, save and exit."""
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, *args, **kwargs)
        step = self.state.global_step
        # The hook runs a second time after the last step of an epoch. Exiting earlier would skip its evaluation.
        is_epoch_end_pending = float(self.state.epoch).is_integer() and step != self._last_completed_step
        self._last_completed_step = step
        if is_epoch_end_pending or self.control.should_training_stop:
            return
        if signal_number := self._gather_signal_number():
            if step != self._last_saved_step:
                self._save_checkpoint(model, None)
            log.warning("Stopped after saving step %d. The same command resumes from that checkpoint.", step)
            raise SystemExit(SIGNAL_EXIT_CODE_OFFSET + signal_number)

    def _gather_signal_number(self) -> int:
        """Return the highest signal number that any rank has received, or 0."""
        signal_number = self._signal_recorder.signal_number
        if self.args.world_size == 1:
            return signal_number
        return int(self.accelerator.gather(torch.tensor([signal_number], device=self.args.device)).max())

    def _save_checkpoint(self, model: nn.Module, trial: None) -> None:
        directory = Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"
        # An existing checkpoint must count as incomplete while it is overwritten.
        distributed.run_on_rank_zero(lambda: (directory / STATE_FILE).unlink(missing_ok=True))
        with translate_write_errors(directory):
            super()._save_checkpoint(model, trial)
        self._last_saved_step = self.state.global_step

    def _save_rng_state(self, output_dir: str) -> None:
        """Also flush all files of the checkpoint. The Trainer next writes STATE_FILE, which marks it as complete."""
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()
        fsync_directory(Path(output_dir))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        weights = [parameter.detach() for parameter in self.model.parameters() if parameter.requires_grad]
        if not nn.utils.get_total_norm(weights).isfinite():
            raise UserError(
                f"The weights are not finite at step {self.state.global_step}, and were not saved. {DIVERGENCE_HINT}"
            )
        with translate_write_errors(Path(output_dir or self.args.output_dir)):
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str, state_dict: dict[str, Tensor] | None = None) -> None:
        """Save the model atomically. The Trainer's version also pickles its arguments, including any hub token."""
        if not self.args.should_save:
            return
        with stage_model_files(Path(output_dir)) as staging_directory:
            if self._save_config_and_processor:
                self._save_config_and_processor(staging_directory)
            # The Trainer resumes a full model by its in-memory keys, and silently skips keys in the original format.
            self.model.save_pretrained(str(staging_directory), state_dict=state_dict, save_original_format=False)


class ProgressLogger(TrainerCallback):
    """Reports the completed steps to `progress`, and logs the main metrics."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A resumed state has the logging, evaluation and saving intervals of its checkpoint.
        state.compute_steps(args, state.max_steps)
        self.progress.restart(state.max_steps, completed=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.progress.advance()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        summary = ", ".join(f"{name} {logs[name]:.4g}" for name in _LOGGED_METRICS if name in logs)
        if summary:
            log.info("step %d/%d, epoch %.2f: %s", state.global_step, state.max_steps, state.epoch, summary)
