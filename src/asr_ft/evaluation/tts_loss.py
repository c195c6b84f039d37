"""The held-out loss of a TTS model."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from asr_ft.data.audio_loader import load_waveforms
from asr_ft.data.feature_cache import FeatureCache, Features
from asr_ft.data.fingerprints import Json
from asr_ft.data.recording import Recording, include_voice_prompts
from asr_ft.evaluation.lazy_model import LazyModel
from asr_ft.evaluation.output_cache import Output, OutputJob, compute_audio_keys
from asr_ft.inference.synthesizer import Synthesizer
from asr_ft.models.base import sum_weighted_losses
from asr_ft.models.batch import TrainingSample
from asr_ft.models.tts import AnyTTSModel


def compute_mean_loss(
    lazy_model: LazyModel[Synthesizer],
    recordings: Sequence[Recording],
    loss_weights: Mapping[str, float],
    feature_cache_directory: Path,
    output_cache_directory: Path | None,
) -> float:
    """Return the loss per label on `recordings`. Their text seeds the diffusion noise, which all models share."""
    audio_keys = compute_audio_keys(include_voice_prompts(recordings))

    def compute_outputs(shard: Sequence[Recording]) -> list[Output]:
        model = lazy_model.manager.model
        feature_cache = FeatureCache(feature_cache_directory, model.get_extractor_fingerprint())
        load_features = partial(_load_features, model, feature_cache, audio_keys)
        outputs = []
        with model.patch_training_kernels():
            for recording in shard:
                rng = np.random.default_rng(list(recording.text.encode()))
                prompt_features = load_features(recording.voice_prompt) if recording.voice_prompt else None
                sample = TrainingSample(recording, load_features(recording), rng, prompt_features)
                outputs.append(_compute_summed_loss(model, sample, loss_weights))
        return outputs

    def serialize_inputs() -> list[Json]:
        return [
            [recording.text, dict(loss_weights), [audio_keys[audio] for audio in include_voice_prompts([recording])]]
            for recording in recordings
        ]

    job = OutputJob("losses", recordings, [lazy_model], compute_outputs, serialize_inputs)
    outputs = job.run(output_cache_directory)
    return sum(output["loss"] for output in outputs) / sum(output["label_count"] for output in outputs)


def _load_features(
    model: AnyTTSModel, feature_cache: FeatureCache, audio_keys: Mapping[Recording, str], recording: Recording
) -> Features:
    key = audio_keys[recording]
    if key in feature_cache:
        return feature_cache.read(key)
    (features,) = model.extract_features(list(load_waveforms([recording], model.spec.sample_rate)))
    feature_cache.write(key, features)
    return features


@torch.no_grad()
def _compute_summed_loss(model: AnyTTSModel, sample: TrainingSample, loss_weights: Mapping[str, float]) -> Output:
    """Return the weighted loss of `sample` summed over its labels, and the number of labels."""
    batch = model.spec.collator([sample])
    losses = model.compute_losses(batch.move_to(model.placement.device))
    return {"loss": float(sum_weighted_losses(losses, loss_weights)), "label_count": batch.label_count}
