"""Compute the loss and the gradients of a tiny model, with the training patches or with upstream code."""

from dataclasses import dataclass, replace

import pytest
import torch

from asr_ft.adapters.lora_config import build_peft_config
from asr_ft.config.compose import compose_config
from asr_ft.config.schema import MemoryConfig
from asr_ft.data.corpus import read_corpus, validate_corpus
from asr_ft.data.feature_cache import FeatureCache
from asr_ft.data.mixture import DatasetMixture
from asr_ft.files import get_cache_directory
from asr_ft.kernels.cross_entropy import IGNORE_INDEX
from asr_ft.models.registry import create_spec
from asr_ft.runtime.device import Placement
from asr_ft.training.dataset import build_dataset
from asr_ft.training.forward import TrainingForward
from asr_ft.training.memory_planner import MemoryPlanner
from asr_ft.training.parameters import prepare_trainable_module
from bench import baseline_vibevoice, baseline_whisper

EXAMPLE_INDICES = (0, 3, 6)
GRADIENT_TOLERANCES = {"cpu": 1e-4, "cuda": 2e-3}
UNLIMITED_BYTES = 1e12


@dataclass(frozen=True)
class StepResult:
    loss: float
    gradients: torch.Tensor
    """The gradients of all trainable parameters, concatenated."""


def assert_loss_and_gradients_close(actual, expected, tolerance=None):
    tolerance = tolerance or GRADIENT_TOLERANCES[expected.gradients.device.type]
    assert actual.loss == pytest.approx(expected.loss, rel=tolerance / 10)
    assert expected.gradients.norm() > 0
    assert (actual.gradients - expected.gradients).norm() / expected.gradients.norm() < tolerance


def use_exact_padding(overrides):
    """Return `overrides` with the padding that upstream uses. Only Whisper has that setting."""
    return [*overrides, "model.padding=exact"] if "model=whisper" in overrides else overrides


class GradientHarness:
    """A loaded model with a nonzero adapter, and a dataset of `corpus_directory` without latent noise."""

    def __init__(self, overrides, corpus_directory, device="cpu", dtype=torch.float32):
        self.config = compose_config([*overrides, f"data.dir={corpus_directory}"])
        self.device = torch.device(device)
        self.spec = create_spec(self.config.model)
        self.model = self.spec.load(Placement(self.device, dtype))
        self.is_vibevoice = self.spec.model_config.family == "vibevoice_asr"
        self.dataset = self._build_dataset()
        torch.manual_seed(0)
        peft_config = build_peft_config(self.spec, self.config.lora) if self.config.lora.enabled else None
        self.module = prepare_trainable_module(self.model, peft_config).train()
        for name, parameter in self.module.named_parameters():
            if "lora_B" in name:
                assert not parameter.any()
                parameter.data.normal_(std=0.05)

    def _build_dataset(self):
        corpus = validate_corpus(read_corpus(self.config.data))
        # The session's tests share this cache, which `isolated_cache` has redirected.
        cache = FeatureCache(get_cache_directory(), self.model.get_extractor_fingerprint())
        mixture = DatasetMixture.from_windows(self.model.create_windows(corpus.train))
        dataset = build_dataset(self.model, mixture, corpus.metadata_by_path, cache, seed=0)
        if self.is_vibevoice:
            return replace(dataset, collator=replace(dataset.collator, noise_std=0.0))
        return dataset

    def create_forward(self, use_cuda_graphs=False, **memory_settings):
        memory_config = MemoryConfig(**memory_settings)
        planner = MemoryPlanner(
            self.spec, memory_config, itemsize=4, can_offload=True, limit_bytes=UNLIMITED_BYTES, device=self.device
        )
        return TrainingForward(self.model, planner, use_cuda_graphs=use_cuda_graphs)

    def get_batch(self, indices=EXAMPLE_INDICES):
        return self.dataset[0, indices].move_to(self.device)

    def compute_loss(self, indices=EXAMPLE_INDICES):
        """Return the summed loss of the examples `indices`. It needs an active TrainingForward."""
        return self.module(batch=self.get_batch(indices))

    def run_backward(self, loss):
        loss.backward()
        gradients = [parameter.grad.flatten() for parameter in self.module.parameters() if parameter.requires_grad]
        self.module.zero_grad()
        return StepResult(loss.item(), torch.cat(gradients))

    def run_optimized(self, indices=EXAMPLE_INDICES, **memory_settings):
        with self.create_forward(**memory_settings):
            return self.run_backward(self.compute_loss(indices))

    def run_upstream(self, indices=EXAMPLE_INDICES):
        """Run the audio files of the examples `indices` through the upstream processor and forward pass."""
        windows = [self.dataset.mixture.windows[index] for index in indices]
        if self.is_vibevoice:
            return self.run_backward(sum(map(self._compute_upstream_vibevoice_loss, windows)))
        batch = self.get_batch(indices)
        # The feature cache stores float16.
        mels = torch.stack([baseline_whisper.compute_log_mel(self.spec.processor, window) for window in windows]).half()
        output = self.module(
            input_features=mels.to(self.device, self.model.module.dtype),
            decoder_input_ids=batch.decoder_input_ids,
            labels=batch.labels,
        )
        return self.run_backward(output.loss * batch.label_count)

    def _compute_upstream_vibevoice_loss(self, window):
        example = baseline_vibevoice.build_batch(self.spec.processor, window)
        inputs = {name: tensor.to(self.device) for name, tensor in example.items()}
        inputs["input_values"] = inputs["input_values"].to(self.model.module.dtype)
        return self.module(**inputs, sample=False).loss * (inputs["labels"] != IGNORE_INDEX).sum()
