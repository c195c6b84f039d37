"""`asr-ft score` on files with known scores: hand-computed cases, and the published ones in ASR_FT_SCORING."""

import json
import os
from pathlib import Path

import pytest

from tests.support.constants import ROOT
from tests.support.label_files import write_files
from tests.support.subprocesses import run_python

PUBLISHED_CASES_DIRECTORY = Path(os.environ.get("ASR_FT_SCORING", ROOT.parent / "shared/data/scoring"))

# `c` is substituted and `h` is deleted: 2 errors for WER. `k` has the wrong speaker: 2 more for cpWER.
# `i j` is 20 s late, which exceeds the 5 s collar: 4 more for tcpWER.
REFERENCE_TURNS = [("Mia", 0, 4, "a b c d"), ("Wen", 4, 8, "e f g h"), ("Wen", 10, 11, "k"), ("Mia", 30, 32, "i j")]
HYPOTHESIS_TURNS = [("1", 0, 4, "a b x d"), ("0", 4, 7, "e f g"), ("1", 10, 11, "k"), ("1", 50, 52, "i j")]
MEETING_RATES = {"wer": 2 / 11, "cpwer": 4 / 11, "tcpwer": 8 / 11}


def format_stm(turns):
    return "".join(f"meeting 1 {speaker} {start_s} {end_s} {text}\n" for speaker, start_s, end_s, text in turns)


def format_seglst(turns):
    keys = ("speaker", "start_time", "end_time", "words")
    return json.dumps([{"session_id": "meeting", **dict(zip(keys, turn, strict=True))} for turn in turns])


def format_rttm(*turns):
    return "".join(
        f"SPEAKER meeting 1 {start_s} {end_s - start_s} <NA> <NA> {speaker} <NA> <NA>\n"
        for speaker, start_s, end_s in turns
    )


def format_jsonl(texts_by_id, **fields):
    return "".join(json.dumps({"id": key, "text": text, **fields}) + "\n" for key, text in texts_by_id.items())


# The reference, the hypothesis and the expected rates, by file extension.
HAND_COMPUTED_CASES = {
    "stm": (format_stm(REFERENCE_TURNS), format_stm(HYPOTHESIS_TURNS), MEETING_RATES),
    "seglst.json": (format_seglst(REFERENCE_TURNS), format_seglst(HYPOTHESIS_TURNS), MEETING_RATES),
    # In 17 s of speech, 2 s of overlap are missed, 2 s have the wrong speaker, and 1 s is a false alarm.
    "rttm": (
        format_rttm(("Mia", 0, 10), ("Wen", 8, 15)),
        format_rttm(("A", 0, 9), ("B", 9, 13), ("A", 13, 15), ("B", 16, 17)),
        {"der": 5 / 17},
    ),
    # The substituted and the inserted `quillon` are biased errors. One insertion and one deletion are unbiased.
    "jsonl": (
        format_jsonl(
            {"u1": "call quillon about the valve", "u2": "ship it to oskavo today", "u3": "oskavo is closed"},
            hotwords=["quillon", "oskavo"],
        ),
        format_jsonl(
            {"u3": "oskavo is closed", "u2": "ship to oskavo today quillon", "u1": "call quill on about the valve"}
        ),
        {"wer": 4 / 13, "u_wer": 2 / 10, "b_wer": 2 / 3},
    ),
}


def compute_rates(cli, reference_path, hypothesis_path, metrics):
    scores = json.loads(
        cli("score", "--ref", reference_path, "--hyp", hypothesis_path, "--normalize", "none", "--json")
    )
    return {metric: scores[metric]["rate"] for metric in metrics}


@pytest.mark.parametrize("extension", HAND_COMPUTED_CASES)
def test_score_matches_hand_computed_rates(cli, extension, tmp_path):
    reference, hypothesis, expected = HAND_COMPUTED_CASES[extension]
    write_files(tmp_path, {f"ref.{extension}": reference, f"hyp.{extension}": hypothesis})
    rates = compute_rates(cli, tmp_path / f"ref.{extension}", tmp_path / f"hyp.{extension}", expected)
    assert rates == pytest.approx(expected)


@pytest.mark.skipif(not PUBLISHED_CASES_DIRECTORY.is_dir(), reason="ASR_FT_SCORING is not a directory")
@pytest.mark.parametrize(
    ("name_template", "expected"),
    [
        ("meeting-{}.stm", {"cpwer": 25 / 92, "tcpwer": 25 / 92}),
        ("meeting-{}.seglst.json", {"cpwer": 25 / 92, "tcpwer": 25 / 92}),
        ("diarization-{}.rttm", {"der": 0.26393}),
        pytest.param("biasing-{}.jsonl", {"wer": 0.03654, "u_wer": 0.02371, "b_wer": 0.14077}, marks=pytest.mark.slow),
    ],
)
def test_score_matches_published_rates(cli, name_template, expected):
    reference_path = PUBLISHED_CASES_DIRECTORY / name_template.format("ref")
    hypothesis_path = PUBLISHED_CASES_DIRECTORY / name_template.format("hyp")
    assert compute_rates(cli, reference_path, hypothesis_path, expected) == pytest.approx(expected, abs=6e-6)


@pytest.fixture(scope="module")
def score_process(tmp_path_factory):
    """The result of `asr-ft score` on labels without audio, in a subprocess that fails if torch is imported."""
    files = {
        "ref.stm": "m 1 Mia 0 2 it is the valve\nm 1 Wen 2 3 and you\nn 1 Mia 0 1 missing\n",
        "hyp/m.txt": "[00:00.00 - 00:03.00] Speaker 0: It's the valve, and you.\n",
    }
    directory = write_files(tmp_path_factory.mktemp("score"), files)
    script = "import sys; from asr_ft.cli import main; main(); assert 'torch' not in sys.modules"
    return run_python("-c", script, "score", "--ref", directory / "ref.stm", "--hyp", directory / "hyp", "--json")


@pytest.mark.slow
def test_score_does_not_import_torch(score_process):
    assert score_process.returncode == 0, score_process.stderr


@pytest.mark.slow
def test_score_warns_only_about_the_unmatched_reference(score_process):
    assert score_process.stderr == "1 references have no hypothesis, and count as deletions:\n  n\n"


@pytest.mark.slow
def test_score_computes_metrics_without_audio(score_process):
    scores = json.loads(score_process.stdout)
    assert scores["normalization"] == "english"
    assert scores["wer"] == {"errors": 1, "length": 7, "rate": 1 / 7}
    assert scores["cpwer"]["errors"] == 5
    assert scores["der"]["rate"] == 0.5
