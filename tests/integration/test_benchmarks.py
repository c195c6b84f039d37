"""The benchmarks run at toy size, and both sides of a comparison do the same work."""

import json
import os

import pytest

from tests.support.subprocesses import run_python_checked

CASES = [
    "vibevoice",
    "vibevoice-hour",
    "vibevoice-decoding",
    "vibevoice-export",
    "whisper-clips",
    "whisper-steps",
    "voxcpm",
    "data-check",
    "data-manifest",
    "data-window",
]
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("benchmarks")]


@pytest.fixture(scope="module")
def results():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return json.loads(run_python_checked("scripts/benchmark.py", "--toy", *CASES, env=environment))


@pytest.mark.parametrize(("case", "key", "expected"), [("data-check", "clips", 20), ("data-manifest", "rows", 1000)])
def test_data_benchmark_reads_every_item(results, case, key, expected):
    assert results[case][0][key] == expected


def test_hour_benchmark_computes_a_loss(results):
    assert results["vibevoice-hour"][0]["loss"] > 0


@pytest.mark.parametrize("case", ["voxcpm", "vibevoice-decoding"])
def test_benchmark_measures_both_sides(results, case):
    assert {row["side"] for row in results[case]} >= {"stock", "ours"}


@pytest.mark.parametrize("case", ["vibevoice", "whisper-clips"])
def test_training_benchmark_reaches_the_baseline_loss(results, case):
    baseline, *_, optimized = results[case]
    assert [baseline["side"], optimized["side"]] == ["stock", "ours"]
    assert optimized["loss"] == pytest.approx(baseline["loss"], rel=0.05)
