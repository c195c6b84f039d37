"""VoxCPM's tokenizer, weight files and precision."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from asr_ft import Synthesizer, UserError
from asr_ft.config.schema import ModelConfig
from asr_ft.models.registry import create_spec
from asr_ft.models.voxcpm.spec import VoxCPMSpec
from tests.models.voxcpm.helpers import synthesize_samples

BOS_TOKEN_ID = 1
EOS_TOKEN_ID = 2


@pytest.fixture
def pickled_directory(voxcpm_directory, tmp_path):
    """A copy of the base model with its weights in pickle files, as the first VoxCPM release has them."""
    directory = shutil.copytree(voxcpm_directory, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"state_dict": load_file(voxcpm_directory / "model.safetensors")}, directory / "pytorch_model.bin")
    torch.save({"state_dict": load_file(voxcpm_directory / "audiovae.safetensors")}, directory / "audiovae.pth")
    return directory


def test_encode_text_treats_special_tokens_as_text(voxcpm_directory):
    token_ids = create_spec(ModelConfig(path=str(voxcpm_directory))).collator.encode_text("<s> a </s>")
    assert {BOS_TOKEN_ID, EOS_TOKEN_ID}.isdisjoint(token_ids)


def test_layer_names_match_the_activation_sizes(voxcpm_directory):
    spec = create_spec(ModelConfig(path=str(voxcpm_directory)))
    assert spec.layer_names == [size.name for size in spec.estimate_activation_sizes([1], torch.device("cpu"))]


@pytest.mark.slow
def test_load_reads_pickled_weights(pickled_directory, voxcpm_directory):
    expected_samples = synthesize_samples(Synthesizer(voxcpm_directory))
    assert np.array_equal(synthesize_samples(Synthesizer(pickled_directory)), expected_samples)


def test_load_rejects_mismatched_vae_weights(pickled_directory):
    torch.save({"state_dict": {"other": torch.ones(1)}}, pickled_directory / "audiovae.pth")
    with pytest.raises(UserError, match="do not match"):
        Synthesizer(pickled_directory)


def test_load_rejects_a_pickle_with_other_objects(pickled_directory):
    torch.save({"state_dict": {}, "extra": pickled_directory}, pickled_directory / "audiovae.pth")
    with pytest.raises(UserError, match="objects other than tensors"):
        Synthesizer(pickled_directory)


@pytest.mark.slow
def test_export_copies_the_tokenizer_code_without_running_it(cli, voxcpm_directory, tmp_path):
    directory = shutil.copytree(voxcpm_directory, tmp_path / "base")
    source_code = f"open({str(tmp_path / 'executed')!r}, 'w')"
    (directory / "tokenization_voxcpm2.py").write_text(source_code)
    config = json.loads((directory / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": ["tokenization_voxcpm2.VoxCPM2Tokenizer", None]}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    cli("export", "--base_model", directory, "--output_dir", tmp_path / "export")
    assert (tmp_path / "export/tokenization_voxcpm2.py").read_text() == source_code
    assert not (tmp_path / "executed").exists()


def test_synthesizer_uses_float32_where_half_precision_is_unsafe(voxcpm_directory, monkeypatch):
    monkeypatch.setattr(VoxCPMSpec, "float32_devices", ("cpu",))
    monkeypatch.setattr("asr_ft.runtime.device.has_avx512_bf16", lambda: True)
    assert Synthesizer(voxcpm_directory, device="cpu").model.placement.dtype == torch.float32
