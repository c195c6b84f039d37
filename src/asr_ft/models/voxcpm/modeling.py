"""VoxCPM's trainable modules, and its training loss on packed sequences."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedConfig

from asr_ft.models.voxcpm.collator import VoxCPMBatch
from asr_ft.models.voxcpm.upstream import import_voxcpm_module, is_voxcpm2
from asr_ft.runtime.device import disable_cudnn_attention, fork_seeded_rng
from asr_ft.runtime.patching import patch_forward, patch_rms_norms


class VoxCPMTrainingModel(nn.Module):
    """The upstream model's submodules except the VAE, under the same names, with the methods that Trainer calls."""

    def __init__(self, upstream_model: nn.Module) -> None:
        super().__init__()
        self.config = PreTrainedConfig()
        for name, child in upstream_model.named_children():
            if name != "audio_vae":
                self.add_module(name, child)

    def get_input_embeddings(self) -> nn.Module:
        return self.get_submodule("base_lm.embed_tokens")

    def save_pretrained(self, directory: str | Path, state_dict: dict[str, Tensor] | None = None, **_: Any) -> None:
        save_file(state_dict or self.state_dict(), Path(directory) / "model.safetensors", {"format": "pt"})


@dataclass(frozen=True)
class _PackedLayout:
    """The mapping from a packed sequence to a padded batch. Layers pass it to attention as `position_emb`."""

    rotary_embeddings: tuple[Tensor, Tensor] | None
    padded_indices: Tensor
    sample_count: int
    max_length: int

    def pad_states(self, states: Tensor) -> Tensor:
        """Convert `states` from [position_count, heads, head_dim] to [sample_count, heads, max_length, head_dim]."""
        padded_states = states.new_zeros(self.sample_count * self.max_length, *states.shape[1:])
        padded_states = padded_states.index_copy(0, self.padded_indices, states)
        return padded_states.unflatten(0, (self.sample_count, -1)).transpose(1, 2)

    def pack_states(self, states: Tensor) -> Tensor:
        """Convert `states` from [sample_count, heads, max_length, head_dim] to [position_count, heads * head_dim]."""
        flat_states = states.transpose(1, 2).reshape(self.sample_count * self.max_length, -1)
        return flat_states.index_select(0, self.padded_indices)


@contextmanager
def patch_packed_attention(model: Any) -> Iterator[None]:
    """Make both language models of `model` accept packed sequences. Only attention computes on padded ones."""
    with ExitStack() as stack:
        for layer in (*model.base_lm.layers, *model.residual_lm.layers):
            stack.enter_context(patch_forward(layer.self_attn, partial(_compute_packed_attention, layer.self_attn)))
        stack.enter_context(patch_rms_norms(model))
        stack.enter_context(disable_cudnn_attention())
        yield


