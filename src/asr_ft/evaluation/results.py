"""The options of an evaluation, and its result for one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asr_ft.config.schema import DEFAULT_INFERENCE_BATCH_SIZE, Decoding, EvalConfig
from asr_ft.data.recording import Recording
from asr_ft.files import get_cache_directory
from asr_ft.models.tts import Speech
from asr_ft.scoring.scores import Scores

type Datasets = Mapping[str, Sequence[Recording]]
"""Labeled recordings under HELD_OUT and OUT_OF_DOMAIN."""

# The names of the datasets are keys of metrics.json.
HELD_OUT = "eval"
OUT_OF_DOMAIN = "general"


@dataclass(frozen=True)
class EvaluationOptions:
    device: str = "auto"
    normalization: str = "auto"
    batch_size: int = DEFAULT_INFERENCE_BATCH_SIZE
    decoding: Decoding = field(default_factory=Decoding)
    draft_model: str | None = None
    use_context: bool = True
    """Whether the model is prompted with the labels' hotwords. They are scored in either case."""
    judge: str = EvalConfig.judge
    """The ASR model that transcribes synthesized speech."""
    judge_options: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments of the Transcriber that loads the `judge` model."""
    loss_weights: Mapping[str, float] | None = None
    """If set, a TTS model's loss on the held-out set is computed with these weights for its terms."""
    cache_directory: Path = field(default_factory=get_cache_directory)
    """The directory of the feature cache and of the base model's cached outputs."""


@dataclass(frozen=True)
class ModelEvaluation:
    scores_by_dataset: Mapping[str, Scores] = field(default_factory=dict)
    speech_samples: Sequence[Speech] = ()
    """A TTS model's output for the first held-out recordings."""
    loss: float | None = None
    """A TTS model's held-out loss. Unlike an error rate, it measures similarity to the recorded voice."""
