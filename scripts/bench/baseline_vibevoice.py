"""The VibeVoice baselines, which use only transformers and PEFT.

The default is Microsoft's recipe: activation checkpointing in every layer, audio decoded and encoded at every step,
and logits for every position. The optimized variant adds dataloader workers, and Liger's kernels and fused loss.
"""

import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoProcessor, Trainer, TrainingArguments, VibeVoiceAsrForConditionalGeneration

from asr_ft.audio.decode import read_audio
from asr_ft.models.vibevoice.prompt import SAMPLE_RATE, format_target_json

TARGET_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
DATALOADER_WORKER_COUNT = 8
IGNORE_INDEX = -100


def build_batch(processor, recording):
    """Return a batch with only `recording`, which therefore has no padding. The labels mask the prompt."""
    samples = read_audio(recording.audio_path, SAMPLE_RATE)
    inputs = processor.apply_transcription_request(samples, prompt="\n".join(recording.context) or None)
    target_text = f"<|im_start|>assistant\n{format_target_json(recording)}<|im_end|>\n<|endoftext|>"
    target_ids = processor.tokenizer(target_text, return_tensors="pt").input_ids
    return {
        "input_ids": torch.cat([inputs.input_ids, target_ids], dim=1),
        "labels": torch.cat([torch.full_like(inputs.input_ids, IGNORE_INDEX), target_ids], dim=1),
        "input_values": inputs.input_values,
        "padding_mask": inputs.padding_mask,
    }


class LigerTrainer(Trainer):
    """A `Trainer` that applies Liger's fused linear cross-entropy to the labeled positions only."""

    def compute_loss(self, model, inputs, num_items_in_batch):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        base_model = model.get_base_model()
        labels = inputs.pop("labels")[0, 1:]
        with self.accelerator.autocast():
            hidden_states = base_model.model(**inputs, use_cache=False).last_hidden_state[0, :-1]
        label_mask = labels != IGNORE_INDEX
        loss_function = LigerFusedLinearCrossEntropyLoss(reduction="sum")
        loss = loss_function(base_model.lm_head.weight, hidden_states[label_mask], labels[label_mask])
        return loss / num_items_in_batch


def train(model_path, recordings, output_directory, epoch_count, is_optimized):
    """Train on `recordings`. Return the mean loss, and the time from the loaded weights to the last step."""
    arguments = TrainingArguments(
        output_directory,
        num_train_epochs=epoch_count,
        learning_rate=1e-4,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        activation_checkpointing=True,
        dataloader_num_workers=DATALOADER_WORKER_COUNT if is_optimized else 0,
        dataloader_persistent_workers=is_optimized,
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    processor = AutoProcessor.from_pretrained(model_path)
    model = VibeVoiceAsrForConditionalGeneration.from_pretrained(
        model_path, dtype=torch.bfloat16, device_map={"": arguments.device}, use_kernels=False
    )
    start_time = time.perf_counter()
    if is_optimized:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen2

        apply_liger_kernel_to_qwen2(model=model.model.language_model, fused_linear_cross_entropy=False)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules=TARGET_MODULES))
    trainer_class = LigerTrainer if is_optimized else Trainer
    trainer = trainer_class(model, arguments, lambda batch: build_batch(processor, *batch), recordings)
    loss = trainer.train().training_loss
    return {"seconds": time.perf_counter() - start_time, "loss": loss}
