"""Checkpoints and adapters with random weights, which several benchmark processes reuse."""

import shutil
from functools import partial

import peft
import torch
from transformers import VibeVoiceAsrConfig, VibeVoiceAsrForConditionalGeneration

from asr_ft.testing import synthetic
from bench import baseline_vibevoice, baseline_voxcpm
from bench.harness import get_device, run_in_subprocess


def select_size(options, cuda_size, cpu_size):
    """Return the name of the model size to benchmark: `toy` with --toy, and otherwise the size for the device."""
    if options.toy:
        return "toy"
    return cuda_size if get_device() == "cuda" else cpu_size


def ensure_checkpoint(directory, write_checkpoint):
    """Return `directory`, after calling `write_checkpoint(path)` if it does not exist yet.

    The checkpoint gets its final name only when complete, so that an interrupted write is never reused.
    """
    if not directory.exists():
        staging_directory = directory.with_name(f"{directory.name}.partial")
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(parents=True)
        write_checkpoint(staging_directory)
        staging_directory.rename(directory)
    return directory


def ensure_vibevoice_checkpoint(options, size):
    shape = synthetic.VIBEVOICE_SHAPES[size]
    write_checkpoint = partial(run_in_subprocess, synthetic.write_vibevoice, shape=shape, device=get_device())
    return ensure_checkpoint(options.checkpoint_dir / f"vibevoice-{size}", write_checkpoint)


def ensure_whisper_checkpoint(options, size):
    shape = synthetic.WHISPER_SHAPES[size]
    write_checkpoint = partial(run_in_subprocess, synthetic.write_whisper, **shape, device=get_device())
    return ensure_checkpoint(options.checkpoint_dir / f"whisper-{size}", write_checkpoint)


def ensure_voxcpm_checkpoint(options, size):
    write_checkpoint = partial(run_in_subprocess, baseline_voxcpm.write_model, size=size)
    return ensure_checkpoint(options.checkpoint_dir / f"voxcpm-{size}", write_checkpoint)


def write_vibevoice_adapter(model_path, adapter_directory):
    """Write a random LoRA adapter of rank 16 for the model at `model_path`, without loading its weights."""
    with torch.device("meta"):
        meta_model = VibeVoiceAsrForConditionalGeneration(VibeVoiceAsrConfig.from_pretrained(model_path))
    lora_config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=baseline_vibevoice.TARGET_MODULES)
    peft_model = peft.get_peft_model(meta_model, lora_config)
    state_dict = {
        name: 0.01 * torch.randn(parameter.shape)
        for name, parameter in peft_model.named_parameters()
        if "lora_" in name
    }
    peft_model.save_pretrained(adapter_directory, state_dict=state_dict, save_embedding_layers=False)
