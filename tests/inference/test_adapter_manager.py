"""Loading, swapping and unloading adapters on one base model."""

import peft
import pytest
import torch

from asr_ft import Decoding, Transcriber, UserError
from asr_ft.adapters.adapter import MERGED_COPY_BYTES
from tests.support.adapters import write_adapter

ADAPTER_CONFIGS = {
    "lora": peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type=None),
    "dora": peft.LoraConfig(r=2, target_modules=["fc1"], use_dora=True),
    "ia3": peft.IA3Config(target_modules=["v_proj", "fc2"], feedforward_modules=["fc2"]),
    "extras": peft.LoraConfig(r=2, target_modules=["k_proj"], bias="all", modules_to_save=["decoder.layer_norm"]),
}
INPUTS = {
    "input_features": torch.randn(1, 128, 3000, generator=torch.Generator().manual_seed(0)),
    "decoder_input_ids": torch.tensor([[1, 2, 3]]),
}


@torch.no_grad()
def compute_logits(module):
    return module(**INPUTS).logits


@pytest.fixture(scope="module")
def adapter_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def peft_logits(whisper, adapter_directory):
    """Write each adapter, and return PEFT's logits for it."""
    return {
        name: compute_logits(write_adapter(adapter_directory / name, whisper, config))
        for name, config in ADAPTER_CONFIGS.items()
    }


@pytest.fixture(scope="module")
def base_logits(whisper):
    return compute_logits(Transcriber(whisper, device="cpu", precision="float32").model.module)


@pytest.fixture(params=[0, MERGED_COPY_BYTES], ids=["unmerged", "merged"])
def transcriber(request, whisper, adapter_directory, peft_logits, monkeypatch):
    """A Transcriber that has loaded all adapters."""
    monkeypatch.setattr("asr_ft.adapters.adapter.MERGED_COPY_BYTES", request.param)
    transcriber = Transcriber(whisper, device="cpu", precision="float32")
    for name in peft_logits:
        transcriber.load_lora_weights(adapter_directory / name, name)
    return transcriber


def test_use_lora_gives_the_logits_of_peft(transcriber, peft_logits, base_logits):
    for name, expected in peft_logits.items():
        transcriber.use_lora(name)
        assert not torch.allclose(expected, base_logits, atol=1e-3)
        torch.testing.assert_close(compute_logits(transcriber.model.module), expected, atol=1e-4, rtol=0)


def test_disabled_adapter_gives_exactly_the_base_logits(transcriber, base_logits):
    for name in ADAPTER_CONFIGS:
        transcriber.use_lora(name)
        transcriber.set_lora_enabled(False)
        assert torch.equal(compute_logits(transcriber.model.module), base_logits)


def test_state_dict_holds_the_active_adapter(transcriber):
    transcriber.use_lora("lora")
    assert len(transcriber.get_lora_state_dict()) == 24


def test_reset_unloads_only_the_active_adapter(transcriber, base_logits):
    transcriber.use_lora("lora")
    transcriber.reset_lora_weights()
    assert torch.equal(compute_logits(transcriber.model.module), base_logits)
    assert transcriber.lora_names == ["dora", "ia3", "extras"]
    assert transcriber.get_lora_state_dict() == {}


def test_unknown_adapter_name_gets_a_suggestion(transcriber):
    with pytest.raises(UserError, match="Did you mean extras"):
        transcriber.use_lora("extars")


@pytest.mark.slow
def test_incompatible_adapter_leaves_the_active_one(vibevoice, corpus, adapter_directory, peft_logits, tmp_path):
    write_adapter(tmp_path, vibevoice)
    transcriber = Transcriber(vibevoice, tmp_path)
    decoding = Decoding(max_new_tokens=12)
    tuned_result = transcriber.transcribe(corpus / "0.wav", decoding=decoding)
    with pytest.raises(UserError, match="does not fit"):
        transcriber.load_lora_weights(adapter_directory / "lora")
    assert transcriber.transcribe(corpus / "0.wav", decoding=decoding) == tuned_result
    transcriber.set_lora_enabled(False)
    assert transcriber.transcribe(corpus / "0.wav", decoding=decoding) != tuned_result
