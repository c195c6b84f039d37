"""The web UI in Chromium.

The state tests advance their jobs manually. The end-to-end tests run whisper-tiny and a tiny VibeVoice that is trained
on one clip, each behind the real request queue.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import av
import httpx
import numpy as np
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from asr_ft import Segment, Transcriber
from asr_ft.audio.decode import read_audio
from asr_ft.serving.request_queue import InferenceError, QueueFullError, RequestQueue
from asr_ft.testing import synthetic
from tests.support.adapters import write_adapter
from tests.support.audio import write_labeled_audio
from tests.support.constants import TOY_DATASET
from tests.support.media_files import SAMPLE_RATE, encode_packets, encode_video, generate_sweep, write_media
from tests.support.web_ui import (
    MAX_UPLOAD_BYTES,
    TIMEOUT_S,
    ManualRequestQueue,
    click_button,
    remove_file,
    serve_web_ui,
    start_run,
    upload_file,
    wait_for_state,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("web-ui")]

API_KEY = "test-api-key"
CLIP_DURATION_S = 40
TUNED_SEGMENTS = (Segment("Quillon ships <b>it</b>.", 0.0, 30.0, 0), Segment("我们去梅陇", 30.0, 30.2, 1))
BASE_SEGMENTS = (Segment("Kill on ships <b>it</b>", 0.0, 30.0, 0), Segment("我们去美容", 30.0, 30.2, 1))
# Return the lowest WCAG contrast ratio between a text of the transcripts and the layers of background behind it.
MIN_CONTRAST_SCRIPT = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  const paint = (color) => { canvas.fillStyle = color; canvas.fillRect(0, 0, 1, 1); };
  const paintBackground = (node) => {
    node.parentElement ? paintBackground(node.parentElement) : paint("white");
    paint(getComputedStyle(node).backgroundColor);
  };
  const getLuminance = () => {
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((x) => ((x / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  return Math.min(...[...document.querySelectorAll("#transcripts :is(p, span, b, a, mark, button)")].map((node) => {
    paintBackground(node);
    const background = getLuminance();
    paint(getComputedStyle(node).color);
    return Math.max(background / getLuminance(), getLuminance() / background);
  }));
}"""

expect.set_options(timeout=TIMEOUT_S * 1000)


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("google-chrome"),
            args=["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"],
        )
        yield browser
        browser.close()


@contextmanager
def open_page(chromium, url, **options):
    """Yield a page at `url`, and check that it raised no error and requested nothing from another host."""
    requested_urls = []
    script_errors = []
    with chromium.new_page(**options) as page:
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", lambda error: script_errors.append(error))
        page.set_default_timeout(TIMEOUT_S * 1000)
        page.goto(url)
        page.get_by_text("then press Transcribe").wait_for()
        yield page
    assert all(requested_url.startswith((url, "blob:", "data:")) for requested_url in requested_urls)
    assert script_errors == []


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("clip") / "call.wav", generate_sweep(CLIP_DURATION_S), "pcm_s16le")


@pytest.fixture(scope="module")
def speech():
    """Three seconds of real speech, which the VAD accepts."""
    return read_audio(min(TOY_DATASET.glob("test/*.opus")), synthetic.SAMPLE_RATE)[: 3 * synthetic.SAMPLE_RATE]


@pytest.fixture(scope="module")
def manual_queue():
    return ManualRequestQueue()


@pytest.fixture(scope="module")
def server(manual_queue, tmp_path_factory):
    with serve_web_ui(manual_queue, tmp_path_factory.mktemp("uploads")) as server:
        yield server


@pytest.fixture(scope="module")
def shared_page(chromium, server):
    with open_page(chromium, server.url) as page:
        yield page


@pytest.fixture
def page(shared_page, manual_queue):
    """The page without a file or a run. It is reset instead of reloaded, because Gradio takes a second to load."""
    yield shared_page
    remove_file(shared_page)
    shared_page.get_by_label("From").fill("")
    manual_queue.reset()


@pytest.fixture
def jobs(page, manual_queue, clip_path):
    """The queued jobs of the tuned model and of the base model."""
    start_run(page, clip_path)
    return manual_queue.wait_for_jobs()


