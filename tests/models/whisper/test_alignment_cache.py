"""What the cache of word alignments reuses, and what it recomputes."""

import pytest

from asr_ft import Recording, Segment
from asr_ft.data.audio_metadata import probe_files
from asr_ft.models.whisper.alignment import ForcedAligner
from asr_ft.models.whisper.alignment_cache import CachedAligner
from asr_ft.models.whisper.padding_subsampling import FULL_PADDING, TRAINING_SUBSAMPLER


@pytest.fixture
def aligned_texts(monkeypatch):
    """Record the text of each call of `align_words`."""
    texts = []
    align_words = ForcedAligner.align_words

    def record_and_align(aligner, text, *arguments):
        texts.append(text)
        return align_words(aligner, text, *arguments)

    monkeypatch.setattr(ForcedAligner, "align_words", record_and_align)
    return texts


@pytest.fixture
def align_clip(whisper_model, corpus, tmp_path):
    def align(name="0.wav", text="the valve", language="en", model="a", subsampler=TRAINING_SUBSAMPLER):
        path = corpus / name
        (metadata,) = probe_files([path])
        clip = Recording(path, (Segment(text),), duration_s=metadata.duration.duration_s, language=language)
        aligner = ForcedAligner(whisper_model.window_encoder, subsampler)
        return CachedAligner.from_directory(tmp_path, aligner, model, {path: metadata}).align_clips([clip])

    return align


def test_cached_aligner_reuses_an_entry(align_clip, aligned_texts):
    assert align_clip() == align_clip()
    assert aligned_texts == ["the valve"]


@pytest.mark.parametrize(
    "change", [{"name": "1.wav"}, {"text": "a pump"}, {"language": "de"}, {"model": "b"}, {"subsampler": FULL_PADDING}]
)
def test_cached_aligner_recomputes_for_another_input(align_clip, aligned_texts, change):
    align_clip()
    align_clip(**change)
    assert len(aligned_texts) == 2


def test_cached_aligner_repairs_a_corrupt_entry(align_clip, tmp_path):
    expected_words = align_clip()
    (entry_path,) = tmp_path.rglob("*.alignment")
    content = entry_path.read_bytes()
    entry_path.write_bytes(content.replace(b"valve", b"value"))
    assert align_clip() == expected_words
    assert entry_path.read_bytes() == content
