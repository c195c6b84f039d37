"""VoxCPM's packed training loss, compared with upstream's padded one on the same noise."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

from asr_ft import Synthesizer
from asr_ft.audio.decode import read_audio
from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.data.readers import read_recordings
from asr_ft.models.batch import TrainingSample
from bench import baseline_voxcpm
from tests.support.constants import DEVICES

pytestmark = pytest.mark.xdist_group("voxcpm-modeling")

SAMPLING_FUNCTIONS = ("rand", "randn", "randn_like")


@dataclass
class StepResult:
    """The mean losses of one batch, and the module that has their gradients."""

    module: torch.nn.Module
    losses: dict[str, float]


def extract_features(model, recording):
    return model.extract_features([read_audio(recording.audio_path, model.spec.sample_rate)])[0]


def collate_recordings(model, recordings):
    samples = []
    for recording in recordings:
        prompt_features = extract_features(model, recording.voice_prompt) if recording.voice_prompt else None
        features = extract_features(model, recording)
        samples.append(TrainingSample(recording, features, np.random.default_rng(), prompt_features))
    return model.spec.collator(samples)


def run_upstream_step(voxcpm_directory, recordings, device):
    """Return the StepResult, and the random tensors that upstream sampled, restricted to the positions with a loss."""
    module = baseline_voxcpm.load_model(voxcpm_directory, training=True, device=device).to(device).train()
    inputs = baseline_voxcpm.create_collator(module)(recordings)
    random_tensors = []

    def record_sample(sampling_function, *arguments, **options):
        random_tensors.append(sampling_function(*arguments, **options))
        return random_tensors[-1]

    with pytest.MonkeyPatch.context() as patch:
        for name in SAMPLING_FUNCTIONS:
            patch.setattr(torch, name, partial(record_sample, getattr(torch, name)))
        outputs = module(**inputs)
    (outputs["loss/diff"] + outputs["loss/stop"]).backward()
    losses = {name: outputs[f"loss/{name}"].item() for name in ("diff", "stop")}
    loss_mask = inputs["loss_mask"].flatten().bool()
    return StepResult(module, losses), [tensor[loss_mask] for tensor in random_tensors]


def run_packed_step(voxcpm_directory, recordings, device, random_tensors):
    model = Synthesizer(voxcpm_directory, precision="float32", device=device).model
    model.module.train().requires_grad_()
    batch = collate_recordings(model, recordings).move_to(torch.device(device))
    with pytest.MonkeyPatch.context() as patch, model.patch_training_kernels():
        for name in SAMPLING_FUNCTIONS:
            patch.setattr(torch, name, lambda *_, **__: random_tensors.pop(0))
        losses = {name: loss / batch.label_count for name, loss in model.compute_losses(batch).items()}
    sum(losses.values()).backward()
    return StepResult(model.module, {name: loss.item() for name, loss in losses.items()})


@pytest.fixture(scope="module")
def recordings(manifest_path):
    return resolve_durations(read_recordings([manifest_path]))


@pytest.fixture(scope="module", params=DEVICES)
def step_results(request, voxcpm_directory, recordings):
    """The actual and the expected StepResult."""
    expected, random_tensors = run_upstream_step(voxcpm_directory, recordings, request.param)
    return run_packed_step(voxcpm_directory, recordings, request.param, random_tensors), expected


@pytest.mark.slow
def test_losses_match_upstream(step_results):
    actual, expected = step_results
    assert actual.losses == pytest.approx(expected.losses, rel=1e-4)


@pytest.mark.slow
def test_gradients_match_upstream(step_results):
    actual, expected = step_results
    for name, parameter in actual.module.named_parameters():
        torch.testing.assert_close(parameter.grad, expected.module.get_parameter(name).grad, atol=1e-4, rtol=1e-3)


def test_get_sequence_length_predicts_the_collated_lengths(voxcpm_directory, recordings):
    model = Synthesizer(voxcpm_directory, precision="float32", device="cpu").model
    expected_lengths = tuple(map(model.spec.collator.get_sequence_length, recordings))
    assert collate_recordings(model, recordings).sequence_lengths == expected_lengths
