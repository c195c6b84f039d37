"""The mean latents of the two frozen audio encoders: 192 values per frame, which replace the audio in later steps."""

from collections.abc import Generator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import VibeVoiceAcousticTokenizerFeatureExtractor

from asr_ft.audio.decode import Samples
from asr_ft.data.feature_cache import Features
from asr_ft.models.speech_llm.collator import SAMPLE_COUNT_FEATURE
from asr_ft.models.vibevoice.encoder_kernels import FusedEncoderBlocks
from asr_ft.models.vibevoice.prompt import FRAME_SAMPLES, count_frames
from asr_ft.runtime.fast_path import FastPathGuard

# The frame count of one forward pass, summed over a batch, by device type. The convolutions carry their state
# from one chunk to the next.
CHUNK_FRAMES = {"cpu": 150}
DEFAULT_CHUNK_FRAMES = 900
# The energy is summed in blocks of this many samples, which bounds the size of the temporary squares.
ENERGY_BLOCK_SAMPLES = 1 << 22
PROBE_CHUNK_FRAMES = 4
PROBE_AMPLITUDE = 0.05


class AudioEncoder:
    """Runs the acoustic and the semantic encoder of `model`, which is a transformers VibeVoiceAsrModel."""

    def __init__(self, model: Any, extractor: VibeVoiceAcousticTokenizerFeatureExtractor) -> None:
        self.encoders = {"acoustic": model.acoustic_tokenizer_encoder, "semantic": model.semantic_tokenizer_encoder}
        self.extractor = extractor
        self.device = model.device
        self.dtype = model.acoustic_tokenizer_encoder.dtype
        self.chunk_frames = CHUNK_FRAMES.get(self.device.type, DEFAULT_CHUNK_FRAMES)
        # On a CPU, the upstream blocks are faster than the fused ones.
        self.fused_blocks_guard = FastPathGuard("the fused audio encoder", self.dtype, self.device.type == "cuda")

    def compute_fingerprint(self) -> str:
        """Return the feature cache's identifier of the encoders' weights and the extractor's settings."""
        digest = xxhash.xxh3_128()
        for encoder in self.encoders.values():
            for tensor in encoder.state_dict().values():
                digest.update(tensor.flatten().view(torch.uint8).cpu().numpy().data)
        return f"vibevoice means 1 {digest.hexdigest()} {self.extractor.to_json_string()}"

    def __call__(self, waveforms: Sequence[Samples]) -> list[Features]:
        """Return the features of `waveforms`. Short clips are batched: the causal encoders ignore right padding."""
        features_by_index: dict[int, Features] = {}
        pending_indices = sorted(range(len(waveforms)), key=lambda index: -len(waveforms[index]))
        while pending_indices:
            max_frame_count = count_frames(len(waveforms[pending_indices[0]]))
            batch_size = max(1, self.chunk_frames // max_frame_count)
            batch_indices = pending_indices[:batch_size]
            del pending_indices[:batch_size]
            batch_features = _run_to_completion(self.encode_in_steps([waveforms[index] for index in batch_indices]))
            features_by_index.update(zip(batch_indices, batch_features, strict=True))
        return [features_by_index[index] for index in range(len(waveforms))]

    @torch.no_grad()
    def encode_in_steps(self, waveforms: Sequence[Samples]) -> Generator[None, None, list[Features]]:
        """Return the features of `waveforms`, which form one batch, and yield after each chunk of them."""
        max_frame_count = count_frames(max(map(len, waveforms)))
        padded_audio = torch.zeros(len(waveforms), 1, max_frame_count * FRAME_SAMPLES, device=self.device)
        for row_index, waveform in enumerate(waveforms):
            samples = padded_audio[row_index, 0, : len(waveform)]
            samples.copy_(torch.from_numpy(waveform))
            self._normalize_loudness(samples)
        latents_by_name = {}
        for name, encoder in self.encoders.items():
            run_probe = partial(self._run_probe, encoder)
            is_fused = self.fused_blocks_guard.verify(name, partial(run_probe, True), partial(run_probe, False))
            chunks = padded_audio.split(self.chunk_frames * FRAME_SAMPLES, dim=-1)
            latents_by_name[name] = yield from self._run_encoder(encoder, chunks, is_fused)
        batch_features = []
        for row_index, waveform in enumerate(waveforms):
            frame_count = count_frames(len(waveform))
            features = {name: latents[row_index, :frame_count].clone() for name, latents in latents_by_name.items()}
            features[SAMPLE_COUNT_FEATURE] = torch.tensor(len(waveform))
            batch_features.append(features)
        return batch_features

    def _run_encoder(self, encoder: Any, chunks: Sequence[Tensor], is_fused: bool) -> Generator[None, None, Tensor]:
        """Return the latents of consecutive `chunks` on the CPU, with the shape [batch, frames, latent_dim]."""
        patch_encoder = FusedEncoderBlocks(encoder).patch_encoder if is_fused else nullcontext
        padding_cache = None
        latent_chunks = []
        for chunk in chunks:
            with patch_encoder():
                output = encoder(chunk.to(self.dtype), padding_cache=padding_cache, use_cache=True)
            padding_cache = output.padding_cache
            latent_chunks.append(output.latents)
            yield
        return torch.cat(latent_chunks, dim=1).cpu()

    def _run_probe(self, encoder: Any, is_fused: bool) -> Tensor:
        """Return the latents of two chunks of fixed noise, as one row."""
        noise = torch.randn(2, 1, 1, PROBE_CHUNK_FRAMES * FRAME_SAMPLES, generator=torch.Generator().manual_seed(0))
        chunks = (PROBE_AMPLITUDE * noise).to(self.device).unbind()
        return _run_to_completion(self._run_encoder(encoder, chunks, is_fused)).flatten()

    def _normalize_loudness(self, samples: Tensor) -> None:
        """Apply the extractor's loudness normalization to `samples` in place. The extractor would make five copies."""
        if not self.extractor.normalize_audio:
            return
        epsilon = self.extractor.eps
        energy = torch.stack([block.square().sum() for block in samples.split(ENERGY_BLOCK_SAMPLES)]).sum()
        rms = (energy / len(samples)).sqrt()
        target_rms = 10 ** (self.extractor.target_dB_FS / 20)
        samples *= target_rms / (rms + epsilon)
        peak = torch.maximum(samples.max(), -samples.min())
        samples /= torch.where(peak > 1, peak + epsilon, 1)


def _run_to_completion[Result](steps: Generator[None, None, Result]) -> Result:
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value
