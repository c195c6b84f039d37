"""Scoring against references with SCTK markup: alternations, optional words and ignored regions."""

from dataclasses import replace
from pathlib import Path

import pytest

from asr_ft import Recording, Segment
from asr_ft.evaluation.report import ReportData, write_report
from asr_ft.scoring.comparison import compare_scores
from asr_ft.scoring.matching import match_hypotheses
from asr_ft.scoring.scores import compute_scores
from tests.support.label_files import STM_LINES_WITH_IGNORED_REGION, read_stm


def score_segments(references, *segments, normalization="none"):
    return compute_scores(
        references, match_hypotheses(references, [Recording(Path("talk.wav"), segments)]), normalization
    )


# The expected counts are those of `sclite -D` 2.10.
@pytest.mark.parametrize(
    ("reference", "hypothesis", "expected"),
    [
        ("a (uh) b", "a b", (0, 3)),
        ("a (uh) b", "a uh b", (0, 3)),
        ("a (uh) b", "a q b", (1, 3)),
        ("a { x / y z / @ } b", "a b", (0, 2)),
        ("a { x / y z / @ } b", "a y z b", (0, 4)),
        ("a { x / y z / @ } b", "a q b", (1, 2)),
        ("a { x / y z } b", "a y b", (1, 4)),
        ("a { x / { y / z } w } b", "a z w b", (0, 4)),
        ("a {x/y} b", "a y b", (0, 3)),
        ("a (two words) b", "a b", (2, 4)),
    ],
)
def test_score_matches_sclite_on_markup(tmp_path, reference, hypothesis, expected):
    assert score_segments(read_stm(tmp_path, f"mia 0 3 {reference}"), Segment(hypothesis)).totals["wer"] == expected


def test_score_normalizes_an_alternative_with_its_neighbors(tmp_path):
    references = read_stm(tmp_path, "mia 0 3 it is twenty { five / six }")
    assert score_segments(references, Segment("It's 26."), normalization="english").totals["wer"] == (0, 3)


def test_cpwer_resolves_markup(tmp_path):
    references = read_stm(tmp_path, "mia 0 3 (well) { ok / okay } then")
    assert score_segments(references, Segment("okay then", 0, 3, 0)).totals["cpwer"] == (0, 3)


@pytest.mark.parametrize(
    "segments",
    [
        [Segment("the pump is here", 0, 3), Segment("buy the soap", 4, 9), Segment("and it works", 10, 13)],
        [Segment("the pump is here buy", 0, 9), Segment("the soap and it works", 9, 13)],
        [Segment("the pump is here buy the soap and it works")],
        [Segment("the pump is here", 0, 3), Segment("buy", 2.9, 3.5), Segment("and it works", 10, 13)],
    ],
)
def test_score_skips_words_in_an_ignored_region(tmp_path, segments):
    assert score_segments(read_stm(tmp_path, *STM_LINES_WITH_IGNORED_REGION), *segments).totals["wer"] == (0, 7)


def test_score_counts_insertions_adjacent_to_an_ignored_region(tmp_path):
    segments = [Segment("the pump is here now", 0, 3), Segment("buy soap", 4, 9), Segment("so and it works", 10, 13)]
    assert score_segments(read_stm(tmp_path, *STM_LINES_WITH_IGNORED_REGION), *segments).totals["wer"] == (2, 7)


@pytest.mark.parametrize(("metric", "expected"), [("der", (0, 6)), ("cpwer", (0, 7)), ("silence", None)])
def test_metric_skips_an_ignored_region(tmp_path, metric, expected):
    segments = [Segment("the pump is here buy", 0, 5, 0), Segment("soap", 5, 9, 1), Segment("and it works", 10, 13, 0)]
    assert score_segments(read_stm(tmp_path, *STM_LINES_WITH_IGNORED_REGION), *segments).totals.get(metric) == expected


def test_score_accepts_ignored_regions_in_the_hypothesis(tmp_path):
    references = read_stm(tmp_path, *STM_LINES_WITH_IGNORED_REGION)
    scores = compute_scores(
        references, match_hypotheses(references, read_stm(tmp_path, *STM_LINES_WITH_IGNORED_REGION, name="hyp.stm"))
    )
    assert len(scores.pairs) == 1
    assert scores.totals["wer"] == (0, 7)


def test_score_pairs_parts_that_were_transcribed_separately(tmp_path):
    references = read_stm(tmp_path, *STM_LINES_WITH_IGNORED_REGION)
    hypotheses = [replace(part, segments=(Segment(f"{part.text} too", 0, 3),)) for part in references]
    assert compute_scores(references, hypotheses).totals["wer"] == (2, 7)


def test_report_compares_models_that_select_different_alternatives(tmp_path):
    references = read_stm(tmp_path, "mia 0 90 " + "{ gonna / going to } go " * 100, "wen 90 91 (yes)")
    models = {
        "base": score_segments(references, Segment("gonna stay " * 100)),
        "tuned": score_segments(references, Segment("going to go " * 100 + "yes")),
    }
    write_report(tmp_path / "report.html", ReportData("title", models, include_audio=False))
    assert compare_scores(*models.values())["wer"].change == pytest.approx(-100 / 201)
