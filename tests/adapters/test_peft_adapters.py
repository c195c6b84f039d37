"""Adapters that PEFT wrote, compared with the logits that PEFT computes."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import WhisperForConditionalGeneration

from asr_ft import Transcriber, UserError
from asr_ft.export.exporter import export_model
from tests.support.adapters import write_adapter

TARGETS = {"target_modules": ["q_proj", "fc1"]}
CONFIGS = {
    "pissa": lambda: peft.LoraConfig(r=4, init_lora_weights="pissa", rank_pattern={"fc1": 2}, **TARGETS),
    "olora": lambda: peft.LoraConfig(r=4, init_lora_weights="olora", use_dora=True, use_rslora=True, **TARGETS),
    "loftq": lambda: peft.LoraConfig(r=4, init_lora_weights="loftq", loftq_config=peft.LoftQConfig(), **TARGETS),
    "tied-head": lambda: peft.LoraConfig(r=4, modules_to_save=["proj_out"], bias="lora_only", **TARGETS),
    "tied-embedding": lambda: peft.LoraConfig(r=4, target_modules=["embed_tokens"]),
    "layer-norm": lambda: peft.LNTuningConfig(target_modules=["final_layer_norm"]),
    "pruned-adalora": lambda: peft.AdaLoraConfig(init_r=3, target_r=2, total_step=4, **TARGETS),
}


def load_upstream_model(directory):
    return WhisperForConditionalGeneration.from_pretrained(directory, use_kernels=False)


@torch.no_grad()
def compute_logits(model):
    encoder_states = torch.randn(1, 8, model.config.d_model, generator=torch.Generator().manual_seed(0))
    return model(encoder_outputs=(encoder_states,), decoder_input_ids=torch.tensor([[1, 2, 3]])).logits


def write_pruned_adapter(directory, model):
    """Save `model` with layer ranks from 0 to 3, as AdaLoRA's allocator would."""
    names = [name.removeprefix("base_model.model.") for name, _ in model.named_parameters() if "lora_E" in name]
    model.peft_config["default"].rank_pattern = {
        name: [rank < index % 4 for rank in range(3)] for index, name in enumerate(names)
    }
    model.save_pretrained(directory)


@pytest.fixture(scope="module", params=CONFIGS)
def adapter(request, whisper, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    model = write_adapter(directory, whisper, CONFIGS[request.param](), strength=0.05)
    if request.param == "pruned-adalora":
        write_pruned_adapter(directory, model)
    return directory


@pytest.fixture(scope="module")
def expected_logits(adapter, whisper):
    return compute_logits(peft.PeftModel.from_pretrained(load_upstream_model(whisper), adapter).eval())


@pytest.fixture(scope="module")
def transcriber(whisper):
    return Transcriber(whisper, precision="float32", device="cpu")


@pytest.mark.parametrize("merged_copy_bytes", [0, 10**9], ids=["unmerged", "merged"])
def test_load_lora_weights_matches_peft_logits(transcriber, adapter, expected_logits, merged_copy_bytes, monkeypatch):
    monkeypatch.setattr("asr_ft.adapters.adapter.MERGED_COPY_BYTES", merged_copy_bytes)
    transcriber.load_lora_weights(adapter)
    torch.testing.assert_close(compute_logits(transcriber.model.module), expected_logits)


def test_load_lora_weights_leaves_the_base_unchanged(transcriber, adapter, whisper):
    transcriber.load_lora_weights(adapter)
    transcriber.use_lora(None)
    expected = load_upstream_model(whisper).state_dict()
    torch.testing.assert_close(transcriber.model.module.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_export_matches_peft_logits(adapter, expected_logits, tmp_path):
    directory = export_model(tmp_path / "export", lora_path=adapter)
    torch.testing.assert_close(compute_logits(load_upstream_model(directory)), expected_logits)


def test_load_lora_weights_reads_a_pickled_adapter(transcriber, whisper, tmp_path):
    model = write_adapter(tmp_path / "safetensors", whisper)
    model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    transcriber.load_lora_weights(tmp_path / "pickled")
    torch.testing.assert_close(compute_logits(transcriber.model.module), compute_logits(model))


def test_load_lora_weights_rejects_a_pickle_with_other_objects(transcriber, whisper, tmp_path):
    write_adapter(tmp_path, whisper)
    (tmp_path / "adapter_model.safetensors").unlink()
    torch.save({"weight": tmp_path}, tmp_path / "adapter_model.bin")
    with pytest.raises(UserError, match=r"adapter_model.bin: is corrupt, or contains objects other than tensors"):
        transcriber.load_lora_weights(tmp_path)


def test_load_lora_weights_accepts_saved_embeddings(transcriber, whisper, tmp_path):
    model = write_adapter(tmp_path, whisper)
    embedding = model.get_input_embeddings().weight.mul_(2)
    names = ["base_model.model.model.decoder.embed_tokens.weight", "base_model.model.proj_out.weight"]
    weights_path = tmp_path / "adapter_model.safetensors"
    save_file(load_file(weights_path) | {name: embedding.clone() for name in names}, tmp_path / "extended")
    (tmp_path / "extended").replace(weights_path)
    transcriber.load_lora_weights(tmp_path)
    torch.testing.assert_close(compute_logits(transcriber.model.module), compute_logits(model))


def test_load_lora_weights_rejects_a_data_dependent_initialization(transcriber, whisper, tmp_path):
    write_adapter(tmp_path, whisper)
    config_path = tmp_path / "adapter_config.json"
    config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(config | {"init_lora_weights": "corda", "corda_config": {}}))
    with pytest.raises(UserError, match=r"init_lora_weights=corda .* path_initial_model_for_weight_conversion"):
        transcriber.load_lora_weights(tmp_path)


def test_transcriber_rejects_pissa_on_a_quantized_base(whisper, tmp_path):
    write_adapter(tmp_path, whisper, CONFIGS["pissa"]())
    with pytest.raises(UserError, match="pissa needs unquantized base weights"):
        Transcriber(lora_path=tmp_path, quantization="4bit")
