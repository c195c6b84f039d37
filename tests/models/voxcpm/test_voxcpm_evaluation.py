"""The evaluation of a VoxCPM base model, and the cache of its outputs."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from asr_ft import Decoding, Recording, Segment, Synthesizer
from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.evaluation.comparison import BASE, TUNED, compare_models
from asr_ft.evaluation.results import HELD_OUT, EvaluationOptions
from asr_ft.models.model_source import resolve_model_source
from asr_ft.models.voxcpm.spec import VoxCPMSpec
from asr_ft.models.whisper.spec import WhisperSpec
from tests.models.voxcpm.helpers import CPU_OPTIONS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("voxcpm-evaluation")]

TEXTS = ["ships", "the valve"]


@pytest.fixture(scope="module")
def references(corpus):
    return resolve_durations([Recording(corpus / f"{index}.wav", (Segment(text),)) for index, text in enumerate(TEXTS)])


@pytest.fixture(scope="module")
def options(voxcpm_directory, whisper, tmp_path_factory):
    cache_directory = tmp_path_factory.mktemp("cache")
    return EvaluationOptions("cpu", judge=str(whisper), loss_weights={}, cache_directory=cache_directory)


@pytest.fixture(scope="module")
def source(voxcpm_directory):
    return resolve_model_source(voxcpm_directory, None, language="en", precision="float32")


@pytest.fixture(scope="module")
def first_evaluation(source, references, options):
    return evaluate_base_model(source, references, options)


def evaluate_base_model(source, references, options):
    return compare_models({BASE: source}, {HELD_OUT: references}, options).evaluations[BASE]


def spy_on_load(spec_class):
    return patch.object(spec_class, "load", autospec=True, side_effect=spec_class.load)


def test_speech_samples_follow_the_order_of_the_references(first_evaluation, voxcpm_directory):
    synthesizer = Synthesizer(voxcpm_directory, **CPU_OPTIONS)
    for speech, text in zip(first_evaluation.speech_samples, TEXTS, strict=True):
        np.testing.assert_allclose(speech.samples, synthesizer.synthesize(text).samples, atol=1e-5)


def test_full_cache_gives_the_same_evaluation_without_loading_weights(first_evaluation, source, references, options):
    with spy_on_load(VoxCPMSpec) as load_model, spy_on_load(WhisperSpec) as load_judge:
        evaluation = evaluate_base_model(source, references, options)
    assert load_model.call_count == load_judge.call_count == 0
    assert evaluation.loss == first_evaluation.loss
    assert evaluation.scores_by_dataset[HELD_OUT].to_dict() == first_evaluation.scores_by_dataset[HELD_OUT].to_dict()
    assert np.array_equal(evaluation.speech_samples[1].samples, first_evaluation.speech_samples[1].samples)


def test_changed_loss_weights_change_the_loss(first_evaluation, source, references, options):
    evaluation = evaluate_base_model(source, references, replace(options, loss_weights={"stop": 0.0}))
    assert evaluation.loss < first_evaluation.loss


def test_changed_seed_changes_the_speech(first_evaluation, source, references, options):
    evaluation = evaluate_base_model(source, references[:1], replace(options, decoding=Decoding(seed=1)))
    assert not np.array_equal(evaluation.speech_samples[0].samples, first_evaluation.speech_samples[0].samples)


def test_changed_judge_is_loaded_once_for_both_models(first_evaluation, source, references, options):
    options = replace(options, judge_options={"hotword_bonus": 2})
    with spy_on_load(VoxCPMSpec) as load_model, spy_on_load(WhisperSpec) as load_judge:
        compare_models({BASE: source, TUNED: source}, {HELD_OUT: references[:1]}, options)
    assert (load_model.call_count, load_judge.call_count) == (2, 1)
