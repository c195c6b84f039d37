"""VoxCPM checkpoints with random weights, and the baseline, which follows the training script of the upstream package.

That script has float32 weights under autocast and shuffled, padded batches, and encodes every clip in every epoch.
"""

import json
import runpy
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaTokenizerFast

from asr_ft.audio.decode import read_audio
from asr_ft.models.voxcpm.upstream import ARCHITECTURES, import_voxcpm_module
from asr_ft.testing.synthetic import WORDS

MODEL_INPUT_NAMES = ("text_tokens", "text_mask", "audio_feats", "audio_mask", "loss_mask", "position_ids", "labels")
PADDING_VALUE = -100


def write_model(directory, size):
    """Write a random checkpoint to `directory`. `size` is `0.5b`, `toy`, or `toy2` for the VoxCPM2 architecture."""
    config = _build_config(size)
    tokenizer = _build_tokenizer()
    module, model_class = _import_model_class(config)
    upstream_config = module.VoxCPMConfig.model_validate(config)
    vae_class = getattr(module, ARCHITECTURES[config["architecture"]].vae_class_name)
    torch.manual_seed(0)
    vae = vae_class(upstream_config.audio_vae_config)
    model = model_class(upstream_config, tokenizer, vae).to(getattr(torch, upstream_config.dtype))
    weights = {name: tensor for name, tensor in model.state_dict().items() if "audio_vae." not in name}
    tokenizer.save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(weights, directory / "model.safetensors")
    save_file(vae.float().state_dict(), directory / "audiovae.safetensors")


def load_model(directory, lora_settings=None, **options):
    """Load `directory` with the upstream package. `lora_settings` are the fields of its `LoRAConfig`."""
    module, model_class = _import_model_class(json.loads((directory / "config.json").read_text()))
    lora_config = module.LoRAConfig(**lora_settings) if lora_settings else None
    return model_class.from_local(str(directory), False, lora_config=lora_config, **options)


def create_collator(model):
    """Return a function that collates recordings into the inputs of `model`, with the upstream packer."""
    # The file is executed by path, because its package imports dependencies that are not installed.
    packers_path = Path(import_voxcpm_module("core").__file__).parent / "training/packers.py"
    packer_class = runpy.run_path(str(packers_path))["AudioFeatureProcessingPacker"]
    pack_batch = packer_class(1, model.config.max_length, model.patch_size, model.feat_dim, model.audio_vae)

    def pad_sequences(sequences):
        tensors = [torch.as_tensor(sequence) for sequence in sequences]
        return pad_sequence(tensors, batch_first=True, padding_value=PADDING_VALUE).to(model.device)

    def load_waveform(recording):
        return read_audio(recording.audio_path, model.audio_vae.sample_rate) if recording else torch.zeros(0)

    def collate_recordings(recordings):
        text_tokens = pad_sequences(model.text_tokenizer(recording.text) for recording in recordings)
        reference_waveforms = pad_sequences(load_waveform(recording.voice_prompt) for recording in recordings)
        waveforms = pad_sequences(map(load_waveform, recordings))
        task_ids = torch.ones(len(recordings), dtype=torch.long)
        dataset_ids = torch.zeros_like(task_ids)
        prompt_flags = [False] * len(recordings)
        batch = pack_batch(waveforms, text_tokens, task_ids, dataset_ids, prompt_flags, reference_waveforms)
        return {name: batch[name] for name in MODEL_INPUT_NAMES}

    return collate_recordings


def train(model_path, recordings, epoch_count, batch_size):
    """Train on `recordings`. Return the mean loss, and the time from the loaded weights to the last step."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = (
        load_model(model_path, {"enable_lm": True, "enable_dit": True}, training=True, device=device).to(device).train()
    )
    model.config.dtype = "bfloat16"
    start_time = time.perf_counter()
    collate_recordings = create_collator(model)
    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable_parameters, lr=1e-4, weight_decay=0.01)
    losses = []
    for _ in range(epoch_count):
        for indices in torch.randperm(len(recordings)).split(batch_size):
            inputs = collate_recordings([recordings[index] for index in indices])
            with torch.autocast(device, torch.bfloat16):
                outputs = model(**inputs)
            loss = outputs["loss/diff"] + outputs["loss/stop"]
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trainable_parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
    mean_loss = float(torch.stack(losses).mean())
    return {"seconds": time.perf_counter() - start_time, "loss": mean_loss}


def _import_model_class(config):
    """Return the upstream module and the model class for the architecture of `config`."""
    architecture = ARCHITECTURES[config["architecture"]]
    module = import_voxcpm_module(f"model.{architecture.module_name}")
    return module, getattr(module, architecture.model_class_name)


def _build_config(size):
    is_toy = size != "0.5b"
    lm_config = _build_lm_config(is_toy)
    local_transformer_config = {
        "hidden_dim": lm_config["hidden_size"],
        "ffn_dim": lm_config["intermediate_size"],
        "num_heads": lm_config["num_attention_heads"],
        "num_layers": 1 if is_toy else 4,
    }
    config = {
        "architecture": "voxcpm",
        "lm_config": lm_config,
        "max_length": lm_config["max_position_embeddings"],
        "device": "cpu",
        "encoder_config": local_transformer_config,
        "dit_config": local_transformer_config | {"cfm_config": {}},
    }
    if is_toy:
        vae_config = {"encoder_dim": 4, "latent_dim": 8, "decoder_dim": 128 if size == "toy2" else 32}
        config |= {"feat_dim": 8, "residual_lm_num_layers": 1, "dtype": "float32", "audio_vae_config": vae_config}
    if size == "toy2":
        config |= {"architecture": "voxcpm2", "residual_lm_no_rope": True}
    return config


def _build_lm_config(is_toy):
    hidden_size = 32 if is_toy else 1024
    head_count = 2 if is_toy else 16
    max_length = 512 if is_toy else 4096
    rope_factors = [1.0] * (hidden_size // head_count // 2)
    return {
        "hidden_size": hidden_size,
        "intermediate_size": 64 if is_toy else 4096,
        "num_hidden_layers": 2 if is_toy else 24,
        "num_attention_heads": head_count,
        "num_key_value_heads": 1 if is_toy else 2,
        "vocab_size": 512 if is_toy else 73448,
        "max_position_embeddings": max_length,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000,
        "use_mup": False,
        "scale_emb": 12,
        "dim_model_base": 256,
        "scale_depth": 1.4,
        "rope_scaling": {
            "type": "longrope",
            "original_max_position_embeddings": max_length,
            "long_factor": rope_factors,
            "short_factor": rope_factors,
        },
    }


def _build_tokenizer():
    """Build a BPE tokenizer with byte fallback. Its vocabulary has word tokens and a two-character Chinese token."""
    filler_tokens = [f"<filler{index}>" for index in range(102)]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    words = [*(f"▁{word}" for word in WORDS), "你好"]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    subword_tokens = dict.fromkeys([*"".join(words), *map("".join, merges)])
    tokens = ["<unk>", "<s>", "</s>", *filler_tokens, *byte_tokens, *subword_tokens]
    return LlamaTokenizerFast(vocab={token: token_id for token_id, token in enumerate(tokens)}, merges=merges)
