"""Comparisons with Microsoft's implementation. The README in GOLDEN_DIRECTORY gives the origin of each value."""

import json
import os
import shutil
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from asr_ft import Recording, Segment, Transcriber
from asr_ft.audio.decode import read_audio
from asr_ft.config.schema import ModelConfig
from asr_ft.export.exporter import export_model
from asr_ft.kernels.cross_entropy import IGNORE_INDEX
from asr_ft.models.batch import TrainingSample
from asr_ft.models.registry import create_spec
from asr_ft.models.vibevoice.prompt import AUDIO_FRAME, EOS_TOKEN, FRAME_SAMPLES, SAMPLE_RATE
from tests.support.constants import ROOT

pytestmark = pytest.mark.xdist_group("vibevoice-reference")

GOLDEN_DIRECTORY = ROOT / "tests/fixtures/vibevoice_reference"
TOKENIZER_DIRECTORY = GOLDEN_DIRECTORY / "tokenizer"
ADAPTER_DIRECTORY = GOLDEN_DIRECTORY / "adapter"
REFERENCE_DIRECTORY = Path(os.environ.get("ASR_FT_REFERENCE", ROOT.parent / "shared/data/vibevoice-reference"))
RECORDING_NAMES = ["context", "long", "plain"]


def load_golden(file_name):
    return json.loads((GOLDEN_DIRECTORY / file_name).read_bytes())


MICROSOFT_OUTPUTS = load_golden("expected.json")
TENSOR_SHAPES = load_golden("tensor_shapes.json")


def load_recording(name):
    label = load_golden(f"labels/{name}.json")
    segments = tuple(Segment(row["text"], row["start"], row["end"], row["speaker"]) for row in label["segments"])
    context = tuple(label.get("customized_context", ()))
    return Recording(Path(label["audio_path"]), segments, context=context, duration_s=label["audio_duration"])


def count_samples(name):
    return round(load_recording(name).known_duration_s * SAMPLE_RATE)


def generate_seeded_noise(name, shape):
    """Return standard normal values that depend only on `name`. NumPy guarantees the stream of RandomState."""
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)


def generate_seeded_tensor(name, shape):
    """Return values at a scale at which the tensor `name` measurably affects the outputs."""
    noise = torch.from_numpy(generate_seeded_noise(name, shape))
    if len(shape) > 1:
        return noise * noise[0].numel() ** -0.5
    if name.endswith("gamma"):
        return 0.3 + 0.05 * noise
    if name.endswith("bias"):
        return 0.02 * noise
    return 1 + 0.1 * noise


@dataclass(frozen=True)
class Reference:
    """A checkpoint in the original layout, and by recording name, its inputs and expected outputs."""

    model_directory: Path
    waveforms: dict
    expected_outputs: dict
    is_from_microsoft: bool


@pytest.fixture(scope="module")
def seeded_model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("seeded")
    shutil.copy(GOLDEN_DIRECTORY / "config.json", directory)
    tensors = {name: generate_seeded_tensor(name, shape) for name, shape in TENSOR_SHAPES.items()}
    save_file(tensors, directory / "model.safetensors")
    return directory


@pytest.fixture(scope="module")
def spec(seeded_model_directory):
    return create_spec(ModelConfig(path=str(seeded_model_directory), tokenizer=str(TOKENIZER_DIRECTORY)))


@pytest.fixture(scope="module", params=["seeded", "microsoft"])
def reference(request, seeded_model_directory):
    if request.param == "seeded":
        waveforms = {name: 0.1 * generate_seeded_noise(name, count_samples(name)) for name in RECORDING_NAMES}
        expected_outputs = load_golden("seeded_expected.json")
        return Reference(seeded_model_directory, waveforms, expected_outputs, is_from_microsoft=False)
    if not REFERENCE_DIRECTORY.is_dir():
        pytest.skip("set ASR_FT_REFERENCE to the directory of the reference weights and audio")
    waveforms = {name: read_audio(REFERENCE_DIRECTORY / f"data/{name}.flac", SAMPLE_RATE) for name in RECORDING_NAMES}
    return Reference(REFERENCE_DIRECTORY / "original", waveforms, MICROSOFT_OUTPUTS, is_from_microsoft=True)


@pytest.fixture(scope="module")
def export_directory(reference, tmp_path_factory):
    """The reference checkpoint with the adapter merged, in the original layout."""
    directory = tmp_path_factory.mktemp("export")
    return export_model(directory, reference.model_directory, ADAPTER_DIRECTORY, TOKENIZER_DIRECTORY, "original")


