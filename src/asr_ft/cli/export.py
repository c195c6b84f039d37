"""Merge a LoRA adapter into its base model, and write a standalone model directory."""

from argparse import ArgumentParser, Namespace

from asr_ft.cli.model_options import add_model_arguments

EXPORT_OPTIONS = ("output_dir", "base_model", "lora_path", "revision", "tokenizer", "format", "adapter_only")


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--output_dir", required=True, metavar="DIR", help="a new or empty directory")
    parser.add_argument(
        "--format",
        choices=["hf", "original", "ct2", "voxcpm"],
        help="hf for transformers and vLLM (the default), original for Microsoft's code, ct2 for faster-whisper",
    )
    parser.add_argument(
        "--adapter_only", action="store_true", help="VoxCPM only: write the unmerged adapter in the upstream format"
    )


def run_command(arguments: Namespace) -> None:
    from asr_ft.export.exporter import export_model

    print(export_model(**{name: getattr(arguments, name) for name in EXPORT_OPTIONS}))