@pytest.fixture
def running_panel(page, jobs):
    """The panel of the tuned model, with its first segment."""
    jobs[0].emit_segments(TUNED_SEGMENTS[0])
    page.locator("[data-model=tuned] .segment").wait_for()
    return page.locator("[data-model=tuned]")


@pytest.fixture
def finished_page(page, jobs):
    finish_jobs(page, *jobs)
    return page


def finish_jobs(page, tuned_job, base_job):
    tuned_job.finish(*TUNED_SEGMENTS)
    base_job.finish(*BASE_SEGMENTS, flaws=("incomplete",))
    page.locator(".legend").wait_for()


def assert_canceled(jobs):
    assert all(job.canceled.wait(TIMEOUT_S) for job in jobs)


def wait_for_playback(page):
    page.wait_for_function("!transcriptView.player.paused && transcriptView.player.currentTime > 0")


def download_json(page, model_name):
    with page.expect_download() as download:
        page.locator(f"[data-model={model_name}]").get_by_role("link", name="JSON").click()
    return download.value.suggested_filename, json.loads(download.value.path().read_bytes())


def test_both_jobs_are_queued_together(page, jobs):
    assert [job.model_name for job in jobs] == ["tuned", "base"]
    expect(page.locator(".state")).to_have_text(["Queued", "Queued"])


def test_running_job_shows_progress_before_its_first_segment(page, jobs):
    jobs[0].is_started = True
    jobs[0].transcribed_s = CLIP_DURATION_S / 4
    expect(page.locator(".state")).to_have_text(["Queued", "Running"])
    expect(page.locator(".progress")).to_have_text("25% of 00:40.00")


def test_segments_appear_as_text_while_the_job_runs(running_panel, jobs):
    jobs[0].emit_segments(TUNED_SEGMENTS[1])
    expect(running_panel.locator(".text")).to_have_text([segment.text for segment in TUNED_SEGMENTS])
    expect(running_panel.locator(".state")).to_have_text("Running")


def test_stop_cancels_the_jobs_and_keeps_their_segments(page, running_panel, jobs):
    click_button(page, "Stop")
    assert_canceled(jobs)
    expect(page.locator(".state")).to_have_text(["Stopped", "Stopped"])
    expect(running_panel.locator(".segment")).to_have_count(1)


def test_stop_is_enabled_only_during_a_run(page, jobs):
    stop_button = page.get_by_role("button", name="Stop", exact=True)
    expect(stop_button).to_be_enabled()
    finish_jobs(page, *jobs)
    expect(stop_button).to_be_disabled()


def test_stop_keeps_a_finished_transcript(page, jobs):
    jobs[0].finish(*TUNED_SEGMENTS)
    wait_for_state(page, "tuned", "done")
    click_button(page, "Stop")
    expect(page.locator(".state")).to_have_text(["Stopped", "Done"])


def test_closing_the_tab_cancels_the_jobs(chromium, server, manual_queue, clip_path):
    with open_page(chromium, server.url) as page:
        start_run(page, clip_path)
        jobs = manual_queue.wait_for_jobs()
    assert_canceled(jobs)


def test_failed_job_shows_its_error_beside_the_other_job(page, running_panel, jobs):
    jobs[0].events.put(InferenceError("The request failed."))
    expect(running_panel.get_by_role("alert")).to_have_text("The request failed.")
    expect(page.locator(".state")).to_have_text(["Queued", "Failed"])


def test_rejected_job_shows_its_error(page, manual_queue, clip_path):
    manual_queue.submit_error = QueueFullError("The queue is full.")
    start_run(page, clip_path)
    expect(wait_for_state(page, "tuned", "failed").get_by_role("alert")).to_have_text("The queue is full.")


def test_lost_connection_is_shown_with_the_segments_so_far(page, running_panel, server):
    server.abort_connections()
    expect(page.locator(".state")).to_have_text(["Disconnected", "Disconnected"])
    expect(running_panel.locator(".segment")).to_have_count(1)


