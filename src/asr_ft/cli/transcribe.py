"""Transcribe audio files, with timestamps and speakers."""

import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from asr_ft.cli.model_options import (
    add_decoding_arguments,
    add_transcriber_arguments,
    build_decoding_options,
    load_transcriber,
)
from asr_ft.config.schema import Decoding
from asr_ft.data.recording import Recording, Segment, slice_recording
from asr_ft.data.writers import FORMATS, derive_unique_names, format_text_line
from asr_ft.errors import UserError, raise_if_errors
from asr_ft.runtime.process import preload_model_libraries
from asr_ft.text.context import parse_context

log = logging.getLogger(__name__)

# A transcript with one of these quality flags is written, and the command then exits with an error.
QUALITY_FLAG_ERRORS = {
    "incomplete": "the transcript is incomplete, because retries produced no text for part of the speech.",
    "truncated": "the audio file is truncated, so the transcript covers only its start.",
}


def add_arguments(parser: ArgumentParser) -> None:
    audio_group = parser.add_mutually_exclusive_group(required=True)
    audio_group.add_argument("--audio_file", type=Path, metavar="FILE")
    audio_group.add_argument("--audio_files", type=Path, nargs="+", metavar="FILE")
    audio_group.add_argument(
        "--audio_dir", type=Path, metavar="DIR", help="all audio in a directory and its subdirectories"
    )
    parser.add_argument("--start_time", metavar="TIME", help="seconds or hh:mm:ss")
    parser.add_argument("--end_time", metavar="TIME")
    parser.add_argument("--context_info", default="", metavar="TEXT", help="hotwords or background text")
    parser.add_argument("--context_file", type=Path, metavar="FILE", help="additional hotwords, one per line")
    parser.add_argument("--format", choices=FORMATS, default="text", help="json is the format of training labels")
    parser.add_argument(
        "--output_dir", type=Path, metavar="DIR", help="write one file per recording; a rerun skips completed files"
    )
    add_transcriber_arguments(parser)
    add_decoding_arguments(parser)


def run_command(arguments: Namespace) -> None:
    from asr_ft.data.audio_metadata import try_resolve_durations
    from asr_ft.inference.output_directory import OutputDirectory

    requests = _build_recordings(arguments)
    output_format = FORMATS[arguments.format]
    decoding = build_decoding_options(arguments)
    is_streaming = len(requests) == 1 and arguments.format == "text" and not arguments.output_dir
    errors = []
    if arguments.output_dir:
        settings = _build_output_settings(arguments, requests[0].context, decoding)
        output_directory = OutputDirectory(arguments.output_dir, output_format, settings)
        output_paths = output_directory.get_output_paths([request.audio_path for request in requests])
        if flags_by_completed_path := output_directory.find_completed_transcripts(output_paths):
            log.info("%d of %d transcripts exist already.", len(flags_by_completed_path), len(requests))
        for audio_path, quality_flags in flags_by_completed_path.items():
            remedy = f"Correct {output_paths[audio_path]}, or remove it to transcribe again."
            errors += [f"{message} {remedy}" for message in _list_quality_errors(audio_path, quality_flags)]
        requests = [request for request in requests if request.audio_path not in flags_by_completed_path]
    elif len(requests) > 1 and not output_format.supports_multiple_recordings:
        raise UserError(f"--format {arguments.format} supports one recording per file. Add --output_dir.")
    probe_results = try_resolve_durations(requests)
    errors += [str(error) for error in probe_results if isinstance(error, UserError)]
    recordings = [recording for recording in probe_results if isinstance(recording, Recording)]

    def print_segment(index: int, segment: Segment) -> None:
        _write_line(format_text_line(recordings[index], segment))

    results = {}
    if recordings:
        on_segment = print_segment if is_streaming else None
        for index, result in load_transcriber(arguments).transcribe_each(
            recordings, arguments.batch_size, decoding, on_segment, lambda _, error: errors.append(str(error))
        ):
            errors.extend(_list_quality_errors(result.audio_path, result.flaws))
            if arguments.output_dir:
                output_directory.write_transcript(output_paths[result.audio_path], result)
                _write_line(str(output_paths[result.audio_path]))
            else:
                results[index] = result
    if results and not is_streaming:
        _write_line(output_format.serialize([results[index] for index in sorted(results)]))
    raise_if_errors(errors)


def _list_quality_errors(audio_path: Path, quality_flags: Sequence[str]) -> list[str]:
    return [f"{audio_path}: {QUALITY_FLAG_ERRORS[flag]}" for flag in quality_flags if flag in QUALITY_FLAG_ERRORS]


def _build_output_settings(arguments: Namespace, context: Sequence[str], decoding: Decoding) -> dict[str, Any]:
    """Return all settings that change a transcript, under the keys that an output directory stores."""
    preload_model_libraries()
    from asr_ft.inference.output_directory import hash_adapter_weights
    from asr_ft.models.model_source import resolve_model_source

    source_options = {"revision": arguments.revision, "tokenizer": arguments.tokenizer}
    files = resolve_model_source(arguments.base_model, arguments.lora_path, **source_options).spec.files
    return {
        "base_model": arguments.base_model,
        "base_weights": files.compute_fingerprint(),
        "lora_path": hash_adapter_weights(arguments.lora_path),
        "tokenizer": arguments.tokenizer,
        "language": arguments.language,
        "hotword_bonus": arguments.hotword_bonus,
        "vad": arguments.vad,
        "precision": arguments.precision,
        "quantization": arguments.quantization,
        "padding": arguments.padding,
        "attn_implementation": arguments.attn_implementation,
        "start_time": arguments.start_time,
        "end_time": arguments.end_time,
        "context": context,
        "max_new_tokens": decoding.max_new_tokens,
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "num_beams": decoding.num_beams,
        "repetition_penalty": decoding.repetition_penalty,
        "seed": decoding.seed,
    }


def _write_line(text: str) -> None:
    from tqdm import tqdm

    tqdm.write(text)
    sys.stdout.flush()


def _build_recordings(arguments: Namespace) -> Sequence[Recording]:
    from asr_ft.audio.decode import find_audio_files
    from asr_ft.data.readers.label_schema import parse_time

    if arguments.audio_dir:
        audio_paths = find_audio_files(arguments.audio_dir)
    else:
        audio_paths = list(dict.fromkeys(arguments.audio_files or [arguments.audio_file]))
    context = _load_context(arguments)
    start_s = parse_time("--start_time", arguments.start_time)
    end_s = parse_time("--end_time", arguments.end_time)
    recordings = [slice_recording(Recording(path, context=context), start_s, end_s) for path in audio_paths]
    if len({path.stem for path in audio_paths}) == len(audio_paths):
        return recordings
    # RTTM and SegLST identify a recording by its file stem unless it has an ID.
    names = derive_unique_names(audio_paths)
    return [replace(recording, id=name) for recording, name in zip(recordings, names, strict=True)]


def _load_context(arguments: Namespace) -> tuple[str, ...]:
    from asr_ft.data.readers.text_io import read_text

    context = parse_context(arguments.context_info)
    if not arguments.context_file:
        return context
    try:
        return context + parse_context(read_text(arguments.context_file))
    except UserError as error:
        raise UserError(f"{arguments.context_file}: {error}") from error