@pytest.fixture(scope="module")
def models(reference, export_directory):
    sources = {
        "base": (reference.model_directory, None),
        "adapter": (reference.model_directory, ADAPTER_DIRECTORY),
        "exported": (export_directory, None),
    }
    options = {"tokenizer": TOKENIZER_DIRECTORY, "precision": "float32", "device": "cpu"}
    return {variant: Transcriber(*source, **options).model for variant, source in sources.items()}


def collate_without_noise(spec, name, features):
    sample = TrainingSample(load_recording(name), features, np.random.default_rng(0))
    return replace(spec.collator, noise_std=0.0)([sample])


def collate_zero_latents(spec, name):
    frame_count = MICROSOFT_OUTPUTS[name]["speech_tokens"]
    latents = {"acoustic": torch.zeros(frame_count, 64), "semantic": torch.zeros(frame_count, 128)}
    return collate_without_noise(spec, name, latents | {"samples": torch.tensor(count_samples(name))})


@torch.no_grad()
def compute_outputs(model, name, waveform):
    """Return the audio embeddings of the recording `name`, and its mean loss as Microsoft's code defines it."""
    (features,) = model.extract_features([waveform])
    batch = collate_without_noise(model.spec, name, features)
    embeddings = model.build_input_embeddings(batch.input_ids, batch.get_tensors())
    # Microsoft's target lacks the final EOS token.
    batch = replace(batch, label_indices=batch.label_indices[:-1])
    with model.patch_training_kernels():
        mean_loss = model.compute_losses(batch)["text"].item() / batch.label_count
    return embeddings[batch.input_ids == model.spec.audio_token_id], mean_loss


@pytest.mark.parametrize("name", RECORDING_NAMES)
def test_prompt_equals_microsoft_prompt(spec, name):
    prompt_ids = spec.prompt_builder.encode_prompt(count_samples(name), load_recording(name).context)
    expected = MICROSOFT_OUTPUTS[name]
    expected_prompt = expected["prompt"].replace(AUDIO_FRAME + "{N}", AUDIO_FRAME * expected["speech_tokens"])
    assert spec.processor.tokenizer.decode(prompt_ids) == expected_prompt


@pytest.mark.parametrize("name", RECORDING_NAMES)
def test_labels_equal_microsoft_target_plus_eos_token(spec, name):
    labels = collate_zero_latents(spec, name).labels
    target = spec.processor.tokenizer.decode(labels[labels != IGNORE_INDEX])
    assert target == MICROSOFT_OUTPUTS[name]["target"] + EOS_TOKEN


@pytest.mark.parametrize("name", RECORDING_NAMES)
def test_input_ids_equal_microsoft_sequence(spec, name):
    """The input includes Microsoft's last token, from which the additional EOS token is predicted."""
    assert collate_zero_latents(spec, name).input_ids[0].tolist() == MICROSOFT_OUTPUTS[name]["input_ids"]


@pytest.mark.parametrize("name", RECORDING_NAMES)
def test_label_masking_equals_microsoft_masking(spec, name):
    """Microsoft's labels are not shifted, so they have one more masked position."""
    expected = MICROSOFT_OUTPUTS[name]
    expected_indices = list(range(expected["masked_tokens"] - 1, len(expected["input_ids"])))
    assert collate_zero_latents(spec, name).label_indices.tolist() == expected_indices


@pytest.mark.slow
def test_original_export_has_microsoft_tensor_shapes(export_directory):
    tensors = load_file(export_directory / "model.safetensors")
    assert {name: list(tensor.shape) for name, tensor in tensors.items()} == TENSOR_SHAPES


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["base", "adapter", "exported"])
@pytest.mark.parametrize("name", RECORDING_NAMES)
def test_forward_pass_reproduces_golden_outputs(reference, models, name, variant):
    expected = reference.expected_outputs[name]
    waveform = reference.waveforms[name]
    audio_embeddings, mean_loss = compute_outputs(models[variant], name, waveform)
    # Microsoft's encoders pad a partial last frame differently.
    has_different_padding = reference.is_from_microsoft and len(waveform) % FRAME_SAMPLES > 0
    # The seeded comparison runs on any CPU, whose float32 kernels round differently.
    tolerance = 1e-5 if reference.is_from_microsoft else 1e-4

    assert len(audio_embeddings) == MICROSOFT_OUTPUTS[name]["speech_tokens"]
    assert audio_embeddings[0, :8].tolist() == pytest.approx(expected["first_speech_embedding"], abs=tolerance)
    if not has_different_padding:
        assert audio_embeddings[-1, :8].tolist() == pytest.approx(expected["last_speech_embedding"], abs=tolerance)
    expected_loss = expected["loss" if variant == "base" else "loss_with_adapter"]
    assert mean_loss == pytest.approx(expected_loss, abs=1e-3 if has_different_padding else tolerance)
