"""Generate the latent patches of several sentences at once. The upstream loop supports only a batch of one."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asr_ft.config.schema import SynthesisOptions
from asr_ft.models.voxcpm.collator import AUDIO_START_ID, VOICE_PROMPT_END_ID, VOICE_PROMPT_START_ID
from asr_ft.models.voxcpm.modeling import compute_dit_condition, compute_residual_inputs, embed_tokens
from asr_ft.models.voxcpm.upstream import import_voxcpm_module
from asr_ft.runtime.patching import patch_forward

# Upstream ignores a stop prediction for an earlier patch.
MIN_GENERATED_PATCHES = 4


@dataclass(frozen=True)
class PatchRequest:
    token_ids: Sequence[int]
    prompt_patches: Tensor | None
    """The latents of an audio-only voice prompt."""
    max_patches: int


@dataclass
class _LanguageModelRunner:
    """Runs `language_model` on a left-padded batch, with a KV cache that holds only the positions in use."""

    language_model: Any
    key_mask: Tensor
    """Whether each position is not padding, with shape [batch_size, length]. It starts as the prompts' mask."""
    kv_by_layer: dict[int, Tensor] = field(default_factory=dict)

    def prefill(self, embeddings: Tensor) -> Tensor:
        length = embeddings.shape[1]
        causal_mask = self.key_mask.new_ones(length, length).tril()
        # A padding position attends to itself, because a fully masked row yields NaN in some kernels.
        diagonal = torch.eye(length, dtype=torch.bool, device=embeddings.device)
        positions = (self.key_mask.cumsum(dim=1) - 1).clamp(min=0)
        return self._run_layers(embeddings, positions, (causal_mask & self.key_mask[:, None]) | diagonal)

    def decode(self, embeddings: Tensor) -> Tensor:
        positions = self.key_mask.sum(dim=1, keepdim=True)
        self.key_mask = F.pad(self.key_mask, (0, 1), value=True)
        return self._run_layers(embeddings[:, None], positions, self.key_mask[:, None])[:, 0]

    def select_rows(self, row_indices: Tensor) -> None:
        self.key_mask = self.key_mask[row_indices]
        self.kv_by_layer = {index: states[:, row_indices] for index, states in self.kv_by_layer.items()}

    def _run_layers(self, hidden_states: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        rope = self.language_model.rope_emb
        rotary_embeddings = None if rope is None else rope(positions[:, None])
        with ExitStack() as stack:
            for layer in self.language_model.layers:
                attend = partial(self._compute_attention, layer.self_attn, mask[:, None])
                stack.enter_context(patch_forward(layer.self_attn, attend))
                hidden_states, _ = layer(hidden_states, rotary_embeddings, True)
        return self.language_model.norm(hidden_states)

    def _compute_attention(
        self, attention: Any, mask: Tensor, hidden_states: Tensor, position_emb: Any, is_causal: bool
    ) -> tuple[Tensor, None]:
        """Replace `attention.forward`. The last three parameter names are upstream's, which passes them as keywords."""
        query, key, value = (
            projection(hidden_states).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if position_emb is not None:
            apply_rotary_embeddings = import_voxcpm_module("modules.minicpm4.model").apply_rotary_pos_emb
            query, key = apply_rotary_embeddings(query, key, *position_emb)
        kv_states = torch.stack([key, value])
        if attention.layer_idx in self.kv_by_layer:
            kv_states = torch.cat([self.kv_by_layer[attention.layer_idx], kv_states], dim=3)
        self.kv_by_layer[attention.layer_idx] = kv_states
        key, value = kv_states
        # SDPA on MPS needs contiguous inputs: https://github.com/pytorch/pytorch/issues/163597
        output = F.scaled_dot_product_attention(query.contiguous(), key, value, attn_mask=mask, enable_gqa=True)
        return attention.o_proj(output.transpose(1, 2).flatten(2)), None


class _BatchState:
    """The hidden states from which `model` predicts the next patch of each unfinished request."""

    def __init__(self, model: Any, requests: Sequence[PatchRequest]) -> None:
        self.model = model
        prompts = [_embed_prompt(model, request) for request in requests]
        embeddings, is_audio, key_mask = (
            pad_sequence(list(tensors), batch_first=True, padding_side="left") for tensors in zip(*prompts, strict=True)
        )
        self.base_runner = _LanguageModelRunner(model.base_lm, key_mask)
        self.residual_runner = _LanguageModelRunner(model.residual_lm, key_mask)
        states = self.base_runner.prefill(embeddings)
        states = torch.where(is_audio[..., None], model.fsq_layer(states), states)
        residual_inputs = compute_residual_inputs(model, states, embeddings * is_audio[..., None])
        self.semantic_states = states[:, -1]
        self.residual_states = self.residual_runner.prefill(residual_inputs)[:, -1]

    def predict_stops(self) -> list[bool]:
        logits = self.model.stop_head(self.model.stop_actn(self.model.stop_proj(self.semantic_states)))
        return logits.argmax(dim=-1).bool().tolist()

    def sample_patches(self, previous_patches: Tensor, options: SynthesisOptions) -> Tensor:
        """Return one patch per row. All rows share the noise, which is what each would draw in a batch of one."""
        condition = compute_dit_condition(self.model, self.semantic_states, self.residual_states)
        previous_patches = previous_patches.mT.contiguous()
        noise = torch.randn_like(previous_patches[:1]).expand_as(previous_patches)
        times = torch.linspace(1, 0, options.inference_timesteps + 1, device=noise.device, dtype=noise.dtype)
        # This is upstream's sway sampling schedule.
        times = times + (torch.cos(torch.pi / 2 * times) - 1 + times)
        return self.model.feat_decoder.solve_euler(noise, times, condition, previous_patches, options.cfg_value).mT

    def select_rows(self, row_indices: Tensor) -> None:
        self.base_runner.select_rows(row_indices)
        self.residual_runner.select_rows(row_indices)

    def append_patches(self, patches: Tensor) -> None:
        embeddings = self.model.enc_to_lm_proj(self.model.feat_encoder(patches[:, None]))[:, 0]
        self.semantic_states = self.model.fsq_layer(self.base_runner.decode(embeddings))
        residual_inputs = compute_residual_inputs(self.model, self.semantic_states, embeddings)
        self.residual_states = self.residual_runner.decode(residual_inputs)


def _embed_prompt(model: Any, request: PatchRequest) -> tuple[Tensor, Tensor, Tensor]:
    """Return the embeddings of `[103, voice prompt, 104,] text, 101`, their audio mask and their key mask."""
    device = model.get_input_embeddings().weight.device
    token_ids = [*request.token_ids, AUDIO_START_ID]
    if request.prompt_patches is not None:
        token_ids = [VOICE_PROMPT_START_ID, VOICE_PROMPT_END_ID, *token_ids]
    embeddings = embed_tokens(model, torch.tensor(token_ids, device=device))
    audio_embeddings = embeddings[:0]
    if request.prompt_patches is not None:
        audio_embeddings = model.enc_to_lm_proj(model.feat_encoder(request.prompt_patches.to(embeddings)[None]))[0]
    embeddings = torch.cat([embeddings[:1], audio_embeddings, embeddings[1:]])
    is_audio = torch.zeros(len(embeddings), dtype=torch.bool, device=device)
    is_audio[1 : 1 + len(audio_embeddings)] = True
    return embeddings, is_audio, torch.ones_like(is_audio)


@torch.inference_mode()
def generate_patches(
    model: Any, requests: Sequence[PatchRequest], frames_per_patch: int, options: SynthesisOptions
) -> list[Tensor]:
    """Return the patches of each of `requests`, with shape [patch_count, frames_per_patch, latent_size].

    A finished request leaves the batch. The noise comes from the global RNG.
    """
    state = _BatchState(model, requests)
    request_indices = list(range(len(requests)))
    outputs: list[list[Tensor]] = [[] for _ in requests]
    patches = state.semantic_states.new_zeros(len(requests), frames_per_patch, model.feat_decoder.in_channels)
    while True:
        patches = state.sample_patches(patches, options)
        unfinished_rows = []
        for row, (index, is_stop) in enumerate(zip(request_indices, state.predict_stops(), strict=True)):
            outputs[index].append(patches[row])
            patch_count = len(outputs[index])
            has_stopped = is_stop and patch_count >= MIN_GENERATED_PATCHES
            if not has_stopped and patch_count < requests[index].max_patches:
                unfinished_rows.append(row)
        if not unfinished_rows:
            return [torch.stack(output) for output in outputs]
        if len(unfinished_rows) < len(request_indices):
            request_indices = [request_indices[row] for row in unfinished_rows]
            row_indices = torch.tensor(unfinished_rows, device=patches.device)
            patches = patches[row_indices]
            state.select_rows(row_indices)
        state.append_patches(patches)
