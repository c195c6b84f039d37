"""Exports of tiny models: the LoRA merge, checkpoint layouts and verification."""

import json
from dataclasses import dataclass
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import WhisperForConditionalGeneration

from asr_ft import Transcriber, UserError
from asr_ft.export import weights
from asr_ft.export.exporter import export_model
from asr_ft.models.base import ModelSpec
from tests.support.adapters import write_adapter

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("exporter")]

PEFT_CONFIGS = {
    "dora": peft.LoraConfig(target_modules=["fc1"], use_dora=True, bias="all", modules_to_save=["decoder.layer_norm"]),
    "ia3": peft.IA3Config(target_modules=["v_proj", "fc2"], feedforward_modules=["fc2"]),
}


@dataclass
class ShardedExport:
    directory: Path
    expected_state_dict: dict[str, torch.Tensor]


def load_tensors(directory):
    return {key: tensor for path in directory.glob("*.safetensors") for key, tensor in load_file(path).items()}


@pytest.fixture(scope="module", params=PEFT_CONFIGS)
def sharded_export(request, whisper, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    peft_model = write_adapter(directory / "adapter", whisper, PEFT_CONFIGS[request.param])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelSpec, "export_shard_bytes", 400_000)
        export_model(directory / "merged", lora_path=directory / "adapter")
    return ShardedExport(directory / "merged", peft_model.merge_and_unload().state_dict())


@pytest.fixture(scope="module")
def original_layout_directory(vibevoice, tmp_path_factory):
    return export_model(tmp_path_factory.mktemp("original"), vibevoice, format="original")


@pytest.fixture(scope="module")
def round_trip_directory(original_layout_directory, tmp_path_factory):
    return export_model(tmp_path_factory.mktemp("round_trip"), original_layout_directory)


def test_export_splits_weights_into_shards(sharded_export):
    assert len(list(sharded_export.directory.glob("*.safetensors"))) > 2


def test_export_equals_peft_merge(sharded_export):
    merged_model = WhisperForConditionalGeneration.from_pretrained(sharded_export.directory, use_kernels=False)
    torch.testing.assert_close(merged_model.state_dict(), sharded_export.expected_state_dict)


def test_export_gives_all_files_the_same_permissions(sharded_export):
    assert len({path.stat().st_mode for path in sharded_export.directory.iterdir()}) == 1


def test_model_card_reports_the_verification(sharded_export):
    assert "outputs differ by" in (sharded_export.directory / "README.md").read_text()


def test_model_card_contains_no_local_path(sharded_export, tmp_path_factory):
    assert str(tmp_path_factory.getbasetemp()) not in (sharded_export.directory / "README.md").read_text()


def test_original_layout_has_the_upstream_architecture(original_layout_directory):
    config = json.loads((original_layout_directory / "config.json").read_text())
    assert config["architectures"] == ["VibeVoiceForASRTraining"]


def test_original_layout_has_the_upstream_keys(original_layout_directory):
    expected_key = "model.acoustic_tokenizer.encoder.stages.1.0.mixer.conv.conv.conv.weight"
    assert expected_key in load_tensors(original_layout_directory)


def test_layout_round_trip_preserves_the_weights(round_trip_directory, vibevoice):
    torch.testing.assert_close(load_tensors(round_trip_directory), load_tensors(vibevoice), rtol=0, atol=0)


def test_layout_round_trip_preserves_the_vae_std(round_trip_directory):
    assert Transcriber(round_trip_directory).model.spec.config.acoustic_tokenizer_encoder_config.vae_std == 0.625


def test_export_rejects_an_unsupported_format(cli, vibevoice, tmp_path):
    message = cli("export", "--base_model", vibevoice, "--format", "ct2", "--output_dir", tmp_path / "ct2", fails=True)
    assert "exports as hf or original" in message


def test_export_rejects_adapter_only_without_an_adapter(whisper, tmp_path):
    with pytest.raises(UserError, match="`adapter_only` needs an adapter"):
        export_model(tmp_path / "export", whisper, adapter_only=True)


def test_export_rejects_adapter_only_without_a_native_format(whisper, tmp_path):
    write_adapter(tmp_path / "adapter", whisper)
    with pytest.raises(UserError, match="no native adapter format"):
        export_model(tmp_path / "export", lora_path=tmp_path / "adapter", adapter_only=True)


def test_export_leaves_no_files_when_verification_fails(cli, vibevoice, tmp_path, monkeypatch):
    write_adapter(tmp_path / "adapter", vibevoice)
    monkeypatch.setattr(weights, "merge_layer", lambda layer: layer.get_base_layer())
    message = cli("export", "--lora_path", tmp_path / "adapter", "--output_dir", tmp_path / "merged", fails=True)
    assert "The export was discarded" in message
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]
