"""A LoRA rank sweep, from the command line to its ranking table and its HTML report."""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from asr_ft.cli import main

pytestmark = pytest.mark.slow

RUN_NAMES = ["lora.r=4", "lora.r=8", "lora.r=16", "lora.r=32"]


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("sweep")


@pytest.fixture(scope="module", autouse=True)
def output_lines(vibevoice, corpus, sweep_directory, tmp_path_factory):
    """Run the sweep once. The last lines of its standard output are the runs, the base model and the report's path."""
    overrides = [f"model.path={vibevoice}", f"data.dir={corpus}", f"data.eval_dir={corpus / '0.json'}"]
    overrides.append(f"data.cache_dir={tmp_path_factory.mktemp('cache')}")
    with redirect_stdout(io.StringIO()) as stdout:
        exit_code = main(["train", "sweep=rank", *overrides, f"output_dir={sweep_directory}", "trainer.max_steps=1"])
    assert exit_code == 0
    return stdout.getvalue().splitlines()[-len(RUN_NAMES) - 2 :]


def test_sweep_evaluates_the_base_model_only_in_its_first_run(sweep_directory):
    logs = [path.read_text() for path in sorted(sweep_directory.glob("*/train.log"))]
    assert ["Read 1 of 1 transcripts from the cache" in log for log in logs] == [False, True, True, True]


def test_ranking_table_lists_every_run_above_the_base_model(output_lines):
    *run_names, last_name = (line.split()[0] for line in output_lines[:-1])
    assert sorted(run_names) == sorted(RUN_NAMES)
    assert last_name == "base"


def test_ranking_table_is_sorted_by_error_rate(output_lines):
    rates = [float(line.split()[1].rstrip("%")) for line in output_lines[: len(RUN_NAMES)]]
    assert rates == sorted(rates)


def test_sweep_report_plots_a_point_for_each_run(output_lines):
    first_series, *_ = re.findall(r"<g .*?</g>", Path(output_lines[-1]).read_text(), re.DOTALL)
    assert first_series.count("<circle ") == len(RUN_NAMES)


def test_sweep_report_links_to_the_report_of_a_run(output_lines, page):
    page.goto(f"file://{output_lines[-1]}")
    page.click("text=lora.r=8 >> nth=-1")
    assert page.title() == "1-lora.r=8"
