"""Write checkpoints with random weights and corpora of noise. Speed and memory use depend only on their shapes."""

import itertools
import json
import wave
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    AddedToken,
    AutoModelForSpeechSeq2Seq,
    GenerationConfig,
    Qwen2Tokenizer,
    VibeVoiceAcousticTokenizerFeatureExtractor,
    VibeVoiceAsrConfig,
    VibeVoiceAsrProcessor,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperProcessor,
    WhisperTokenizer,
)
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from asr_ft.models.vibevoice import prompt

WORDS = ["the", "valve", "ships", "on", "friday", "and", "we", "can", "close", "that", "item", "after", "review"]
# With the JSON syntax of each segment, these two values give VibeVoice the 5 target tokens per second of real speech.
WORDS_PER_S = 2.75
SEGMENT_DURATION_S = 12.0
SAMPLE_RATE = 16_000
WHISPER_MEL_BINS = 128
WHISPER_CONTROL_TOKENS = ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]
WHISPER_TIMESTAMPS_PER_S = 50
WHISPER_TIMESTAMP_COUNT = 1501


@dataclass(frozen=True)
class VibeVoiceShape:
    """The dimensions of a VibeVoice model. The defaults are those of the 7B model."""

    layer_count: int = 28
    hidden_size: int = 3584
    intermediate_size: int = 18944
    head_count: int = 28
    kv_head_count: int = 4
    vocab_size: int = 152064
    filter_count: int = 32
    """The number of channels in the first stage of each audio encoder."""
    depths: tuple[int, ...] = (3, 3, 3, 3, 3, 3, 8)
    """The number of blocks in each stage of an audio encoder."""


_SMALL_ENCODER: dict[str, Any] = {"filter_count": 2, "depths": (1,) * 7}
VIBEVOICE_SHAPES = {
    "7b": VibeVoiceShape(),
    # 1/14 of the layers, of the vocabulary and of the audio encoders' FLOPs.
    "slice": VibeVoiceShape(layer_count=2, vocab_size=10880, filter_count=14, depths=(1, 1, 1, 1, 1, 1, 3)),
    "narrow": VibeVoiceShape(
        layer_count=2, hidden_size=128, intermediate_size=512, head_count=2, kv_head_count=1, **_SMALL_ENCODER
    ),
    "toy": VibeVoiceShape(
        layer_count=2,
        hidden_size=64,
        intermediate_size=192,
        head_count=4,
        kv_head_count=2,
        vocab_size=512,
        **_SMALL_ENCODER,
    ),
}
WHISPER_SHAPES = {
    "large-v3": {"d_model": 1280, "layers": 32, "heads": 20, "vocab_size": 51866},
    "tiny": {"d_model": 384, "layers": 4, "heads": 6, "vocab_size": 51866},
    "toy": {"d_model": 64, "layers": 2, "heads": 2, "vocab_size": 2048},
}


def write_vibevoice(
    directory: Path, shape: VibeVoiceShape, device: str = "cpu", dtype: torch.dtype = torch.bfloat16, seed: int = 0
) -> None:
    """Write a random checkpoint of `shape` to `directory`, in the layout of `microsoft/VibeVoice-ASR-HF`."""
    tokenizer = _create_vibevoice_tokenizer()
    token_ids = tokenizer.get_vocab()
    config = _create_vibevoice_config(shape, token_ids)
    torch.manual_seed(seed)
    with torch.device(device):
        model = AutoModelForSpeechSeq2Seq.from_config(config, dtype=dtype)
    _make_audio_dependent(model)
    eos_token_id = token_ids[prompt.EOS_TOKEN]
    model.generation_config = GenerationConfig(eos_token_id=eos_token_id, pad_token_id=eos_token_id)
    model.save_pretrained(directory, max_shard_size="5GB")
    feature_extractor = VibeVoiceAcousticTokenizerFeatureExtractor()
    VibeVoiceAsrProcessor(feature_extractor, tokenizer, prompt.CHAT_TEMPLATE).save_pretrained(directory)


