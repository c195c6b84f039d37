"""The Whisper baselines: Seq2SeqTrainer with PEFT on clips padded to 30 s, upstream `generate`, and faster-whisper."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from peft import LoraConfig, get_peft_model
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, WhisperForConditionalGeneration, WhisperProcessor

from asr_ft.audio.decode import read_audio
from asr_ft.runtime.device import resolve_device, resolve_dtype

SAMPLE_RATE = 16_000
IGNORE_INDEX = -100
# One repetition loop that reaches the decoder's limit would add about 25 points of WER on a small test set.
MAX_NEW_TOKENS = 64


def compute_log_mel(processor, recording, device="cpu"):
    """Return the log-mel spectrogram of `recording`, padded to 30 s."""
    samples = read_audio(recording.audio_path, SAMPLE_RATE)
    inputs = processor.feature_extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt", device=device)
    return inputs.input_features[0]


def train(model_path, recordings, output_directory, language="en", should_merge=False, **trainer_settings):
    """Train a rank-32 adapter with the default schedule of asr_ft, in the fastest precision of the device.

    Return the mean loss, and the time from the loaded weights to the last step. Features are computed once for all
    epochs. If `should_merge` is set, the merged model is saved to `output_directory`.
    """
    device = resolve_device()
    dtype = resolve_dtype("auto", device)
    processor = WhisperProcessor.from_pretrained(model_path, language=language, task="transcribe")
    arguments = Seq2SeqTrainingArguments(
        output_directory,
        learning_rate=1e-3,
        warmup_steps=0.1,
        bf16=dtype == torch.bfloat16,
        use_cpu=device.type == "cpu",
        save_strategy="no",
        remove_unused_columns=False,
        disable_tqdm=True,
        **trainer_settings,
    )
    # On a GPU, frozen weights in bfloat16 avoid the casts and halve the memory traffic.
    weight_dtype = dtype if device.type == "cuda" else torch.float32
    model = WhisperForConditionalGeneration.from_pretrained(model_path, dtype=weight_dtype, use_kernels=False)
    model.to(device)

    start_time = time.perf_counter()
    examples = []
    for recording in recordings:
        # The model prepends the start token itself.
        label_ids = processor.tokenizer(recording.text).input_ids[1:]
        examples.append((compute_log_mel(processor, recording, device.type), torch.tensor(label_ids)))
    torch.manual_seed(arguments.seed)
    model = get_peft_model(model, LoraConfig(r=32, lora_alpha=64, target_modules=["q_proj", "v_proj"]))
    loss = Seq2SeqTrainer(model, arguments, _collate_examples, examples).train().training_loss
    elapsed_s = time.perf_counter() - start_time
    if should_merge:
        model.merge_and_unload().save_pretrained(output_directory)
        processor.save_pretrained(output_directory)
    return {"seconds": elapsed_s, "loss": loss}


def _collate_examples(examples):
    features, labels = zip(*examples, strict=True)
    padded_labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=IGNORE_INDEX)
    return {"input_features": torch.stack(features), "labels": padded_labels}


def transcribe(model_path, recordings, language, batch_size=8):
    """Return the transcripts of `recordings` from the greedy search of transformers, with padding to 30 s."""
    device = resolve_device()
    dtype = resolve_dtype("auto", device)
    processor = WhisperProcessor.from_pretrained(model_path)
    model = WhisperForConditionalGeneration.from_pretrained(model_path, dtype=dtype, use_kernels=False).to(device)
    texts = []
    for start_index in range(0, len(recordings), batch_size):
        batch = recordings[start_index : start_index + batch_size]
        features = torch.stack([compute_log_mel(processor, recording) for recording in batch])
        token_ids = model.generate(
            features.to(device, dtype), language=language, task="transcribe", max_new_tokens=MAX_NEW_TOKENS
        )
        texts += processor.batch_decode(token_ids, skip_special_tokens=True)
    return texts


def measure_faster_whisper_clips(ct2_directory, recordings, language):
    """Transcribe `recordings` with faster-whisper's fastest settings for clips. The time excludes loading the model.

    Those settings are greedy search, no temperature fallback, and one worker per core.
    """
    from faster_whisper import WhisperModel

    core_count = torch.get_num_threads()
    model = WhisperModel(str(ct2_directory), device="cpu", compute_type="int8", cpu_threads=1, num_workers=core_count)
    options = {"language": language, "beam_size": 1, "temperature": 0, "max_new_tokens": MAX_NEW_TOKENS}

    def transcribe_clip(recording):
        segments, _ = model.transcribe(str(recording.audio_path), **options)
        return "".join(segment.text for segment in segments)

    # faster-whisper runs the garbage collector after each file. Traversing torch's objects would double its time.
    gc.freeze()
    start_time = time.perf_counter()
    with ThreadPoolExecutor(core_count) as pool:
        texts = list(pool.map(transcribe_clip, recordings))
    return {"seconds": time.perf_counter() - start_time, "texts": texts}


def measure_faster_whisper_long_form(ct2_directory, language, audio_path, is_batched):
    """Transcribe `audio_path` with greedy search and no temperature fallback. The batched pipeline splits it by VAD."""
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(str(ct2_directory), device="cpu", compute_type="int8", cpu_threads=torch.get_num_threads())
    options = {"language": language, "beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
    gc.freeze()
    start_time = time.perf_counter()
    pipeline = BatchedInferencePipeline(model) if is_batched else model
    segments, _ = pipeline.transcribe(str(audio_path), **options)
    text = "".join(segment.text for segment in segments)
    return {"seconds": time.perf_counter() - start_time, "text": text}
