"""The metrics, checked against hand-computed cases and against jiwer."""

from dataclasses import replace

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft.scoring.scores import compute_scores, list_available_metrics
from tests.support.scoring_inputs import WORD_SEQUENCES, make_clip, make_meeting

MEETING_REFERENCE = make_meeting(
    ("Mia", 0, 4, "a b c d"), ("Wen", 2, 6, "e f g h"), ("Mia", 20, 22, "i j"), duration_s=40
)
MEETING_HYPOTHESIS = make_meeting(
    (1, 0, 4, "a b x d"), (0, 3, 6, "e f g h"), (None, 6, 20, "[Silence]"), (1, 30, 32, "i j")
)


def compute_totals(reference, hypothesis, normalization="auto"):
    return compute_scores([reference], [hypothesis], normalization).totals


@given(WORD_SEQUENCES.filter(bool), WORD_SEQUENCES)
def test_word_error_counts_match_jiwer(reference, hypothesis):
    (counts,) = compute_scores([make_clip(reference)], [make_clip(hypothesis)], "none").counts
    expected = jiwer.process_words(reference, hypothesis)
    error_count = expected.substitutions + expected.deletions + expected.insertions
    assert counts["wer"] == counts["mer"] == (error_count, len(reference.split()))


@given(WORD_SEQUENCES.filter(bool), WORD_SEQUENCES, st.lists(st.sampled_from(["a", "b c", "e"]), min_size=1))
def test_biasing_counts_sum_to_the_wer_counts(reference, hypothesis, terms):
    (counts,) = compute_scores([make_clip(reference, *terms)], [make_clip(hypothesis)], "none").counts
    assert tuple(np.add(counts["b_wer"], counts["u_wer"])) == counts["wer"]


@pytest.mark.parametrize(
    ("reference", "hypothesis", "normalization", "primary_metric", "expected"),
    [
        ("It's twenty five, and the end..", "[Silence] it is 25 and the End", "english", "wer", (0, 6)),
        ("今天，我们用ＰｙＴｏｒｃｈ 训练", "今天 我們用pytorch训恋。", "chinese", "mer", (1, 8)),
        ("ที่นี่", "ทีนี่", "basic", "mer", (1, 6)),
        ("किताब, कल", "कताब कल", "basic", "wer", (1, 2)),
        ("Él sí está.", "el sí está", "basic", "wer", (1, 3)),
        ("機械の話です", "机械の話です", "basic", "mer", (1, 6)),
    ],
)
def test_auto_normalization_adapts_to_the_language(reference, hypothesis, normalization, primary_metric, expected):
    scores = compute_scores([make_clip(reference)], [make_clip(hypothesis)])
    assert scores.normalization == normalization
    assert scores.primary_metric == primary_metric
    assert scores.totals[primary_metric] == expected


def test_none_normalization_counts_orthographic_differences():
    assert compute_totals(make_clip("The valve, and you"), make_clip("the valve and you"), "none")["wer"] == (2, 4)


@pytest.mark.parametrize(
    ("metric", "expected"), [("b_wer", (2, 4)), ("u_wer", (0, 4)), ("hotword_recall", (1, 2)), ("false_alarms", (1, 2))]
)
def test_biasing_metric_counts_multi_token_hotwords_but_not_background_sentences(metric, expected):
    context = ("tea brew, 梅陇，Quillon", "Oskavo", "The shop is now near the park.")
    reference = make_clip("call Tea Brew at 梅陇路 now", *context)
    assert compute_totals(reference, make_clip("call tea crew at 梅陇路 Quillon now"), "basic")[metric] == expected


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("cpwer", (1, 10)),
        ("tcpwer", (5, 10)),
        ("der", (5, 10)),
        ("overlap_wer", (1, 4)),
        ("overlap_f1", (2, 3)),
        ("silence", (1, 2)),
    ],
)
def test_meeting_metric_matches_hand_computed_counts(metric, expected):
    assert compute_totals(MEETING_REFERENCE, MEETING_HYPOTHESIS)[metric] == expected


def test_diarization_metrics_are_omitted_for_a_hypothesis_without_speakers():
    segments = tuple(replace(segment, speaker=None) for segment in MEETING_HYPOTHESIS.segments)
    totals = compute_totals(MEETING_REFERENCE, replace(MEETING_HYPOTHESIS, segments=segments))
    assert totals.keys() == {"wer", "cer", "overlap_wer", "silence", "broken"}


def test_cpwer_accepts_more_hypothesis_speakers_than_meeteval():
    hypothesis = make_meeting(*((index, index, index + 1, "a") for index in range(30)))
    assert compute_totals(MEETING_REFERENCE, hypothesis)["cpwer"].numerator >= 29


@pytest.mark.parametrize(("metric", "expected"), [("broken", (2, 5)), ("silence", (1, 2)), ("wer", (41, 6))])
def test_metric_counts_degenerate_hypotheses(metric, expected):
    pairs = [
        (make_clip("a b"), make_clip("a b" + " c d" * 20)),
        (make_clip("a b"), make_clip("a b", flaws=("unparsed",))),
        (make_clip("a b"), make_clip("a b")),
        (make_clip(""), make_clip("you")),
        (make_clip("[Music]"), make_clip("[Noise]")),
    ]
    references, hypotheses = zip(*pairs, strict=True)
    assert compute_scores(references, hypotheses).totals[metric] == expected


@pytest.mark.parametrize(
    ("reference", "score_diarization", "expected_optional_metrics"),
    [
        (make_clip("a b"), True, set()),
        (make_clip("你好"), False, {"mer"}),
        (make_clip("a b", "a", "c"), False, {"b_wer", "u_wer", "hotword_recall", "false_alarms"}),
        (MEETING_REFERENCE, False, {"silence", "overlap_wer"}),
        (MEETING_REFERENCE, True, {"silence", "overlap_wer", "overlap_f1", "cpwer", "tcpwer", "der"}),
    ],
)
def test_list_available_metrics_depends_on_the_references(reference, score_diarization, expected_optional_metrics):
    metrics = list_available_metrics([reference], "auto", score_diarization)
    assert set(metrics) == {"wer", "cer", "broken"} | expected_optional_metrics
