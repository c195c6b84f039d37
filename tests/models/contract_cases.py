"""For each family, the same computations through asr_ft and through the upstream library, which loads separately."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoProcessor

from asr_ft import Recording, Segment, Synthesizer
from asr_ft.audio.decode import read_audio
from asr_ft.config.schema import ModelConfig
from asr_ft.kernels.cross_entropy import IGNORE_INDEX
from asr_ft.models.batch import TrainingSample
from asr_ft.models.checkpoint import PretrainedFiles
from asr_ft.models.registry import create_spec
from asr_ft.models.whisper.cached_decoder import CachedDecoder, RowInput
from asr_ft.runtime.device import Placement, is_package_available
from bench import baseline_voxcpm
from tests.models import granite_speech
from tests.models.voxcpm import helpers as voxcpm_helpers
from tests.models.voxcpm.test_voxcpm_modeling import run_packed_step, run_upstream_step
from tests.support.generation import GREEDY, EndlessRequest, compute_forced_logits

PLACEMENT = Placement(torch.device("cpu"), torch.float32)
DECODE_STEP_COUNT = 4


@dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]
    gradients: dict[str, torch.Tensor]

    @classmethod
    def from_module(cls, module, losses, frozen_modules=()):
        """Take the gradients of the trainable parameters from `module`, and reset them."""
        gradients = {
            name: parameter.grad
            for name, parameter in module.named_parameters()
            if parameter.grad is not None and not name.startswith(frozen_modules)
        }
        module.zero_grad()
        return cls(losses, gradients)


def create_recordings(corpus):
    """Return recordings that differ in duration, context length and label length."""
    labels = [
        (1.0, "the valve ships on friday", ("Quillon", "Marrowgate")),
        (2.3, "we can close that item after review", ()),
    ]
    return [
        Recording(
            Path(corpus) / f"{2 * index}.wav",
            (Segment(text, 0.0, duration_s, 0),),
            context=context,
            duration_s=duration_s,
            language="en",
        )
        for index, (duration_s, text, context) in enumerate(labels)
    ]


class ContractCase(ABC):
    """A tiny model of one family. Its constructor takes the `request` fixture and the recordings to compute on."""

    @abstractmethod
    def run_step(self):
        """Return the StepResult of one training batch of all recordings."""

    @abstractmethod
    def run_upstream_step(self): ...

    @abstractmethod
    def compute_cached_outputs(self):
        """Return what prefill and decode steps over the KV cache produce: logits, or audio for a TTS family."""

    @abstractmethod
    def compute_upstream_outputs(self): ...


class ASRCase(ContractCase):
    """Upstream processes one unpadded sequence at a time, from its waveform and without a KV cache."""

    def __init__(self, spec, recordings):
        self.spec = spec
        self.recordings = recordings
        self.model = spec.load(PLACEMENT)
        self.model.module.requires_grad_()
        self.upstream_module = spec.module_class.from_pretrained(spec.files.directory, attn_implementation="eager")
        self.waveforms = [read_audio(recording.audio_path, spec.sample_rate) for recording in recordings]
        self.features = self.model.extract_features(self.waveforms)

    @abstractmethod
    def get_token_ids(self, index):
        """Return the prompt IDs and the target IDs of recording `index`."""

    @abstractmethod
    def compute_upstream_logits(self, input_ids, waveform):
        """Return the logits of `upstream_module` for `input_ids`, of shape [1, positions]."""

    def collate_batch(self):
        samples = [
            TrainingSample(recording, features, np.random.default_rng(index))
            for index, (recording, features) in enumerate(zip(self.recordings, self.features, strict=True))
        ]
        return self.spec.collator(samples)

    def run_step(self):
        with self.model.patch_training_kernels():
            loss = self.model.compute_losses(self.collate_batch())["text"]
            loss.backward()
        return StepResult.from_module(self.model.module, {"text": loss.item()}, self.spec.frozen_modules)

    def run_upstream_step(self):
        loss = 0
        for index in range(len(self.recordings)):
            _, target_ids = self.get_token_ids(index)
            loss += F.cross_entropy(self._compute_target_logits(index), torch.tensor(target_ids), reduction="sum")
        loss.backward()
        return StepResult.from_module(self.upstream_module, {"text": loss.item()}, self.spec.frozen_modules)

    @torch.no_grad()
    def compute_upstream_outputs(self):
        indices = range(len(self.recordings))
        return torch.stack([self._compute_target_logits(index)[: 1 + DECODE_STEP_COUNT] for index in indices])

    def _compute_target_logits(self, index):
        prompt_ids, target_ids = self.get_token_ids(index)
        input_ids = torch.tensor([prompt_ids + target_ids[:-1]])
        return self.compute_upstream_logits(input_ids, self.waveforms[index])[0, -len(target_ids) :]


class SpeechLLMCase(ASRCase):
    def get_token_ids(self, index):
        recording = self.recordings[index]
        prompt_ids = self.spec.prompt_builder.encode_prompt(len(self.waveforms[index]), recording.context)
        return prompt_ids, self.spec.prompt_builder.encode_target(recording)

    @torch.no_grad()
    def compute_cached_outputs(self, attn_implementation="auto"):
        prompts, targets = zip(*map(self.get_token_ids, range(len(self.recordings))), strict=True)
        model_config = replace(self.model.model_config, attn_implementation=attn_implementation)
        runner = self.model.with_module(self.model.module, model_config).create_runner()
        requests = [EndlessRequest(runner, GREEDY, *inputs) for inputs in zip(self.waveforms, prompts, strict=True)]
        return compute_forced_logits(runner, requests, [target_ids[:DECODE_STEP_COUNT] for target_ids in targets])


class VibeVoiceCase(SpeechLLMCase):
    def __init__(self, request, recordings):
        directory = request.getfixturevalue("vibevoice")
        spec = create_spec(ModelConfig(path=str(directory)))
        spec.collator = replace(spec.collator, noise_std=0.0)
        self.processor = AutoProcessor.from_pretrained(directory)
        super().__init__(spec, recordings)

    def compute_upstream_logits(self, input_ids, waveform):
        inputs = self.processor.apply_transcription_request(waveform)
        audio_inputs = {"input_values": inputs.input_values, "padding_mask": inputs.padding_mask}
        return self.upstream_module(input_ids=input_ids, **audio_inputs, sample=False, use_cache=False).logits


class GraniteCase(SpeechLLMCase):
    def __init__(self, request, recordings):
        directory = request.getfixturevalue("tmp_path_factory").mktemp("granite")
        granite_speech.write_model(directory)
        spec = granite_speech.GraniteSpec(PretrainedFiles(str(directory)), ModelConfig(path=str(directory)))
        super().__init__(spec, recordings)

    def compute_upstream_logits(self, input_ids, waveform):
        input_features = granite_speech.split_into_frames(waveform)
        return self.upstream_module(input_ids=input_ids, input_features=input_features, use_cache=False).logits


class WhisperCase(ASRCase):
    def __init__(self, request, recordings):
        directory = request.getfixturevalue("whisper")
        self.processor = AutoProcessor.from_pretrained(directory)
        super().__init__(create_spec(ModelConfig(path=str(directory), padding="exact")), recordings)

    @cached_property
    def batch(self):
        return self.collate_batch()

    def get_token_ids(self, index):
        """The collator samples whether a sequence has timestamps, so the IDs are read from its batch."""
        labels = self.batch.labels[index]
        label_indices = (labels != IGNORE_INDEX).nonzero().flatten()
        return self.batch.decoder_input_ids[index, : label_indices[0] + 1].tolist(), labels[label_indices].tolist()

    def compute_upstream_logits(self, input_ids, waveform):
        inputs = self.processor.feature_extractor(waveform, sampling_rate=self.spec.sample_rate, return_tensors="pt")
        # The feature cache stores half precision.
        input_features = inputs.input_features.half().float()
        return self.upstream_module(input_features, decoder_input_ids=input_ids, use_cache=False).logits

    @torch.no_grad()
    def compute_cached_outputs(self):
        rows = list(range(len(self.recordings)))
        prompts, targets = zip(*map(self.get_token_ids, rows), strict=True)
        decoder = CachedDecoder(self.model.module.model.decoder)
        mels = [features["mel"].float() for features in self.features]
        decoder.add_windows(rows, self.model.window_encoder.encode_mels(mels))

        def feed_tokens(row, step):
            token_ids = prompts[row] + targets[row][:step]
            start = len(token_ids) - 1 if step else 0
            return RowInput(token_ids[start:], range(start, len(token_ids)), np.tri(len(token_ids), dtype=bool)[start:])

        hidden_states = []
        for step in range(DECODE_STEP_COUNT + 1):
            inputs = {row: feed_tokens(row, step) for row in rows}
            row_states = decoder(inputs).split([len(row_input.token_ids) for row_input in inputs.values()])
            hidden_states.append(torch.stack([states[-1] for states in row_states]))
        return self.model.get_lm_head()(torch.stack(hidden_states, dim=1))


class VoxCPMCase(ContractCase):
    """VoxCPM has no logits. Its losses are compared on the same noise, and its speech for the same seed."""

    def __init__(self, request, recordings):
        if not is_package_available("voxcpm"):
            pytest.skip("needs the voxcpm package")
        self.recordings = recordings
        self.directory = request.getfixturevalue("tmp_path_factory").mktemp("voxcpm")
        baseline_voxcpm.write_model(self.directory, "toy")
        self.upstream_step, self.random_tensors = run_upstream_step(self.directory, recordings, "cpu")

    def run_step(self):
        step = run_packed_step(self.directory, self.recordings, "cpu", list(self.random_tensors))
        return StepResult.from_module(step.module, step.losses)

    def run_upstream_step(self):
        return StepResult.from_module(self.upstream_step.module, self.upstream_step.losses, ("audio_vae",))

    def compute_cached_outputs(self):
        synthesizer = Synthesizer(self.directory, **voxcpm_helpers.CPU_OPTIONS)
        return torch.from_numpy(voxcpm_helpers.synthesize_samples(synthesizer))

    def compute_upstream_outputs(self):
        module = baseline_voxcpm.load_model(self.directory, device="cpu")
        patches_per_s = module.audio_vae.sample_rate / module.patch_size / module.chunk_size
        torch.manual_seed(0)
        audio, *_ = module.generate_with_prompt_cache(
            voxcpm_helpers.TEXT,
            None,
            max_len=math.ceil(voxcpm_helpers.MAX_SECONDS * patches_per_s),
            inference_timesteps=voxcpm_helpers.INFERENCE_TIMESTEPS,
        )
        return audio[0]
