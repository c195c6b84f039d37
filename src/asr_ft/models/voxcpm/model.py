"""A VoxCPM model with its weights: VAE feature extraction, the training loss and speech synthesis."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_ft.audio.decode import Samples
from asr_ft.config.schema import SynthesisOptions
from asr_ft.data.feature_cache import Features
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError
from asr_ft.files import hash_file
from asr_ft.models.tts import Speech, TTSModel, VoicePrompt
from asr_ft.models.voxcpm import modeling
from asr_ft.models.voxcpm.collator import VoxCPMBatch
from asr_ft.models.voxcpm.generation import PatchRequest, generate_patches
from asr_ft.models.voxcpm.upstream import report_generation_progress
from asr_ft.models.voxcpm.vae_kernels import patch_upsampling
from asr_ft.runtime.compat import copy_module_with_children, is_compiled
from asr_ft.runtime.device import disable_cudnn_attention, fork_seeded_rng

if TYPE_CHECKING:
    from asr_ft.models.voxcpm.spec import VoxCPMSpec  # noqa: F401

# Upstream's default limit on generated patches is PATCHES_PER_TOKEN * token_count + BASE_PATCH_BUDGET.
PATCHES_PER_TOKEN = 6
BASE_PATCH_BUDGET = 10
# The audio start token, and the two tokens that enclose a voice prompt.
SPECIAL_TOKEN_COUNT = 3
# The last patch of a sample is only a target, so the local encoder would get no input from a single patch.
MIN_PATCH_COUNT = 2


@dataclass(frozen=True, eq=False)
class VoxCPMModel(TTSModel["VoxCPMSpec", VoxCPMBatch]):
    """A loaded VoxCPM model, whose `module` is a VoxCPMTrainingModel."""

    upstream_model: Any
    """The `voxcpm` package's model, which provides the VAE and the generation loop. It never has an adapter."""

    def create_windows(self, recordings: Sequence[Recording]) -> list[Recording]:
        return [recording for recording in recordings if recording.text]

    def get_extractor_fingerprint(self) -> str:
        vae_hash = hash_file(self.spec.download_vae_weights())
        return f"voxcpm latents 1 {vae_hash} {self.spec.sample_rate} {self.spec.samples_per_patch}"

    def extract_features(self, waveforms: Sequence[Samples]) -> list[Features]:
        samples_per_patch = self.spec.samples_per_patch
        features: list[Features] = []
        for waveform in waveforms:
            padding = max(MIN_PATCH_COUNT * samples_per_patch - len(waveform), -len(waveform) % samples_per_patch)
            features.append({"patches": self._encode_patches(waveform, right_padding=padding)})
        return features

    @torch.no_grad()
    def _encode_patches(self, waveform: Samples, left_padding: int = 0, right_padding: int = 0) -> Tensor:
        """Return the VAE latents of the padded `waveform`, with shape [patch_count, frames_per_patch, latent_size]."""
        audio = F.pad(torch.from_numpy(waveform), (left_padding, right_padding))[None].to(self.placement.device)
        latents = self.upstream_model.audio_vae.encode(audio, self.spec.sample_rate)[0].cpu()
        return latents.T.unflatten(0, (-1, self.spec.frames_per_patch)).contiguous()

    def patch_training_kernels(self) -> AbstractContextManager[object]:
        if self.upstream_model.feat_decoder.mean_mode:
            raise UserError(f"{self.model_config.path}: its config sets dit_mean_mode, which asr_ft cannot fine-tune.")
        return modeling.patch_packed_attention(self.module)

    def compute_losses(self, batch: VoxCPMBatch, label_smoothing: float = 0.0) -> dict[str, Tensor]:
        return modeling.compute_losses(self.module, batch)

    def compute_outputs(self, batch: VoxCPMBatch) -> Tensor:
        """Return the velocities that the DiT predicts for the target patches of `batch`."""
        outputs: list[Tensor] = []
        estimator = self.module.feat_decoder.estimator
        with estimator.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
            self.compute_losses(batch)
        return outputs[0]

    @disable_cudnn_attention()
    def synthesize(
        self,
        text: str,
        prompt: VoicePrompt | None,
        options: SynthesisOptions,
        compile_options: Mapping[str, Any] | None = None,
    ) -> Speech:
        # The submodules of `module` may have an adapter, which those of `upstream_model` lack.
        generator = copy_module_with_children(self.upstream_model, dict(self.module.named_children()))
        estimator = generator.feat_decoder.estimator
        if compile_options is not None and not is_compiled(estimator):
            estimator.compile(**compile_options)
        prompt_cache = None if prompt is None else self._build_prompt_cache(prompt)
        max_patches = self._compute_max_patches(text, prompt_cache, options.max_seconds)
        with fork_seeded_rng(options.seed, self.placement.device), report_generation_progress(generator, max_patches):
            audio, *_ = generator.generate_with_prompt_cache(
                text,
                prompt_cache,
                max_len=max_patches,
                # Upstream also limits the patches to this ratio times the token count.
                retry_badcase_ratio_threshold=max_patches,
                inference_timesteps=options.inference_timesteps,
                cfg_value=options.cfg_value,
            )
        samples = audio[0].float().numpy()
        # The tolerance of half a patch covers the rounding between the input and output sample rates.
        truncation_threshold_s = (max_patches - 0.5) * self.spec.samples_per_patch / self.spec.sample_rate
        is_truncated = len(samples) / generator.sample_rate > truncation_threshold_s
        return Speech(samples, generator.sample_rate, is_truncated)

    @disable_cudnn_attention()
    def synthesize_batch(
        self, texts: Sequence[str], prompt_waveforms: Sequence[Samples | None], options: SynthesisOptions
    ) -> list[Speech]:
        requests = []
        for text, waveform in zip(texts, prompt_waveforms, strict=True):
            prompt_cache = None if waveform is None else self._build_prompt_cache(VoicePrompt(waveform, text=None))
            prompt_patches = None if prompt_cache is None else prompt_cache["audio_feat"]
            max_patches = self._compute_max_patches(text, prompt_cache, options.max_seconds)
            requests.append(PatchRequest(self.upstream_model.text_tokenizer(text), prompt_patches, max_patches))
        with fork_seeded_rng(options.seed, self.placement.device):
            outputs = generate_patches(self.module, requests, self.spec.frames_per_patch, options)
            sample_rate = self.upstream_model.sample_rate
            return [
                Speech(self._decode_patches(patches), sample_rate, ran_away=len(patches) == request.max_patches)
                for request, patches in zip(requests, outputs, strict=True)
            ]

    @torch.inference_mode()
    def _decode_patches(self, patches: Tensor) -> Samples:
        latents = patches.flatten(0, 1).T[None].float()
        vae = self.upstream_model.audio_vae
        with patch_upsampling(vae.decoder):
            return vae.decode(latents).flatten().cpu().numpy()

    def _build_prompt_cache(self, prompt: VoicePrompt) -> dict[str, Any]:
        """Return `prompt` in upstream's format. With a transcript, generation continues it, so it is left-padded."""
        padding = -len(prompt.samples) % self.spec.samples_per_patch
        if prompt.text:
            patches = self._encode_patches(prompt.samples, left_padding=padding)
            return {"mode": "continuation", "prompt_text": prompt.text, "audio_feat": patches}
        if not self.spec.supports_audio_only_prompt:
            raise UserError("Only VoxCPM2 supports an audio-only voice prompt. Set `prompt_text` to its transcript.")
        patches = self._encode_patches(prompt.samples, right_padding=padding)
        return {"mode": "reference", "ref_audio_feat": patches, "audio_feat": patches}

    def _compute_max_patches(self, text: str, prompt_cache: dict[str, Any] | None, max_seconds: float | None) -> int:
        """Return the limit on the patches to generate for `text`, which must fit in the KV cache after the prefill."""
        encode_text = self.upstream_model.text_tokenizer
        token_count = len(encode_text(text))
        prefill_length = SPECIAL_TOKEN_COUNT
        if prompt_cache is None:
            prefill_length += token_count
        else:
            prefill_length += len(encode_text(prompt_cache.get("prompt_text", "") + text))
            prefill_length += len(prompt_cache["audio_feat"])
        remaining_length = self.spec.max_length - prefill_length
        if remaining_length < token_count:
            raise UserError(
                f"The text and the voice prompt occupy {prefill_length} of {self.spec.max_length} positions. "
                "Shorten `text` or `prompt_audio`."
            )
        if max_seconds:
            requested_patches = math.ceil(max_seconds * self.spec.sample_rate / self.spec.samples_per_patch)
        else:
            requested_patches = PATCHES_PER_TOKEN * token_count + BASE_PATCH_BUDGET
        return min(requested_patches, remaining_length)