def test_stalled_connection_is_shown_as_disconnected(chromium, server, manual_queue, clip_path):
    with open_page(chromium, server.url) as page:
        page.clock.install()
        start_run(page, clip_path)
        manual_queue.wait_for_jobs()
        wait_for_state(page, "tuned", "queued")
        page.clock.fast_forward("01:00")
        expect(page.locator(".state")).to_have_text(["Disconnected", "Disconnected"])


def test_transcribe_during_a_run_replaces_the_run(page, running_panel, jobs, manual_queue):
    page.get_by_label("From").fill("0:05")
    click_button(page, "Transcribe")
    assert_canceled(jobs)
    assert manual_queue.wait_for_jobs()[0].recording.offset_s == 5
    expect(running_panel.locator(".source")).to_have_text("call.wav, 00:05.00 to 00:40.00")
    expect(page.locator(".segment")).to_have_count(0)


def test_transcribe_during_an_upload_replaces_the_run(page, running_panel, jobs, manual_queue, tmp_path):
    paused_uploads = []
    page.route("**/gradio_api/upload?*", lambda route: paused_uploads.append(route), times=1)
    remove_file(page)
    with page.expect_request("**/gradio_api/upload?*"):
        new_path = write_media(tmp_path / "new & 会议.wav", generate_sweep(1), "pcm_s16le")
        page.locator("#upload input[type=file]").set_input_files(new_path)
    click_button(page, "Transcribe")
    paused_uploads[0].continue_()
    expect(page.locator(".source")).to_have_text([new_path.name] * 2)
    finish_jobs(page, *manual_queue.wait_for_jobs())
    assert_canceled(jobs)


def test_removing_the_file_removes_its_result(finished_page):
    remove_file(finished_page)
    expect(finished_page.locator("[data-model]")).to_have_count(0)


def test_result_is_marked_while_the_settings_differ(finished_page):
    finished_page.get_by_label("From").press_sequentially("12")
    expect(finished_page.locator(".stale")).to_be_visible()
    finished_page.get_by_label("From").fill("")
    expect(finished_page.locator(".stale")).to_be_hidden()


def test_comparison_marks_the_different_words(finished_page):
    expect(finished_page.locator(".segment mark")).to_have_text(["Kill on", "美容", "Quillon", "梅陇"])


def test_quality_flag_is_explained(finished_page):
    expect(finished_page.locator("[data-model=base] .warning")).to_contain_text("This transcript is incomplete")


def test_downloads_are_named_after_the_file_and_the_model(finished_page):
    for model_name, segments in {"base": BASE_SEGMENTS, "tuned": TUNED_SEGMENTS}.items():
        filename, label = download_json(finished_page, model_name)
        assert (filename, label["audio_path"]) == (f"call.{model_name}.json", "call.wav")
        assert label["segments"][0]["text"] == segments[0].text


def test_playing_segment_stays_marked_when_the_panel_changes(page, running_panel, jobs):
    click_button(page, "Play 00:00.00")
    wait_for_playback(page)
    finish_jobs(page, *jobs)
    expect(page.locator("[data-playback=playing] .text")).to_have_text([TUNED_SEGMENTS[0].text])
    expect(page.get_by_label("Pause 00:00.00")).to_be_focused()


def test_playing_segment_can_be_paused_and_resumed(page, running_panel):
    click_button(page, "Play 00:00.00")
    wait_for_playback(page)
    click_button(page, "Pause 00:00.00")
    expect(page.locator("[data-playback=paused]")).to_have_count(1)
    assert page.evaluate("transcriptView.player.paused")
    click_button(page, "Resume 00:00.00")
    expect(page.locator("[data-playback=playing]")).to_have_count(1)


@pytest.mark.parametrize(
    ("filename", "codec"),
    [
        ("a.webm", "libopus"),
        ("a.mp4", "aac"),
        ("a.aiff", "pcm_s16be"),
        ("a.wma", "wmav2"),
        ("a.m4a", "alac"),
        ("a.wav", "adpcm_ms"),
        ("a.dat", "flac"),
        ("a", "flac"),
    ],
)
def test_any_format_is_accepted_and_its_segments_play(page, manual_queue, tmp_path, filename, codec):
    path = tmp_path / ("a.flac" if codec == "flac" else filename)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=SAMPLE_RATE, layout="mono", bit_rate=32_000)
        video_packets = encode_video(container, 0) if filename == "a.mp4" else []
        container.mux(encode_packets(stream, generate_sweep(1)) + video_packets)
    start_run(page, path.rename(tmp_path / filename))
    manual_queue.wait_for_jobs()[0].finish(Segment("text", 0.5, 0.6))
    click_button(page, "Play 00:00.50")
    page.wait_for_function(
        "path => transcriptView.player.ended && transcriptView.player.src.includes(path)", arg=filename
    )
    assert page.evaluate("transcriptView.player.duration") == pytest.approx(0.1)
    expect(page.locator("[data-playback]")).to_have_count(0)


