"""Score a model on labeled recordings. With --report, a tuned model is compared with its base."""

import json
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from asr_ft.cli.console import format_score_table
from asr_ft.cli.data_options import add_label_arguments, get_label_options
from asr_ft.cli.model_options import (
    TRANSCRIBER_OPTIONS,
    add_decoding_arguments,
    add_transcriber_arguments,
    build_decoding_options,
)
from asr_ft.cli.score import add_scoring_arguments, require_unused_path
from asr_ft.config.schema import EvalConfig
from asr_ft.errors import UserError
from asr_ft.files import get_cache_directory

if TYPE_CHECKING:
    from asr_ft.evaluation.results import EvaluationOptions
    from asr_ft.models.model_source import ModelSource

# For a TTS model, these options also configure the ASR model that transcribes its speech.
JUDGE_OPTIONS = ("precision", "vad")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data", required=True, nargs="+", metavar="DATA", help="directories or files, as for data.dir"
    )
    parser.add_argument("--no_context", action="store_true", help="omit the labels' hotwords from the prompt")
    parser.add_argument(
        "--judge",
        default=EvalConfig.judge,
        metavar="MODEL",
        help="the ASR model that transcribes synthesized speech (default: %(default)s)",
    )
    parser.add_argument(
        "--cache_dir",
        metavar="DIR",
        help="where --report caches the base model's outputs, as in data.cache_dir (default: ~/.cache/asr_ft)",
    )
    add_label_arguments(parser)
    add_scoring_arguments(parser)
    add_transcriber_arguments(parser)
    add_decoding_arguments(parser)


def run_command(arguments: Namespace) -> None:
    from asr_ft.data.audio_metadata import resolve_durations
    from asr_ft.data.readers import read_recordings

    require_unused_path(arguments.report)
    recordings = resolve_durations(read_recordings(arguments.data, **get_label_options(arguments)))
    # These modules import torch. Importing them after the data is read reports data errors sooner.
    from asr_ft.evaluation.comparison import compare_models
    from asr_ft.evaluation.report import write_report
    from asr_ft.evaluation.results import HELD_OUT
    from asr_ft.scoring.comparison import serialize_comparison

    options = _build_evaluation_options(arguments)
    sources = _resolve_sources(arguments)
    model_name = list(sources)[-1]
    spec = sources[model_name].spec
    references = spec.split_examples(recordings)
    if not references:
        raise UserError(f"--data {' '.join(arguments.data)}: contains no sentence of a single speaker.")
    comparison = compare_models(sources, {HELD_OUT: references}, options)
    scores = comparison.get_scores(HELD_OUT)
    if arguments.json:
        print(json.dumps(scores[model_name].to_dict(), indent=2))
    else:
        print(format_score_table(serialize_comparison(scores)))
    if arguments.report:
        title = f"{arguments.lora_path or spec.model_config.path} on {', '.join(arguments.data)}"
        write_report(arguments.report, comparison.build_report(title))


def _resolve_sources(arguments: Namespace) -> dict[str, ModelSource]:
    """Return the models to evaluate by name. The requested model is last."""
    from asr_ft.evaluation.comparison import BASE, TUNED
    from asr_ft.models.model_source import resolve_base_source, resolve_model_source

    source = resolve_model_source(
        **{name: getattr(arguments, name) for name in TRANSCRIBER_OPTIONS if name not in ("device", "draft_model")}
    )
    if not arguments.lora_path:
        return {"model": source}
    if not arguments.report:
        return {TUNED: source}
    return {BASE: resolve_base_source(source, arguments.base_model), TUNED: source}


def _build_evaluation_options(arguments: Namespace) -> EvaluationOptions:
    from asr_ft.evaluation.results import EvaluationOptions

    return EvaluationOptions(
        device=arguments.device,
        normalization=arguments.normalize,
        batch_size=arguments.batch_size,
        decoding=build_decoding_options(arguments),
        draft_model=arguments.draft_model,
        use_context=not arguments.no_context,
        judge=arguments.judge,
        judge_options={name: getattr(arguments, name) for name in JUDGE_OPTIONS},
        cache_directory=get_cache_directory(arguments.cache_dir).expanduser(),
    )
