"""Loading VibeVoice from both checkpoint layouts, and the size estimates of the 7B model."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor, VibeVoiceAsrConfig

from asr_ft import Transcriber, UserError
from asr_ft.cli import main
from asr_ft.config.schema import ModelConfig
from asr_ft.models.placement import select_placement
from asr_ft.models.registry import create_spec
from asr_ft.runtime.device import is_package_available

pytestmark = pytest.mark.xdist_group("vibevoice-spec")

# An independent implementation of the key conversion. "@N" temporarily marks encoder stage N.
ORIGINAL_KEY_RULES = [
    (r"^language_model\.model\.", "model.language_model."),
    (r"^language_model\.lm_head", "lm_head"),
    (r"^multi_modal_projector\.(\w+?)_linear_", r"model.\1_connector.fc"),
    (r"^multi_modal_projector\.(\w+?)_norm", r"model.\1_connector.norm"),
    (r"conv_layers\.(\d)", lambda match: f"@{int(match[1]) + 1}"),
    (r"stem", "@0"),
    (r"@(\d)\.stage\.", r"stages.\1."),
    (r"@(\d)\.", r"downsample_layers.\1.0."),
    (r"mixer\.", "mixer.conv.conv."),
    (r"\.head\.", ".head.conv."),
    (r"^(\w+)_tokenizer_encoder", r"model.\1_tokenizer.encoder"),
]
LORA_SCALING = 2
TEXT_CONFIG_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "vocab_size": 152064,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "layer_types": None,
}
ENCODER_CONFIG_7B = {"num_filters": 32, "depths": [3, 3, 3, 3, 3, 3, 8]}


def write_original_layout(hf_directory, output_directory):
    """Write the model in `hf_directory` as Microsoft stores it: in bfloat16, sharded, and without a tokenizer."""
    tensors = [("model.acoustic_tokenizer.decoder.head.conv.conv.bias", torch.zeros(1))]
    for key, tensor in load_file(hf_directory / "model.safetensors").items():
        for pattern, replacement in ORIGINAL_KEY_RULES:
            key = re.sub(pattern, replacement, key)
        tensors.append((key, tensor.bfloat16()))
    save_file(dict(tensors[0::2]), output_directory / "model-00001-of-00002.safetensors")
    save_file(dict(tensors[1::2]), output_directory / "model-00002-of-00002.safetensors")

    decoder_config = json.loads((hf_directory / "config.json").read_text())["text_config"]
    rope_theta = decoder_config.pop("rope_parameters")["rope_theta"]
    encoder_config = {"encoder_n_filters": 2, "encoder_depths": "1-1-1-1-1-1-1", "encoder_ratios": [8, 5, 5, 4, 2, 2]}
    config = {
        "model_type": "vibevoice",
        "architectures": ["VibeVoiceForASRTraining"],
        "dtype": "float32",
        "decoder_config": decoder_config | {"rope_theta": rope_theta, "rope_scaling": None, "dtype": "bfloat16"},
        "acoustic_tokenizer_config": encoder_config | {"vae_dim": 64, "fix_std": 0.5, "layernorm_eps": 1e-5},
        "semantic_tokenizer_config": encoder_config | {"vae_dim": 128, "fix_std": 0, "layernorm_eps": 1e-5},
    }
    (output_directory / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def run_directory(vibevoice, corpus, tmp_path_factory):
    """A LoRA run on the original layout."""
    base_directory = tmp_path_factory.mktemp("original")
    write_original_layout(vibevoice, base_directory)
    directory = tmp_path_factory.mktemp("original_run") / "run"
    paths = [f"model.path={base_directory}", f"model.tokenizer={vibevoice}", f"data.dir={corpus}"]
    overrides = ["trainer.learning_rate=1e-2", "lora.target_modules=down_proj", f"output_dir={directory}"]
    assert main(["train", *paths, *overrides]) == 0
    return directory


@pytest.fixture(scope="module")
def export_directory(run_directory):
    directory = run_directory.parent / "merged"
    assert main(["export", "--lora_path", str(run_directory), "--output_dir", str(directory)]) == 0
    return directory


@pytest.mark.slow
def test_original_layout_exports_hf_tensors_merged_in_float32(vibevoice, run_directory, export_directory):
    base_tensors = load_file(vibevoice / "model.safetensors")
    exported_tensors = load_file(export_directory / "model.safetensors")
    adapter_tensors = load_file(run_directory / "adapter_model.safetensors")
    assert exported_tensors.keys() == base_tensors.keys()
    for key, tensor in base_tensors.items():
        expected = tensor.bfloat16()
        if "down_proj" in key:
            prefix = key.replace("language_model.model", "base_model.model.model.language_model").removesuffix("weight")
            delta = LORA_SCALING * adapter_tensors[prefix + "lora_B.weight"] @ adapter_tensors[prefix + "lora_A.weight"]
            merged_in_bfloat16 = expected + delta.bfloat16()
            expected = (expected.float() + delta).bfloat16()
            assert not torch.equal(expected, merged_in_bfloat16)
        assert torch.equal(exported_tensors[key], expected), key


@pytest.mark.slow
def test_original_layout_exports_converted_vae_std(export_directory):
    assert VibeVoiceAsrConfig.from_pretrained(export_directory).acoustic_tokenizer_encoder_config.vae_std == 0.625


@pytest.mark.slow
def test_original_layout_exports_chat_template(vibevoice, export_directory):
    expected = AutoProcessor.from_pretrained(vibevoice).chat_template
    assert AutoProcessor.from_pretrained(export_directory).chat_template == expected


@pytest.mark.parametrize("error_kind", ["missing", "unexpected", "mismatched"])
def test_load_rejects_incompatible_tensor(error_kind, vibevoice, tmp_path):
    directory = shutil.copytree(vibevoice, tmp_path / "model")
    tensors = load_file(vibevoice / "model.safetensors")
    key = "multi_modal_projector.acoustic_norm.weight"
    if error_kind == "missing":
        del tensors[key]
    elif error_kind == "unexpected":
        tensors[key + "2"] = torch.ones(3)
    else:
        tensors[key] = torch.ones(3)
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(UserError, match=f"{error_kind}: model.{key}"):
        Transcriber(directory)


@pytest.fixture(scope="module")
def spec_7b(vibevoice, tmp_path_factory):
    """The spec of a directory with the config of the 7B model and no weights."""
    directory = tmp_path_factory.mktemp("7b")
    shutil.copytree(vibevoice, directory, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    config = json.loads((directory / "config.json").read_text())
    config["text_config"] |= TEXT_CONFIG_7B
    config["acoustic_tokenizer_encoder_config"] |= ENCODER_CONFIG_7B
    config["semantic_tokenizer_encoder_config"] |= ENCODER_CONFIG_7B
    (directory / "config.json").write_text(json.dumps(config))
    return create_spec(ModelConfig(path=str(directory)))


def test_parameter_count_equals_published_7b_count(spec_7b):
    assert spec_7b.parameter_count == 8_330_325_888


def test_train_suggests_alternatives_to_7b_before_loading_weights(cli, spec_7b, corpus):
    overrides = ["memory.limit_gb=12", "model.precision=bfloat16", "model.quantization=none"]
    message = cli("train", f"model.path={spec_7b.files.directory}", f"data.dir={corpus}", *overrides, fails=True)
    assert re.search(r"16\.7 GB of weights.*Alternatives: 4-bit weights.*model=whisper", message)


@pytest.mark.skipif(not is_package_available("bitsandbytes"), reason="needs the bitsandbytes package")
@pytest.mark.parametrize(("limit_bytes", "expected_4bit"), [(24e9, False), (12e9, True)])
def test_select_placement_quantizes_7b_only_if_required(spec_7b, limit_bytes, expected_4bit):
    placement = select_placement(spec_7b, torch.device("cuda"), torch.bfloat16, limit_bytes)
    assert placement.load_in_4bit == expected_4bit