def _compute_packed_attention(
    attention: Any, hidden_states: Tensor, position_emb: _PackedLayout, is_causal: bool
) -> tuple[Tensor, None]:
    """Replace `attention.forward`. The parameter names are upstream's, which passes them as keywords."""
    layout = position_emb
    query, key, value = (
        projection(hidden_states[0]).unflatten(-1, (-1, attention.head_dim))
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if layout.rotary_embeddings:
        apply_rotary_embeddings = import_voxcpm_module("modules.minicpm4.model").apply_rotary_pos_emb
        query, key = apply_rotary_embeddings(query, key, *layout.rotary_embeddings)
    query, key, value = map(layout.pad_states, (query, key, value))
    # Not every GPU has a memory-efficient SDPA kernel for grouped-query attention, so the KV heads are repeated.
    key = key.repeat_interleave(attention.num_key_value_groups, dim=1)
    value = value.repeat_interleave(attention.num_key_value_groups, dim=1)
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    return attention.o_proj(layout.pack_states(output))[None], None


def _run_language_model(language_model: Any, embeddings: Tensor, batch: VoxCPMBatch) -> Tensor:
    """Return the final hidden states of `language_model` for the packed `embeddings` of `batch`."""
    rotary_embeddings = None
    if language_model.rope_emb is not None:
        cos, sin = language_model.rope_emb(batch.position_ids)
        rotary_embeddings = (cos[:, None], sin[:, None])
    layout = _PackedLayout(
        rotary_embeddings, batch.padded_indices, len(batch.sequence_lengths), max(batch.sequence_lengths)
    )
    hidden_states = embeddings[None]
    for layer in language_model.layers:
        hidden_states, _ = layer(hidden_states, layout, True)
    return language_model.norm(hidden_states[0])


def embed_tokens(model: Any, token_ids: Tensor) -> Tensor:
    lm_config = model.base_lm.config
    embedding_scale = lm_config.scale_emb if lm_config.use_mup else 1
    return model.base_lm.embed_tokens(token_ids) * embedding_scale


def compute_residual_inputs(model: Any, semantic_states: Tensor, audio_embeddings: Tensor) -> Tensor:
    """Return the input of the residual LM. `audio_embeddings` is zero at text positions."""
    if is_voxcpm2(model):
        return model.fusion_concat_proj(torch.cat([semantic_states, audio_embeddings], dim=-1))
    return semantic_states + audio_embeddings


def compute_dit_condition(model: Any, semantic_states: Tensor, residual_states: Tensor) -> Tensor:
    semantic_condition = model.lm_to_dit_proj(semantic_states)
    residual_condition = model.res_to_dit_proj(residual_states)
    if is_voxcpm2(model):
        return torch.cat([semantic_condition, residual_condition], dim=-1)
    return semantic_condition + residual_condition


def compute_losses(model: Any, batch: VoxCPMBatch) -> dict[str, Tensor]:
    """Return upstream's flow matching loss (`diff`) and stop loss (`stop`), summed over the target patches of `batch`.

    Unlike upstream, this runs the local encoder only on audio positions, and the DiT only on target positions.
    """
    text_embeddings = embed_tokens(model, batch.input_ids)
    input_patches = batch.input_patches.to(text_embeddings.dtype)
    semantic_states, residual_states = _compute_hidden_states(model, batch, text_embeddings, input_patches)

    semantic_states = semantic_states[batch.target_indices]
    dit_condition = compute_dit_condition(model, semantic_states, residual_states[batch.target_indices])
    flow_loss = _compute_flow_matching_loss(model, batch, dit_condition, input_patches)
    stop_logits = model.stop_head(model.stop_actn(model.stop_proj(semantic_states)))
    stop_loss = F.cross_entropy(stop_logits.float(), batch.labels, reduction="sum")
    return {"diff": flow_loss.float() * batch.label_count, "stop": stop_loss}


def _compute_hidden_states(
    model: Any, batch: VoxCPMBatch, text_embeddings: Tensor, input_patches: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the states of the base LM, which FSQ quantizes at audio positions, and those of the residual LM."""
    audio_indices = batch.audio_indices
    audio_embeddings = model.enc_to_lm_proj(model.feat_encoder(input_patches[None]))[0].to(text_embeddings.dtype)
    input_embeddings = text_embeddings.index_copy(0, audio_indices, audio_embeddings)
    semantic_states = _run_language_model(model.base_lm, input_embeddings, batch)
    quantized_states = model.fsq_layer(semantic_states[audio_indices]).to(semantic_states.dtype)
    semantic_states = semantic_states.index_copy(0, audio_indices, quantized_states)

    scattered_embeddings = torch.zeros_like(text_embeddings).index_copy(0, audio_indices, audio_embeddings)
    residual_inputs = compute_residual_inputs(model, semantic_states, scattered_embeddings)
    return semantic_states, _run_language_model(model.residual_lm, residual_inputs, batch)


def _compute_flow_matching_loss(model: Any, batch: VoxCPMBatch, dit_condition: Tensor, input_patches: Tensor) -> Tensor:
    """Return the DiT's mean loss. Each target is also conditioned on the previous patch, or on zeros for the first."""
    device = input_patches.device
    dtype = input_patches.dtype
    scattered_patches = input_patches.new_zeros(len(batch.input_ids), *input_patches.shape[1:])
    previous_patches = scattered_patches.index_copy(0, batch.audio_indices, input_patches)[batch.target_indices]
    target_patches = batch.target_patches.to(dtype)
    # Autocast makes the squared error run in float32.
    autocast_context = nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)
    with fork_seeded_rng(batch.noise_seed, device), autocast_context:
        return model.feat_decoder.compute_loss(
            target_patches.mT.contiguous(), dit_condition, cond=previous_patches.mT.contiguous()
        )
