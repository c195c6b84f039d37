"""Synthesize speech from text, with a fine-tuned or cloned voice."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from asr_ft.cli.model_options import add_device_arguments, add_model_arguments, get_explicit_arguments, load_synthesizer
from asr_ft.config.schema import SynthesisOptions
from asr_ft.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--text", required=True, help="the text to synthesize")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="a new WAV file")
    parser.add_argument("--prompt_audio", type=Path, metavar="FILE", help="reference audio for voice cloning")
    parser.add_argument("--prompt_text", metavar="TEXT", help="the transcript of --prompt_audio; optional for VoxCPM2")
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed; the same seed produces the same audio")
    parser.add_argument(
        "--cfg_value",
        type=float,
        metavar="X",
        help="the classifier-free guidance scale; a higher value follows the text and the voice more closely",
    )
    parser.add_argument(
        "--inference_timesteps", type=int, metavar="N", help="diffusion steps; more steps trade speed for quality"
    )
    parser.add_argument(
        "--max_seconds", type=float, metavar="S", help="the maximum duration (default: derived from the text length)"
    )
    add_model_arguments(parser)
    add_device_arguments(parser)


def run_command(arguments: Namespace) -> None:
    options = SynthesisOptions(**get_explicit_arguments(arguments, SynthesisOptions))
    output_path = arguments.output
    if output_path.exists() or output_path.suffix.lower() != ".wav":
        raise UserError(f"--output {output_path}: must be a .wav file that does not exist yet.")
    synthesizer = load_synthesizer(arguments)
    speech = synthesizer.synthesize(arguments.text, arguments.prompt_audio, arguments.prompt_text, **vars(options))
    speech.save(output_path)
    print(output_path)
