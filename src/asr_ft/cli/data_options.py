"""The arguments that locate labels and their audio."""

from argparse import ArgumentParser, Namespace


def add_label_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--label_suffix",
        metavar="SUFFIX",
        help="read the label of NAME.wav from NAME + SUFFIX, as data.label_suffix does",
    )
    parser.add_argument(
        "--audio_root", metavar="DIR", help="the base directory of the audio paths in labels, as in data.audio_root"
    )


def get_label_options(arguments: Namespace) -> dict[str, str | None]:
    """Return the values of the label arguments as keyword arguments of `read_recordings`."""
    return {"label_suffix": arguments.label_suffix, "audio_root": arguments.audio_root}
