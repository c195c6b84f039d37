"""Log samples and final scores to Weights & Biases (W&B) and TensorBoard. The Trainer logs the training curves."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainingArguments
from transformers.integrations import TensorBoardCallback

from asr_ft.config.schema import RunConfig
from asr_ft.config.serialization import format_config_yaml, serialize_config
from asr_ft.errors import UserError
from asr_ft.evaluation.comparison import TUNED, Comparison
from asr_ft.evaluation.results import HELD_OUT, ModelEvaluation
from asr_ft.models.tts import Speech
from asr_ft.scoring.matching import get_display_name
from asr_ft.scoring.scores import Scores

TRANSCRIPT_SAMPLE_COUNT = 8
MAX_TRANSCRIPT_LENGTH = 2000
# Users' dashboards refer to these released names of the reference and hypothesis columns.
_TRANSCRIPT_COLUMNS = ("recording", "said", "heard")


class ExperimentTracker(ExitStack):
    """The trackers of one run. They stay open after training, so that the final scores join the same experiment."""

    def __init__(self) -> None:
        super().__init__()
        self.callbacks: list[TrainerCallback] = []
        self._wandb_run: Any = None
        self._tensorboard_writer: Any = None

    def start_trackers(self, config: RunConfig, args: TrainingArguments, run_directory: Path, is_resumed: bool) -> None:
        """On rank 0, start the trackers in `args.report_to`. If `is_resumed`, continue the directory's W&B run."""
        if args.process_index != 0:
            return
        if "wandb" in args.report_to:
            run_id = _find_wandb_run_id(run_directory) if is_resumed else None
            run_name = args.run_name or run_directory.name
            self._wandb_run = self.enter_context(_start_wandb_run(config, run_name, run_directory, run_id))
        if "tensorboard" in args.report_to:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard_writer = self.enter_context(SummaryWriter(run_directory / "tensorboard"))
            self._tensorboard_writer.add_text("config", _format_code_block(format_config_yaml(config)))
            self.callbacks.append(TensorBoardCallback(self._tensorboard_writer))

    @property
    def is_enabled(self) -> bool:
        return bool(self._wandb_run or self._tensorboard_writer)

    def log_evaluation_samples(self, evaluation: ModelEvaluation, step: int) -> None:
        """Log the synthesized speech and the held-out transcripts that `evaluation` has."""
        if evaluation.speech_samples:
            self._log_audio_samples(evaluation.speech_samples, step)
        if HELD_OUT in evaluation.scores_by_dataset:
            self._log_transcripts(evaluation.scores_by_dataset[HELD_OUT], step)

    def log_final_metrics(self, comparison: Comparison, step: int) -> None:
        """Log each model's held-out error rates, and samples of the tuned model."""
        scores_by_model = comparison.get_scores(HELD_OUT)
        if not scores_by_model:
            return
        self.log_evaluation_samples(comparison.evaluations[TUNED], step)
        rates = {
            f"{model_name}/{metric}": rate
            for model_name, scores in scores_by_model.items()
            for metric, rate in scores.get_rates().items()
        }
        if self._wandb_run:
            primary_rate = rates[f"{TUNED}/{scores_by_model[TUNED].primary_metric}"]
            self._wandb_run.summary.update(rates | {"tuned/headline": primary_rate})
        if self._tensorboard_writer:
            for name, rate in rates.items():
                self._tensorboard_writer.add_scalar(name, rate, step)

    def _log_audio_samples(self, speech_samples: Sequence[Speech], step: int) -> None:
        if self._tensorboard_writer:
            for index, speech in enumerate(speech_samples):
                waveform = speech.samples.clip(-1, 1)
                self._tensorboard_writer.add_audio(f"speech/{index}", waveform, step, speech.sample_rate)
        if self._wandb_run:
            import wandb

            clips = [wandb.Audio(speech.samples, speech.sample_rate) for speech in speech_samples]
            self._wandb_run.log({"speech": clips, "train/global_step": step})

    def _log_transcripts(self, scores: Scores, step: int) -> None:
        stride = max(1, len(scores.pairs) // TRANSCRIPT_SAMPLE_COUNT)
        rows = [
            [
                get_display_name(pair.reference),
                pair.reference.text[:MAX_TRANSCRIPT_LENGTH],
                pair.hypothesis.text[:MAX_TRANSCRIPT_LENGTH],
            ]
            for pair in scores.pairs[::stride][:TRANSCRIPT_SAMPLE_COUNT]
        ]
        if self._wandb_run:
            import wandb

            self._wandb_run.log({"samples": wandb.Table(list(_TRANSCRIPT_COLUMNS), rows), "train/global_step": step})
        if self._tensorboard_writer:
            blocks = [
                f"{name}\nreference   {reference}\nhypothesis  {hypothesis}" for name, reference, hypothesis in rows
            ]
            self._tensorboard_writer.add_text("samples", _format_code_block("\n\n".join(blocks)), step)


def _find_wandb_run_id(run_directory: Path) -> str | None:
    """Return the run ID of the latest launch, which W&B stores in `wandb/[offline-]run-DATE_TIME-ID/`."""
    launch_names = sorted(path.name.partition("run-")[2] for path in run_directory.glob("wandb/*run-*-*"))
    return launch_names[-1].partition("-")[2] if launch_names else None


def _start_wandb_run(config: RunConfig, name: str, run_directory: Path, run_id: str | None) -> Any:
    import wandb

    try:
        return wandb.init(
            project=os.environ.get("WANDB_PROJECT", "asr_ft"),
            name=name,
            dir=run_directory,
            id=run_id,
            resume="allow" if run_id else None,
            config=serialize_config(config),
            allow_val_change=True,
            # The metadata includes the command line, which may contain a token.
            settings=wandb.Settings(x_disable_meta=True),
        )
    except wandb.Error as error:
        raise UserError(
            f"trainer.report_to=wandb: W&B did not start ({str(error).splitlines()[0].rstrip('.')}). "
            "Run `wandb login` or set WANDB_API_KEY, or set WANDB_MODE=offline to log locally."
        ) from error


def _format_code_block(text: str) -> str:
    """Indent `text` as a code block, because TensorBoard renders text as Markdown."""
    return "".join(f"    {line}\n" for line in text.splitlines())
