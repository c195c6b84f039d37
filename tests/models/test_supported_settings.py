"""The `model.*` keys, precisions and attention implementations that each family supports."""

import pytest
import torch
import yaml

from asr_ft import Transcriber, UserError
from asr_ft.config.schema import ModelConfig, RunConfig
from asr_ft.config.serialization import serialize_config
from asr_ft.export.exporter import export_model
from asr_ft.models.registry import create_spec
from asr_ft.models.voxcpm.spec import VoxCPMSpec
from tests.support.adapters import write_adapter

CPU = torch.device("cpu")
MPS = torch.device("mps")
WHISPER_SETTINGS = {
    "splice": 0.5,
    "spectrum_bend": 0.1,
    "time_mask": 0.1,
    "frequency_mask": 0.1,
    "token_mask": 0.1,
    "padding": "exact",
    "hotword_bonus": 3.0,
}


@pytest.mark.parametrize(("key", "value"), WHISPER_SETTINGS.items())
def test_create_spec_rejects_a_whisper_key_for_vibevoice(vibevoice, key, value):
    with pytest.raises(UserError, match=f"model.{key}={value}: applies only to whisper, not to vibevoice_asr"):
        create_spec(ModelConfig(path=str(vibevoice), **{key: value}))


@pytest.mark.parametrize(("key", "value"), [("splice", 0.5), ("quantization", "4bit"), ("attn_implementation", "sdpa")])
def test_create_spec_rejects_an_asr_key_for_voxcpm(tmp_path, key, value):
    (tmp_path / "config.json").write_text('{"architecture": "voxcpm2"}')
    with pytest.raises(UserError, match=f"model.{key}={value}: .* not to voxcpm"):
        create_spec(ModelConfig(path=str(tmp_path), **{key: value}))


def test_create_spec_accepts_the_keys_of_whisper(whisper):
    assert create_spec(ModelConfig(path=str(whisper), **WHISPER_SETTINGS)).model_config.splice == 0.5


@pytest.fixture
def run_with_ignored_keys(vibevoice, tmp_path):
    write_adapter(tmp_path / "run", vibevoice)
    run_config = serialize_config(RunConfig(model=ModelConfig(path=str(vibevoice), **WHISPER_SETTINGS)))
    (tmp_path / "run/config.yaml").write_text(yaml.safe_dump(run_config))
    return tmp_path / "run"


def test_transcriber_opens_a_run_with_ignored_keys(run_with_ignored_keys):
    assert Transcriber(lora_path=run_with_ignored_keys).lora_names == ["default"]


@pytest.mark.slow
def test_export_opens_a_run_with_ignored_keys(run_with_ignored_keys, tmp_path):
    assert (export_model(tmp_path / "export", lora_path=run_with_ignored_keys) / "model.safetensors").is_file()


def test_resolve_dtype_selects_float32_for_voxcpm_on_mps():
    assert VoxCPMSpec.resolve_dtype("auto", MPS) == torch.float32


def test_resolve_dtype_rejects_half_precision_for_voxcpm_on_mps():
    with pytest.raises(UserError, match="bfloat16: this model needs float32 on mps"):
        VoxCPMSpec.resolve_dtype("bfloat16", MPS)


def test_resolve_dtype_keeps_half_precision_for_voxcpm_on_cpu():
    assert VoxCPMSpec.resolve_dtype("bfloat16", CPU) == torch.bfloat16


def test_transcriber_rejects_flash_attention_without_a_gpu(whisper):
    with pytest.raises(UserError, match="flash_attention_2 needs a GPU"):
        Transcriber(whisper, device="cpu", attn_implementation="flash_attention_2")
