"""Whisper's training batches: prompts, label masking, augmentation and static shapes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from asr_ft import Recording, Segment
from asr_ft.kernels.cross_entropy import IGNORE_INDEX
from asr_ft.models.batch import TrainingSample
from asr_ft.models.whisper.features import pad_and_stack_mels
from asr_ft.models.whisper.spec_augment import SpecAugment
from asr_ft.models.whisper.word_splicing import SplicedSample
from tests.support.audio import generate_sine

MEL_AUGMENTATIONS = ["frequency_mask_fraction", "time_mask_fraction", "frequency_warp"]


def collect_sequences(model, window, samples):
    """Return each distinct (masked prompt, labeled target) text that the collator builds for `window`."""
    (features,) = model.extract_features([samples])

    def format_tokens(token_ids):
        return "".join(model.spec.processor.tokenizer.convert_ids_to_tokens(token_ids)).replace("Ġ", " ")

    sequences = set()
    for seed in range(12):
        batch = model.spec.collator([TrainingSample(window, features, np.random.default_rng(seed))])
        input_ids = batch.decoder_input_ids[0].tolist()
        labels = batch.labels[0].tolist()
        masked_count = labels.count(IGNORE_INDEX)
        assert input_ids[masked_count + 1 :] == labels[masked_count:-1]
        sequences.add((format_tokens(input_ids[: masked_count + 1]), format_tokens(labels[masked_count:])))
    return sequences


def make_sample(model, duration_s=2):
    """Return an evaluation sample of a tone with a rising amplitude."""
    tone = generate_sine(duration_s)
    (features,) = model.extract_features([tone * np.linspace(0, 1, len(tone), dtype=np.float32)])
    window = Recording(Path("a.wav"), (Segment("the valve ships " * 20),), ("valve",), duration_s, language="en")
    return TrainingSample(window, features, np.random.default_rng(2))


def collate_augmented(model, is_training, duration_s=2, **strengths):
    collator = replace(model.spec.collator, spec_augment=SpecAugment(**strengths))
    return collator([replace(make_sample(model, duration_s), is_training=is_training)])


def test_collator_masks_hotwords_with_the_sot_sequence(whisper_model):
    segments = (Segment("the valve", 0.5, 1.0), Segment("ships", 1.2, 2.0))
    window = Recording(Path("a.wav"), segments, ("Quillon", "Fenwyck"), duration_s=2, language="yue")
    prompt = "<|startofprev|> Quillon, Fenwyck<|startoftranscript|><|yue|><|transcribe|>"
    assert collect_sequences(whisper_model, window, generate_sine(2)) == {
        (prompt, "<|0.50|> the valve<|1.00|><|1.20|> ships<|2.00|><|endoftext|>"),
        (prompt + "<|notimestamps|>", " the valve ships<|endoftext|>"),
    }


def test_collator_derives_timestamps_of_an_untimed_clip_from_its_energy(whisper_model):
    window = Recording(Path("a.wav"), (Segment("review"),), duration_s=3, language="en")
    samples = np.pad(generate_sine(1), 16_000)
    targets = {target for _, target in collect_sequences(whisper_model, window, samples)}
    assert targets == {" review<|endoftext|>", "<|1.00|> review<|2.02|><|endoftext|>"}


def test_collator_target_for_silence_obeys_the_timestamp_rules(whisper_model):
    window = Recording(Path("a.wav"), duration_s=1, language="en")
    targets = {target for _, target in collect_sequences(whisper_model, window, np.zeros(16_000, np.float32))}
    assert targets == {"<|endoftext|>", "<|0.00|><|endoftext|>"}


def test_collator_reports_the_scheduled_length_of_a_spliced_sample(whisper_model):
    collator = whisper_model.spec.collator
    original_window = make_sample(whisper_model, duration_s=2).window
    spliced_sample = SplicedSample(**vars(make_sample(whisper_model, duration_s=2.5)), original_window=original_window)
    assert collator([spliced_sample]).sequence_lengths == (collator.get_sequence_length(original_window),)


@pytest.mark.parametrize("name", MEL_AUGMENTATIONS)
def test_collator_does_not_augment_evaluation_samples(whisper_model, name):
    mel = collate_augmented(whisper_model, is_training=False, **{name: 0.1}).mel
    assert torch.equal(mel, pad_and_stack_mels([make_sample(whisper_model).features["mel"]], mel.shape[2]))


@pytest.mark.parametrize("name", [*MEL_AUGMENTATIONS, "token_mask_probability"])
def test_augmentation_preserves_the_labels(whisper_model, name):
    expected = collate_augmented(whisper_model, is_training=False, **{name: 0.5}).labels
    assert torch.equal(collate_augmented(whisper_model, is_training=True, **{name: 0.5}).labels, expected)


@pytest.mark.parametrize(
    ("name", "max_bin_fraction", "max_frame_fraction"),
    [("frequency_mask_fraction", 0.2, 1), ("time_mask_fraction", 1, 0.2), ("frequency_warp", 1, 1)],
)
def test_spec_augment_changes_a_bounded_region(whisper_model, name, max_bin_fraction, max_frame_fraction):
    original_mel = collate_augmented(whisper_model, is_training=False).mel[0]
    is_changed = collate_augmented(whisper_model, is_training=True, **{name: 0.1}).mel[0] != original_mel
    assert 0 < is_changed.any(dim=1).float().mean() <= max_bin_fraction
    assert is_changed.any(dim=0).float().mean() <= max_frame_fraction
    assert not is_changed[:, -1].any(), "the padding frame was augmented"


@pytest.mark.parametrize("name", MEL_AUGMENTATIONS)
def test_spec_augment_is_finite_for_a_clip_of_one_millisecond(whisper_model, name):
    assert collate_augmented(whisper_model, is_training=True, duration_s=0.001, **{name: 0.9}).mel.isfinite().all()


def test_token_masking_replaces_only_target_text(whisper_model, prompt_builder):
    batch = collate_augmented(whisper_model, is_training=False, token_mask_probability=0.5)
    original_ids = batch.decoder_input_ids[0]
    masked_ids = collate_augmented(whisper_model, is_training=True, token_mask_probability=0.5).decoder_input_ids[0]
    is_target_text = (batch.labels[0] != IGNORE_INDEX).cumsum(0).gt(1) & (original_ids < prompt_builder.eot_id)
    is_changed = original_ids != masked_ids
    assert set(masked_ids[is_changed].tolist()) == {prompt_builder.mask_token_id}
    assert not is_changed[~is_target_text].any()
    assert 0.3 < is_changed[is_target_text].float().mean() < 0.7


@torch.no_grad()
def test_pad_to_static_shape_preserves_the_loss(whisper_model):
    batch = whisper_model.spec.collator([make_sample(whisper_model, duration_s) for duration_s in (1, 2.2)])
    padded_batch = whisper_model.spec.pad_to_static_shape(batch)
    assert padded_batch.positions.shape[1] % 64 == padded_batch.labels.shape[1] % 32 == 0
    with whisper_model.patch_training_kernels():
        torch.testing.assert_close(whisper_model.compute_losses(padded_batch), whisper_model.compute_losses(batch))