def test_microphone_recording_becomes_the_file(page, manual_queue):
    page.get_by_text("Record with the microphone").click()
    click_button(page, "Record")
    page.get_by_text("0:01").first.wait_for()
    page.locator(".stop-button").click()
    page.locator("#preview").wait_for()
    click_button(page, "Transcribe")
    assert manual_queue.wait_for_jobs()[0].recording.duration_s > 0


def test_transcribe_without_a_file_asks_for_one(page):
    click_button(page, "Transcribe")
    expect(page.locator("#transcripts .error")).to_have_text("Upload or record audio first.")


@pytest.mark.parametrize(
    ("start_time", "message"),
    [
        ("1:40", "From 1:40: The start time, 100 s, is past the end of call.wav, which is 40.00 s long."),
        ("<img src=x>", "From <img src=x>: specify seconds"),
    ],
)
def test_invalid_start_time_is_quoted_as_text(page, clip_path, start_time, message):
    page.get_by_label("From").fill(start_time)
    start_run(page, clip_path)
    expect(page.locator("#transcripts .error")).to_contain_text(message)


def test_oversize_file_is_rejected_with_its_name_and_size(page, clip_path):
    large_file = {"name": "large.wav", "mimeType": "audio/wav", "buffer": bytes(MAX_UPLOAD_BYTES + 100_000)}
    page.locator("#upload input[type=file]").set_input_files(large_file)
    error = page.locator("#transcripts .error")
    expect(error).to_contain_text("large.wav is 2.1 MB, and an upload must be smaller than 2 MB.")
    upload_file(page, clip_path)
    expect(error).to_be_hidden()


def test_oversize_upload_request_is_answered_without_json(server):
    response = httpx.post(f"{server.url}/gradio_api/upload", files={"files": bytes(MAX_UPLOAD_BYTES)})
    assert response.status_code == 413
    assert response.text.startswith("The request body exceeds 2 MB.")


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_comparison_is_readable_on_a_phone(chromium, server, manual_queue, clip_path, tmp_path, color_scheme):
    with open_page(chromium, server.url, color_scheme=color_scheme, viewport={"width": 390, "height": 800}) as page:
        start_run(page, clip_path.copy(tmp_path / f"{'long' * 20}.wav"))
        finish_jobs(page, *manual_queue.wait_for_jobs())
        page.get_by_label("Play 00:00.00").first.click()
        page.locator("[data-playback]").wait_for()
        right_edges = page.locator("#transcripts *").evaluate_all(
            "nodes => nodes.map((node) => node.getBoundingClientRect().right)"
        )
        assert max(right_edges) <= 390
        assert page.evaluate(MIN_CONTRAST_SCRIPT) >= 4.5


