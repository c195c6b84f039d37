"""Write test adapters with PEFT, independently of asr_ft."""

import json
from pathlib import Path

import peft
import torch
from transformers import VibeVoiceAsrForConditionalGeneration, WhisperForConditionalGeneration


def write_adapter(directory, model_path, config=None, seed=0, strength=0.3):
    """Save an adapter whose weights have noise of standard deviation `strength`, and return the PEFT model."""
    is_whisper = "whisper" in json.loads((Path(model_path) / "config.json").read_text())["model_type"]
    model_class = WhisperForConditionalGeneration if is_whisper else VibeVoiceAsrForConditionalGeneration
    torch.manual_seed(seed)
    config = config or peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(model_class.from_pretrained(model_path, use_kernels=False), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += strength * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return model.eval()
