"""LoRA on Whisper's components, and the errors for an adapter that is used incorrectly."""

import pytest

from asr_ft import Transcriber, UserError
from asr_ft.adapters.adapter import Adapter
from asr_ft.adapters.lora_config import build_peft_config
from asr_ft.cli import main
from asr_ft.config.compose import compose_config

COMPONENT_OVERRIDES = [
    "lora.parts.encoder.target_modules=[v_proj]",
    "lora.parts.encoder.r=2",
    "lora.parts.decoder.target_modules=[]",
    "lora.parts.cross_attention.alpha=3",
]
pytestmark = pytest.mark.xdist_group("whisper-adapters")


@pytest.fixture(scope="module")
def run_directory(whisper, corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    paths = [f"model.path={whisper}", f"data.dir={corpus}", f"output_dir={directory}"]
    overrides = ["model=whisper", "trainer=debug", "lora=attention", "lora.r=4", *COMPONENT_OVERRIDES]
    assert main(["train", *overrides, *paths]) == 0
    return directory


@pytest.mark.slow
def test_train_applies_lora_settings_per_component(whisper_model, run_directory):
    module = Adapter.from_directory(run_directory).attach_to(whisper_model.module, "").get_base_model()
    rank_and_alpha_by_layer = {
        name.replace(".layers.1", ""): (layer.r["default"], layer.lora_alpha["default"])
        for name, layer in module.named_modules()
        if hasattr(layer, "lora_alpha") and ".layers.1." in name
    }
    assert rank_and_alpha_by_layer == {
        "model.encoder.self_attn.v_proj": (2, 4),
        "model.decoder.encoder_attn.q_proj": (4, 3),
        "model.decoder.encoder_attn.v_proj": (4, 3),
    }


@pytest.mark.slow
def test_train_writes_the_adapter_with_default_permissions(run_directory):
    expected_mode = (run_directory / "config.yaml").stat().st_mode
    assert (run_directory / "adapter_model.safetensors").stat().st_mode == expected_mode


@pytest.mark.slow
def test_transcriber_rejects_the_adapter_of_another_family(vibevoice, run_directory):
    with pytest.raises(UserError, match="does not fit"):
        Transcriber(vibevoice, run_directory)


@pytest.mark.slow
def test_export_rejects_a_non_empty_output_directory(cli, whisper, run_directory):
    assert "is not empty" in cli("export", "--lora_path", run_directory, "--output_dir", whisper, fails=True)


@pytest.mark.slow
def test_export_rejects_an_adapter_as_the_base_model(cli, run_directory, tmp_path):
    error_message = cli("export", "--base_model", run_directory, "--output_dir", tmp_path / "export", fails=True)
    assert "It is an adapter" in error_message


def test_build_peft_config_rejects_cross_attn_as_a_module_name(whisper_model):
    """Some tutorials use this name. The module is `encoder_attn`, and PEFT alone would ignore the mistake."""
    lora_config = compose_config(["model=whisper", "lora.target_modules=[v_proj,cross_attn.q_proj]"]).lora
    with pytest.raises(UserError, match=r"cross_attn\.q_proj matches no module"):
        build_peft_config(whisper_model.spec, lora_config)
