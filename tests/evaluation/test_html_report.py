"""The HTML reports. The layout, the escaping and the audio playback are checked in a real browser."""

import shutil
from dataclasses import replace

import jinja2
import pytest

from asr_ft import Segment
from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.data.readers import read_recordings
from asr_ft.evaluation.report import ReportData, write_report, write_sweep_report
from asr_ft.evaluation.report.audio_samples import AudioComparison
from asr_ft.evaluation.report.metric_descriptions import METRIC_DESCRIPTIONS
from asr_ft.scoring.metrics import METRIC_DISPLAY_NAMES
from asr_ft.scoring.scores import compute_scores
from asr_ft.testing.synthetic import SAMPLE_RATE
from tests.support.audio import generate_sine
from tests.support.constants import TOY_DATASET
from tests.support.scoring_inputs import make_clip, make_meeting

MARKUP = "<img/src=x><script>document.title=1</script>"
SWEEP_ROWS = [
    {
        "swept": [f"lora.r={rank}"],
        "score": 1 / rank,
        "rank": rank,
        "trainable_parameters": 1,
        "seconds": 1,
        "report": "a",
    }
    for rank in (8, 4)
]


def corrupt_transcript(recording, word_count):
    """Replace the first `word_count` words of `recording` with MARKUP."""
    first_segment, *other_segments = recording.segments
    words = [MARKUP] * word_count + first_segment.text.split()[word_count:]
    return replace(recording, segments=(replace(first_segment, text=" ".join(words)), *other_segments))


@pytest.fixture(scope="module")
def references():
    """The toy test set, with MARKUP as an ID, a source and a speaker."""
    recordings = resolve_durations(read_recordings([TOY_DATASET / "test"]))
    recordings = [
        replace(recording, source=MARKUP if index % 2 else "粤语", id=MARKUP)
        for index, recording in enumerate(recordings)
    ]
    recordings[1] = replace(recordings[1], segments=(*recordings[1].segments, Segment("好", 0, 1, MARKUP)))
    return recordings


@pytest.fixture(scope="module")
def models(references):
    """The tuned model is worse than the base model on the first recording, and better on all others."""
    base_hypotheses = [corrupt_transcript(reference, 2) for reference in references]
    tuned_hypotheses = [corrupt_transcript(references[0], 4), *references[1:]]
    return {
        "base": compute_scores(references, base_hypotheses, "none"),
        "tuned": compute_scores(references, tuned_hypotheses, "none"),
    }


@pytest.fixture(scope="module")
def report_paths(models, references, tmp_path_factory):
    """The ASR report and the TTS report of `models`, and a sweep report with an override that has no line break."""
    directory = tmp_path_factory.mktemp("reports")
    paths = {kind: directory / f"{kind}.html" for kind in ("asr", "tts", "sweep")}
    history = [{"step": step, "loss": 1 / step, "eval_mer": 0.5 / step} for step in range(1, 9)]
    write_report(paths["asr"], ReportData(MARKUP, models, models, history, {"Base model": MARKUP}))
    comparison = AudioComparison(references[0], {"tuned": (generate_sine(0.1), SAMPLE_RATE)})
    write_report(paths["tts"], ReportData("title", models, audio_samples=[comparison]))
    rows = [row | {"swept": [*row["swept"], f"data.dir={'x' * 120}"]} for row in SWEEP_ROWS]
    write_sweep_report(paths["sweep"], "wer+0.3*hotword_recall", rows, 0.5)
    return paths


@pytest.fixture(scope="module")
def report_page(report_paths):
    """The report of `models` in one browser for the entire module. Any request that is not for a file is an error."""
    from playwright.sync_api import sync_playwright

    requested_urls = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("google-chrome"))
        page = browser.new_page()
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(report_paths["asr"].as_uri())
        yield page
        browser.close()
    assert all(url.startswith(("file:", "data:")) for url in requested_urls)


@pytest.mark.slow
def test_report_starts_with_the_change_of_the_primary_metric(report_page, models):
    base_rate = models["base"].totals["mer"].rate
    tuned_rate = models["tuned"].totals["mer"].rate
    expected = f"Mixed error rate {base_rate:.1%} → {tuned_rate:.1%}: better"
    assert report_page.inner_text(".lead").split() == expected.split()


@pytest.mark.slow
def test_report_escapes_markup(report_page):
    assert report_page.title() == MARKUP
    assert report_page.locator("img, script").count() == 0


@pytest.mark.slow
def test_report_plots_each_series_of_the_history(report_page):
    assert report_page.locator("#curves polyline").count() == 2


@pytest.mark.slow
def test_report_shows_the_diffs_of_the_worsened_passage(report_page):
    assert report_page.locator("#most-worsened .example").count() == 1
    assert report_page.locator("#most-worsened .example ins").all_inner_texts() == [MARKUP] * 6


@pytest.mark.slow
@pytest.mark.parametrize("section", ["general", "by-source", "by-speaker", "confusions", "most-improved", "timelines"])
def test_report_renders_section(report_page, section):
    assert report_page.locator(f"#{section}").bounding_box()["height"] > 50


@pytest.mark.slow
def test_report_plays_the_audio_of_an_example(report_page, references):
    # Browsers allow playback only after a user gesture.
    report_page.click("h1")
    player = report_page.locator("#most-worsened audio")
    duration_s = player.evaluate("async audio => { await audio.play(); return audio.duration }")
    assert abs(duration_s - references[0].known_duration_s) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("width", [320, 390, 832])
