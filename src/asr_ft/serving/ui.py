"""The layout of the Gradio web UI. `templates/page.js` connects its components to the routes in `ui_routes.py`."""

import json
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI

from asr_ft.serving.form import DECODING_LABELS
from asr_ft.serving.request_queue import RequestQueue
from asr_ft.serving.ui_routes import create_ui_router

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
UPLOAD_CLEANUP_INTERVAL_S = 600
MAX_UPLOAD_AGE_S = 3600
# The default colors of placeholders and hints have too little contrast.
THEME = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]).set(
    body_text_color_subdued="*neutral_500",
    input_placeholder_color="*neutral_500",
    input_placeholder_color_dark="*neutral_400",
)


def mount_ui(app: FastAPI, request_queue: RequestQueue, upload_directory: Path, max_upload_bytes: int) -> None:
    """Serve the web UI at the root of `app`."""
    app.include_router(create_ui_router(request_queue, upload_directory))
    gr.mount_gradio_app(
        app,
        build_ui(request_queue.model_names, max_upload_bytes),
        "/",
        theme=THEME,
        css_paths=TEMPLATE_DIRECTORY / "page.css",
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        show_error=False,
        enable_monitoring=False,
        mcp_server=False,
    )


def build_ui(model_names: list[str], max_upload_bytes: int) -> gr.Blocks:
    delete_cache = (UPLOAD_CLEANUP_INTERVAL_S, MAX_UPLOAD_AGE_S)
    with gr.Blocks(title="asr_ft", analytics_enabled=False, delete_cache=delete_cache, fill_width=True) as blocks:
        gr.Markdown("# asr_ft")
        with gr.Row():
            with gr.Column(scale=1, min_width=300):
                inputs = {"upload": _build_audio_input(), **_build_option_inputs(model_names)}
            with gr.Column(scale=2, min_width=300):
                with gr.Row():
                    start_button = gr.Button("Transcribe", variant="primary", min_width=120)
                    stop_button = gr.Button("Stop", interactive=False, min_width=120)
                script = (TEMPLATE_DIRECTORY / "page.js").read_text(encoding="utf-8")
                transcripts = gr.HTML(
                    elem_id="transcripts", js_on_load=script, apply_default_css=False, maxBytes=max_upload_bytes
                )
        components = list(inputs.values())
        start_button.click(None, components, js=_format_script_call("startRun", list(inputs)))
        stop_button.click(None, js="() => { transcriptView.stopRun(); }")
        update_stop_button = '() => ({ __type__: "update", interactive: transcriptView.isRunActive() })'
        transcripts.change(None, None, stop_button, js=update_stop_button)
        change_events = [component.change for component in components]
        gr.on(change_events, None, components, js=_format_script_call("updateForm", list(inputs)))
    return blocks.queue(api_open=False)


def _format_script_call(function_name: str, field_names: list[str]) -> str:
    """Return a JavaScript function that passes its arguments to page.js as an object with `field_names` as keys."""
    entries = f"{json.dumps(field_names)}.map((name, index) => [name, values[index] ?? undefined])"
    return f"(...values) => {{ transcriptView.{function_name}(Object.fromEntries({entries})); }}"


def _build_audio_input() -> gr.File:
    """Create the file input, its player, and a recorder whose recording becomes the file."""
    # `gr.Audio` rejects a file whose MIME type is not audio/*, such as WebM, MP4 or a file without an extension.
    upload = gr.File(label="Audio or video file", elem_id="upload", height=160)
    gr.HTML('<audio id="preview" aria-label="The uploaded file" controls hidden></audio>', elem_id="preview-block")
    with gr.Accordion("Record with the microphone", open=False):
        recorder = gr.Audio(sources=["microphone"], type="filepath", show_label=False, editable=False, buttons=[])
    recorder.stop_recording(lambda path: (path, None), recorder, [upload, recorder], show_progress="hidden")
    return upload


def _build_option_inputs(model_names: list[str]) -> dict[str, Any]:
    """Create the other input components, by the names of their fields in `FormValues`."""
    inputs: dict[str, Any] = {}
    with gr.Row():
        inputs["start_time"] = gr.Textbox("", label="From", placeholder="hh:mm:ss", min_width=100)
        inputs["end_time"] = gr.Textbox("", label="To", placeholder="hh:mm:ss", min_width=100)
    inputs["context"] = gr.Textbox("", label="Hotwords", placeholder="Names, terms or background text", lines=2)
    inputs["model_name"] = gr.Dropdown(model_names, label="Model")
    has_adapters = len(model_names) > 1
    inputs["compare_with_base"] = gr.Checkbox(has_adapters, label="Compare with the base model", visible=has_adapters)
    with gr.Accordion("Generation settings", open=False):
        inputs["language"] = gr.Textbox("", label="Language", placeholder="For Whisper, such as zh")
        inputs["max_new_tokens"] = gr.Number(
            0, label=DECODING_LABELS["max_new_tokens"], info="Per generation pass; 0 for no limit", minimum=0
        )
        inputs["temperature"] = gr.Slider(0, 2, 0, step=0.05, label=DECODING_LABELS["temperature"])
        inputs["top_p"] = gr.Slider(0.05, 1, 1, step=0.05, label=DECODING_LABELS["top_p"])
        inputs["num_beams"] = gr.Slider(
            0, 8, 0, step=1, label=DECODING_LABELS["num_beams"], info="0 for the model's default"
        )
        inputs["repetition_penalty"] = gr.Slider(1, 2, 1, step=0.05, label=DECODING_LABELS["repetition_penalty"])
    return inputs