def write_whisper(
    directory: Path,
    d_model: int,
    layers: int,
    heads: int,
    vocab_size: int,
    device: str = "cpu",
    dtype: torch.dtype = torch.float16,
) -> None:
    """Write a random checkpoint to `directory`, with the 128 mel bins and the 100 languages of large-v3."""
    tokenizer = _create_whisper_tokenizer()
    token_ids = tokenizer.get_vocab()
    eos_token_id = token_ids["<|endoftext|>"]
    special_token_ids = {
        "decoder_start_token_id": token_ids["<|startoftranscript|>"],
        "eos_token_id": eos_token_id,
        "pad_token_id": eos_token_id,
        "bos_token_id": eos_token_id,
    }
    config = WhisperConfig(
        vocab_size=vocab_size,
        d_model=d_model,
        num_mel_bins=WHISPER_MEL_BINS,
        begin_suppress_tokens=None,
        encoder_layers=layers,
        encoder_attention_heads=heads,
        encoder_ffn_dim=4 * d_model,
        decoder_layers=layers,
        decoder_attention_heads=heads,
        decoder_ffn_dim=4 * d_model,
        **special_token_ids,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForSpeechSeq2Seq.from_config(config, dtype=dtype)
    model.generation_config = GenerationConfig(**special_token_ids, is_multilingual=True)
    model.save_pretrained(directory)
    WhisperProcessor(WhisperFeatureExtractor(feature_size=WHISPER_MEL_BINS), tokenizer).save_pretrained(directory)


def write_wav(path: Path, samples: np.ndarray, rate: int = SAMPLE_RATE) -> None:
    """Write mono `samples` in [-1, 1] to `path` as 16-bit PCM with the sample rate `rate`."""
    with wave.open(str(path), "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(rate)
        writer.writeframes((samples * 32767).astype("<i2").tobytes())


def write_corpus(directory: Path, durations_s: Iterable[float], seed: int = 0) -> None:
    """Create `directory` with a WAV file of noise and a JSON label for each of `durations_s`.

    The labels alternate between two speakers, and have the word rate of real speech.
    """
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True)
    for index, duration_s in enumerate(durations_s):
        audio_path = directory / f"{index}.wav"
        write_wav(audio_path, rng.random(round(duration_s * SAMPLE_RATE), np.float32) - 0.5)
        segment_count = max(1, round(duration_s / SEGMENT_DURATION_S))
        boundaries_s = np.linspace(0, duration_s, segment_count + 1).round(2).tolist()
        segments = []
        for turn_index, (start_s, end_s) in enumerate(itertools.pairwise(boundaries_s)):
            words = rng.choice(WORDS, round((end_s - start_s) * WORDS_PER_S))
            segments.append({"speaker": turn_index % 2, "start": start_s, "end": end_s, "text": " ".join(words) + "."})
        audio_path.with_suffix(".json").write_text(json.dumps({"audio_path": audio_path.name, "segments": segments}))


def _train_tokenizer(tokenizer_class: type, texts: Sequence[str]) -> Any:
    """Train a byte-level BPE tokenizer in which each word of `texts` is one token, as frequent words usually are."""
    trained_tokenizer = tokenizer_class().train_new_from_iterator(
        texts, vocab_size=500, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    bpe_model = json.loads(trained_tokenizer.backend_tokenizer.to_str())["model"]
    tokens = [token for token in bpe_model["vocab"] if token not in trained_tokenizer.all_special_tokens]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    return tokenizer_class(vocab=vocabulary, merges=[tuple(merge) for merge in bpe_model["merges"]])


def _create_whisper_tokenizer() -> WhisperTokenizer:
    tokenizer = _train_tokenizer(WhisperTokenizer, [" ".join(WORDS * 2)])
    special_tokens = [f"<|{name}|>" for name in ["startoftranscript", *LANGUAGES, *WHISPER_CONTROL_TOKENS]]
    tokenizer.add_special_tokens({"extra_special_tokens": special_tokens})
    timestamp_tokens = [f"<|{index / WHISPER_TIMESTAMPS_PER_S:.2f}|>" for index in range(WHISPER_TIMESTAMP_COUNT)]
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in timestamp_tokens])
    return tokenizer


def _create_vibevoice_tokenizer() -> Qwen2Tokenizer:
    segment = {"Start": 0.0, "End": 1.0, "Speaker": 0, "Content": " ".join(WORDS * 2) + "."}
    target_json = json.dumps([segment] * 2, separators=(",", ":"))
    texts = [target_json, prompt.SYSTEM_PROMPT, prompt.format_instruction("1", "")]
    tokenizer = _train_tokenizer(Qwen2Tokenizer, texts)
    tokenizer.add_special_tokens({"extra_special_tokens": list(prompt.SPECIAL_TOKENS)})
    return tokenizer


def _create_vibevoice_config(shape: VibeVoiceShape, token_ids: dict[str, int]) -> VibeVoiceAsrConfig:
    encoder_config = {
        "model_type": "vibevoice_acoustic_tokenizer_encoder",
        "num_filters": shape.filter_count,
        "depths": shape.depths,
    }
    return VibeVoiceAsrConfig(
        text_config={
            "model_type": "qwen2",
            "num_hidden_layers": shape.layer_count,
            "hidden_size": shape.hidden_size,
            "intermediate_size": shape.intermediate_size,
            "num_attention_heads": shape.head_count,
            "num_key_value_heads": shape.kv_head_count,
            "vocab_size": shape.vocab_size,
            "max_position_embeddings": 131072,
        },
        acoustic_tokenizer_encoder_config=encoder_config | {"hidden_size": 64},
        semantic_tokenizer_encoder_config=encoder_config | {"hidden_size": 128},
        audio_token_id=token_ids[prompt.AUDIO_FRAME],
        audio_bos_token_id=token_ids[prompt.AUDIO_START],
        audio_eos_token_id=token_ids[prompt.AUDIO_END],
    )


@torch.no_grad()
def _make_audio_dependent(model: Any) -> None:
    """Reinitialize the audio encoders and the LM head of `model`, so that its logits depend on the audio.

    With the initialization of transformers, the encoders output about 1e-10 for any input and the logits are uniform.
    """
    for encoder in (model.model.acoustic_tokenizer_encoder, model.model.semantic_tokenizer_encoder):
        for name, parameter in encoder.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            elif name.endswith("gamma"):
                parameter.uniform_(0.2, 0.4)
            elif "norm" in name:
                parameter.uniform_(0.8, 1.2)
            else:
                parameter.normal_(std=0.02)
        encoder.stem.conv.conv.weight.mul_(20)
    model.lm_head.weight.normal_(std=2 * model.lm_head.in_features**-0.5)
