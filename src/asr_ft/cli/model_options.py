"""The arguments that select, load and configure a model, which several subcommands use."""

import dataclasses
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from asr_ft.config.schema import (
    ATTENTION_IMPLEMENTATIONS,
    DEFAULT_INFERENCE_BATCH_SIZE,
    PADDING_MODES,
    PRECISIONS,
    QUANTIZATIONS,
    Decoding,
)
from asr_ft.runtime.process import preload_model_libraries

if TYPE_CHECKING:
    from asr_ft.inference.synthesizer import Synthesizer
    from asr_ft.inference.transcriber import Transcriber

SYNTHESIZER_OPTIONS = ("base_model", "device", "lora_path", "precision", "revision", "tokenizer")
TRANSCRIBER_OPTIONS = (
    "attn_implementation",
    "base_model",
    "device",
    "draft_model",
    "hotword_bonus",
    "language",
    "lora_path",
    "padding",
    "precision",
    "quantization",
    "revision",
    "tokenizer",
    "vad",
)


def add_model_arguments(parser: ArgumentParser, **lora_path_options: Any) -> None:
    """Add the flags that select a model. `lora_path_options` replace the argparse options of `--lora_path`."""
    if not lora_path_options:
        lora_path_options = {"metavar": "DIR", "help": "the directory of a run, a checkpoint or an adapter"}
    parser.add_argument("--base_model", "--model_path", help="Hub ID or directory (default: the run's base model)")
    parser.add_argument("--lora_path", **lora_path_options)
    parser.add_argument("--revision", help="Hub branch, tag or commit of the base model (default: the run's commit)")
    parser.add_argument("--tokenizer", help="Hub ID or directory, for a model without tokenizer files")


def add_device_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1 or mps (default: a GPU if available)")
    parser.add_argument("--precision", choices=PRECISIONS, default="auto", help="the dtype of the computation")


def add_transcriber_arguments(parser: ArgumentParser, **lora_path_options: Any) -> None:
    """Add `--batch_size` and the flags of `load_transcriber`. `lora_path_options` go to `add_model_arguments`."""
    add_model_arguments(parser, **lora_path_options)
    add_device_arguments(parser)
    parser.add_argument("--language", help="Whisper only, such as zh (default: the run's language, else detected)")
    parser.add_argument(
        "--batch_size",
        type=int,
        default=DEFAULT_INFERENCE_BATCH_SIZE,
        metavar="N",
        help="recordings per batch (default: %(default)s)",
    )
    parser.add_argument(
        "--draft_model",
        metavar="NAME",
        help="speech LLMs only: a small model, such as openai/whisper-base, whose transcript speeds up decoding",
    )
    parser.add_argument(
        "--attn_implementation", choices=ATTENTION_IMPLEMENTATIONS, default="auto", help="auto selects the fastest"
    )
    parser.add_argument(
        "--quantization", choices=QUANTIZATIONS, default="auto", help="auto selects 4bit if GPU memory requires it"
    )
    parser.add_argument(
        "--padding",
        choices=PADDING_MODES,
        default="thinned",
        help="Whisper only: thinned subsamples the padding frames, and is faster than exact",
    )
    parser.add_argument(
        "--no_vad", dest="vad", action="store_false", help="also decode audio without detected speech, such as singing"
    )
    parser.add_argument(
        "--hotword_bonus",
        type=float,
        metavar="NATS",
        help="Whisper only: the strength of contextual biasing; a higher value raises both recall and false alarms",
    )


def add_decoding_arguments(parser: ArgumentParser) -> None:
    """Add one flag for each field of `Decoding`."""
    parser.add_argument("--max_new_tokens", type=int, metavar="N", help="the token limit of one generation pass")
    parser.add_argument("--temperature", type=float, metavar="T", help="a value above 0 enables sampling")
    parser.add_argument("--top_p", type=float, metavar="P", help="the cumulative probability for nucleus sampling")
    parser.add_argument(
        "--num_beams", type=int, metavar="N", help="the beam width (default: 1, or 5 for Whisper with hotwords)"
    )
    parser.add_argument(
        "--repetition_penalty", type=float, metavar="X", help="a value above 1 penalizes repeated tokens"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed for sampling")


def get_explicit_arguments(arguments: Namespace, options_class: type) -> dict[str, Any]:
    """Return the `arguments` that the user has set and that are fields of the dataclass `options_class`."""
    values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(options_class)}
    return {name: value for name, value in values.items() if value is not None}


def build_decoding_options(arguments: Namespace) -> Decoding:
    return Decoding(**get_explicit_arguments(arguments, Decoding))


def load_synthesizer(arguments: Namespace, **overrides: Any) -> Synthesizer:
    """Load the TTS model that `arguments` select. `overrides` take precedence, and ASR options are ignored."""
    from asr_ft.inference.synthesizer import Synthesizer

    values = vars(arguments) | overrides
    return Synthesizer(**{name: values[name] for name in SYNTHESIZER_OPTIONS})


def load_transcriber(arguments: Namespace, **overrides: Any) -> Transcriber:
    """Load the ASR model that `arguments` select. `overrides` take precedence."""
    preload_model_libraries()
    from asr_ft.inference.transcriber import Transcriber

    options = {name: getattr(arguments, name) for name in TRANSCRIBER_OPTIONS}
    return Transcriber(**(options | overrides))