@pytest.fixture
def whisper_server(tmp_path):
    """The process of `asr-ft serve` with whisper-tiny and an adapter, and its URL."""
    from huggingface_hub import snapshot_download

    model_path = snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    write_adapter(tmp_path / "tuned", model_path, strength=0.05)
    options = ["--lora_path", tmp_path / "tuned", "--language", "en", "--precision", "float32", "--port", "0"]
    environment = os.environ | {"ASR_FT_API_KEY": API_KEY, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "asr_ft", "serve", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        yield process, process.stdout.readline().strip()
        process.kill()


def request_segment_texts(url, model_name, audio_path):
    fields = {"model": model_name, "response_format": "verbose_json"}
    files = {"file": audio_path.read_bytes()}
    response = httpx.post(f"{url}/v1/audio/transcriptions", data=fields, files=files, auth=("", API_KEY), timeout=60)
    return [segment["text"] for segment in response.json()["segments"]]


@pytest.mark.network
def test_whisper_session_is_finished_stopped_and_disconnected(chromium, whisper_server, speech, tmp_path):
    """This is one scenario, because starting the server takes longer than all its steps."""
    process, url = whisper_server
    synthetic.write_wav(tmp_path / "clip.wav", speech)
    utterances = [read_audio(path, synthetic.SAMPLE_RATE) for path in sorted(TOY_DATASET.glob("test/*.opus"))[:4]]
    synthetic.write_wav(tmp_path / "long.wav", np.resize(np.concatenate(utterances), 600 * synthetic.SAMPLE_RATE))
    with open_page(chromium, url, http_credentials={"username": "user", "password": API_KEY}) as page:
        start_run(page, tmp_path / "clip.wav")
        for model_name in ("tuned", "base"):
            texts = wait_for_state(page, model_name, "done").locator(".text")
            expect(texts).to_have_text(request_segment_texts(url, model_name, tmp_path / "clip.wav"))
        expect(page.locator(".segment mark").first).to_be_visible()
        page.locator(".segment button").first.click()
        page.wait_for_function("transcriptView.player.currentTime > 0")

        start_run(page, tmp_path / "long.wav")
        wait_for_state(page, "tuned", "running")
        click_button(page, "Stop")
        expect(page.locator(".state")).to_have_text(["Stopped", "Stopped"])

        click_button(page, "Transcribe")
        expect(page.locator(".state")).to_have_text([re.compile("Queued|Running")] * 2)
        process.kill()
        expect(page.locator(".state")).to_have_text(["Disconnected", "Disconnected"])
        click_button(page, "Transcribe")
        expect(page.locator("#transcripts .warning")).to_have_text(re.compile("^Disconnected"))


@contextmanager
def block_forward_passes():
    """Make every PyTorch module wait until the end of the block, so that a running job cannot finish."""
    unblocked = threading.Event()

    def wait_until_unblocked(module, inputs):
        unblocked.wait()

    with torch.nn.modules.module.register_module_forward_pre_hook(wait_until_unblocked):
        try:
            yield
        finally:
            unblocked.set()


def test_vibevoice_session_is_finished_stopped_and_failed(chromium, cli, vibevoice, speech, tmp_path):
    """This is one scenario, because training the model takes longer than all its steps."""
    labels = [
        {"speaker": 0, "start": 0.0, "end": 1.4, "text": "the valve ships"},
        {"speaker": 1, "start": 1.5, "end": 3.0, "text": "你好"},
    ]
    audio_path = write_labeled_audio(tmp_path / "data", "meeting", speech, segments=labels)
    paths = [f"model.path={vibevoice}", f"data.dir={audio_path.parent}", f"output_dir={tmp_path / 'run'}"]
    overrides = ["lora.r=32", "trainer.learning_rate=3e-3", "trainer.num_train_epochs=200"]
    cli("train", *paths, *overrides, "trainer.use_cpu=true", "model.precision=float32")
    transcriber = Transcriber(vibevoice, precision="float32")
    transcriber.load_lora_weights(tmp_path / "run", "tuned")
    request_queue = RequestQueue(transcriber, batch_size=2, max_queue=2)
    with serve_web_ui(request_queue, tmp_path / "uploads") as server, open_page(chromium, server.url) as page:
        page.get_by_label("Compare with the base model").uncheck()
        start_run(page, audio_path)
        panel = wait_for_state(page, "tuned", "done")
        expect(panel.locator(".segment p")).to_have_text(["Speaker 0 the valve ships", "Speaker 1 你好"])
        assert download_json(page, "tuned")[1]["segments"] == labels

        with block_forward_passes():
            click_button(page, "Transcribe")
            wait_for_state(page, "tuned", "running")
            click_button(page, "Stop")
            wait_for_state(page, "tuned", "stopped")

        request_queue.close(drain_timeout_s=TIMEOUT_S)
        assert request_queue.get_status().running_count == 0
        click_button(page, "Transcribe")
        expect(wait_for_state(page, "tuned", "failed")).to_contain_text("The server is shutting down.")
