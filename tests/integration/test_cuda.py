"""Decoding, synthesis and VoxCPM's training on CUDA, compared with the CPU on tiny models."""

import json

import numpy as np
import pytest
import torch

from asr_ft import Decoding, Synthesizer, Transcriber
from asr_ft.adapters.adapter import MERGED_COPY_BYTES
from asr_ft.audio.decode import read_audio
from asr_ft.data.readers import read_recordings
from asr_ft.generation.request import GenerationRequest
from asr_ft.models.speech_llm.fused_step import FusedDecodeStep
from asr_ft.runtime.device import is_package_available
from tests.support.adapters import write_adapter

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

GPU = "cuda"
MAX_NEW_TOKENS = 12
GREEDY = Decoding(max_new_tokens=MAX_NEW_TOKENS)
DECODINGS = {
    "greedy": GREEDY,
    "beams": Decoding(max_new_tokens=MAX_NEW_TOKENS, num_beams=3),
    "sampling": Decoding(max_new_tokens=MAX_NEW_TOKENS, temperature=0.05, top_p=0.9),
    "penalty": Decoding(max_new_tokens=MAX_NEW_TOKENS, repetition_penalty=1.3),
}


@pytest.fixture(autouse=True)
def disable_tf32():
    """TF32 convolutions differ from the CPU's by 1e-3, which changes the argmax of random weights."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=["vibevoice", "whisper"])
def model_path(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def generate_tokens(corpus, monkeypatch, caplog):
    """Return a function that lists every hypothesis of a search. The final text of random weights is often empty."""
    hypotheses = []
    should_stop = GenerationRequest.should_stop

    def record_hypothesis(request, hypothesis):
        hypotheses.append(tuple(hypothesis.tokens))
        return should_stop(request, hypothesis)

    monkeypatch.setattr(GenerationRequest, "should_stop", record_hypothesis)

    def generate(model_path, device, decoding=GREEDY, context=(), precision="float32", **options):
        hypotheses.clear()
        transcriber = Transcriber(model_path, device=device, precision=precision, vad=False, **options)
        if context:
            transcriber.transcribe(corpus / "2.wav", context, decoding=decoding)
        else:
            transcriber.transcribe_many(read_recordings([corpus])[:3], decoding=decoding)
        assert max(map(len, hypotheses)) > 2
        assert "fell back" not in caplog.text
        return sorted(hypotheses)

    return generate


@pytest.mark.parametrize("decoding", DECODINGS.values(), ids=DECODINGS)
def test_decoding_matches_cpu(generate_tokens, model_path, decoding):
    assert generate_tokens(model_path, GPU, decoding) == generate_tokens(model_path, "cpu", decoding)


def test_hotword_decoding_matches_cpu(generate_tokens, model_path):
    context = ["valve", "friday"]
    assert generate_tokens(model_path, GPU, context=context) == generate_tokens(model_path, "cpu", context=context)


@pytest.mark.parametrize("merged_bytes", [0, MERGED_COPY_BYTES], ids=["unmerged", "merged"])
def test_adapter_decoding_matches_cpu(generate_tokens, model_path, merged_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr("asr_ft.adapters.adapter.MERGED_COPY_BYTES", merged_bytes)
    write_adapter(tmp_path, model_path)
    expected = generate_tokens(model_path, "cpu", lora_path=tmp_path)
    assert generate_tokens(model_path, GPU, lora_path=tmp_path) == expected


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_decoding_is_repeatable(generate_tokens, model_path, precision):
    expected = generate_tokens(model_path, GPU, precision=precision)
    assert generate_tokens(model_path, GPU, precision=precision) == expected


@pytest.mark.skipif(not is_package_available("bitsandbytes"), reason="needs bitsandbytes")
@pytest.mark.parametrize("quantization", ["none", "4bit"])
def test_vibevoice_graph_replay_matches_kernel_launches(generate_tokens, vibevoice, quantization, monkeypatch):
    options = {"precision": "bfloat16", "quantization": quantization}
    actual = generate_tokens(vibevoice, GPU, **options)
    monkeypatch.setattr(FusedDecodeStep, "_replay_graph", FusedDecodeStep._run_kernels)
    assert actual == generate_tokens(vibevoice, GPU, **options)


@pytest.mark.skipif(not is_package_available("bitsandbytes"), reason="needs bitsandbytes")
def test_whisper_4bit_decoding_is_repeatable(generate_tokens, whisper):
    options = {"precision": "bfloat16", "quantization": "4bit"}
    assert generate_tokens(whisper, GPU, **options) == generate_tokens(whisper, GPU, **options)


def synthesize_samples(synthesizer, *prompt):
    return synthesizer.synthesize("the valve", *prompt, max_seconds=1, inference_timesteps=3).samples


def test_voxcpm_features_match_cpu(voxcpm_directory, corpus):
    features = {}
    for device in ("cpu", GPU):
        model = Synthesizer(voxcpm_directory, device=device, precision="float32").model
        features[device] = model.extract_features([read_audio(corpus / "1.wav", model.spec.sample_rate)])
    torch.testing.assert_close(features[GPU], features["cpu"], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_voxcpm_cloning_produces_finite_audio(voxcpm_directory, corpus, precision):
    synthesizer = Synthesizer(voxcpm_directory, device=GPU, precision=precision)
    samples = synthesize_samples(synthesizer, corpus / "0.wav", "we can")
    assert 0 < np.abs(samples).max() <= 1


def test_voxcpm_disabled_adapter_restores_base_audio(cli, voxcpm_directory, corpus, tmp_path):
    paths = [f"model.path={voxcpm_directory}", f"data.dir={corpus}", f"output_dir={tmp_path / 'run'}"]
    cli("train", "model=voxcpm", *paths, "data.holdout=0", "trainer.learning_rate=1e-2")
    expected = synthesize_samples(Synthesizer(voxcpm_directory, device=GPU))
    synthesizer = Synthesizer(lora_path=tmp_path / "run", device=GPU)
    assert not np.array_equal(synthesize_samples(synthesizer), expected)
    synthesizer.set_lora_enabled(False)
    np.testing.assert_array_equal(synthesize_samples(synthesizer), expected)


@pytest.mark.parametrize("lora_override", ["lora.r=8", "lora=none"])
def test_voxcpm_bfloat16_training_loss_matches_float32(cli, voxcpm_directory, lora_override, corpus, tmp_path):
    overrides = [
        "model=voxcpm",
        lora_override,
        f"model.path={voxcpm_directory}",
        f"data.dir={corpus}",
        "data.holdout=0",
    ]
    overrides += ["trainer.num_train_epochs=4", "trainer.warmup_steps=0", "trainer.learning_rate=3e-3"]
    losses = {}
    for precision in ("float32", "bfloat16"):
        cli("train", *overrides, f"model.precision={precision}", f"output_dir={tmp_path / precision}")
        losses[precision] = json.loads((tmp_path / precision / "metrics.json").read_text())["train_loss"]
    assert losses["bfloat16"] == pytest.approx(losses["float32"], rel=0.1)