@pytest.mark.parametrize("kind", ["asr", "tts", "sweep"])
def test_report_shows_every_verdict_without_horizontal_scrolling(report_page, report_paths, kind, width):
    with report_page.context.browser.new_page(viewport={"width": width, "height": 700}) as page:
        page.goto(report_paths[kind].as_uri())
        verdict_boxes = [verdict.bounding_box() for verdict in page.locator(".lead, .verdict").all()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert len(verdict_boxes) > 1
    assert all(0 <= box["x"] < box["x"] + box["width"] <= width for box in verdict_boxes)
    assert verdict_boxes[0]["y"] + verdict_boxes[0]["height"] < 700


@pytest.mark.slow
def test_table_of_contents_lists_every_section_in_order(report_page):
    assert report_page.locator("nav a").all_inner_texts() == report_page.locator("h2").all_inner_texts()


@pytest.mark.slow
def test_table_of_contents_scrolls_to_a_section(report_page):
    report_page.click("nav >> text=Most improved")
    assert report_page.locator("#most-improved h2").bounding_box()["y"] == pytest.approx(0, abs=50)


@pytest.mark.slow
def test_score_table_defines_its_metrics(report_page):
    row_header = report_page.locator("#scores tbody th", has_text="Character error rate (CER)")
    assert METRIC_DESCRIPTIONS["cer"].definition in row_header.inner_text()


@pytest.mark.slow
@pytest.mark.parametrize("tag", ["del", "ins"])
def test_diff_legend_has_the_style_of_the_diffs(report_page, tag):
    get_style = "element => ['color', 'textDecorationLine'].map(name => getComputedStyle(element)[name])"
    legend_style = report_page.locator(f"#most-worsened .legend {tag}").first.evaluate(get_style)
    assert legend_style == report_page.locator(f"#most-worsened .example {tag}").first.evaluate(get_style)


def test_every_metric_has_a_description():
    assert set(METRIC_DESCRIPTIONS) == {*METRIC_DISPLAY_NAMES, "loss"}


@pytest.fixture(scope="module")
def truncated_report_html(tmp_path_factory):
    """A report of 25 sources with 30 speakers, in which every list exceeds its maximum length."""
    references = [make_clip(f"word{index}", source=f"source{index}") for index in range(21)]
    hypotheses = [make_clip("loop " * 400), *(make_clip("other") for _ in references[1:])]
    for index in range(4):
        turns = [(f"name{number}", number / 2, number / 2 + 0.4, "yes") for number in range(30)]
        references.append(make_meeting(*turns, source=f"meeting{index}"))
        hypotheses.append(references[-1])
    models = {"model": compute_scores(references, hypotheses, "none")}
    history = [{"step": step, "loss": 1.0} for step in range(1, 401)]
    path = tmp_path_factory.mktemp("truncated") / "report.html"
    write_report(path, ReportData("title", models, history=history, include_audio=False))
    return path.read_text()


@pytest.mark.parametrize(
    "expected",
    [
        "20 of 30 speakers",
        "20 of 25 sources",
        "10 of 22 confusions",
        "6 of 21 such passages",
        "300 of 400 tokens",
        "3 of 4 recordings",
        "12 of 30 speakers",
        "200 of 400 training points",
    ],
)
def test_truncated_list_states_its_full_length(truncated_report_html, expected):
    assert f"Showing {expected}" in truncated_report_html


def test_tts_report_states_how_many_sentences_have_audio(report_paths, references):
    assert f"Showing 1 of {len(references)} held-out sentences" in report_paths["tts"].read_text()


def test_complete_lists_have_no_truncation_note(tmp_path):
    scores = compute_scores([make_clip("the valve")], [make_clip("the value")])
    write_report(tmp_path / "report.html", ReportData("title", {"model": scores}))
    assert "Showing" not in (tmp_path / "report.html").read_text()


def test_report_of_a_single_model_lists_its_errors(tmp_path):
    scores = compute_scores([make_clip("the valve")], [make_clip("the value")])
    write_report(tmp_path / "report.html", ReportData("title", {"model": scores}))
    assert "<del>valve</del> <ins>value</ins>" in (tmp_path / "report.html").read_text()


def test_report_without_scores_shows_its_warnings(tmp_path):
    write_report(tmp_path / "report.html", ReportData("title", warnings=["The loss diverged."]))
    assert "The loss diverged." in (tmp_path / "report.html").read_text()


def test_report_embeds_each_clip_of_an_audio_comparison(references, tmp_path):
    comparison = AudioComparison(references[0], {"tuned": (generate_sine(0.1), SAMPLE_RATE)})
    write_report(tmp_path / "report.html", ReportData("title", audio_samples=[comparison]))
    assert (tmp_path / "report.html").read_text().count('src="data:audio/mpeg;base64,') == 2


@pytest.mark.parametrize(
    ("metric", "base_score", "title"), [("loss", None, "Held-out loss"), ("wer", 0.5, "Word error rate (WER)")]
)
def test_sweep_report_names_its_ranking_metric(metric, base_score, title, tmp_path):
    write_sweep_report(tmp_path / "sweep.html", metric, SWEEP_ROWS, base_score)
    assert f"ranked by: {title}</h1>" in (tmp_path / "sweep.html").read_text()


def test_sweep_report_defines_each_metric_of_a_weighted_objective(report_paths):
    html = report_paths["sweep"].read_text()
    assert METRIC_DESCRIPTIONS["wer"].definition in html
    assert METRIC_DESCRIPTIONS["hotword_recall"].definition in html


def test_template_rejects_an_undefined_name(tmp_path):
    row = {key: value for key, value in SWEEP_ROWS[0].items() if key != "report"}
    with pytest.raises(jinja2.UndefinedError, match="report"):
        write_sweep_report(tmp_path / "sweep.html", "loss", [row], None)
