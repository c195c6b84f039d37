"""Fine-tune whisper-tiny on toy_dataset/, and show a hotword that it corrects. Accepts the overrides of train.py."""

import sys

from asr_ft.cli.console import configure_console_logging, format_score_table
from asr_ft.config.compose import compose_config
from asr_ft.data.readers import read_recordings
from asr_ft.runtime.allocator import configure_malloc


def print_corrected_hotword(references, base_transcriber, tuned_transcriber):
    """Print the first of `references` that has a hotword which only `tuned_transcriber` recognizes."""
    for reference in references:
        base_text = base_transcriber.transcribe(reference.audio_path, reference.context).text
        tuned_text = tuned_transcriber.transcribe(reference.audio_path, reference.context).text
        for hotword in reference.context:
            if hotword in reference.text and hotword in tuned_text and hotword not in base_text:
                print(f"reference  {reference.text}\nbase       {base_text}\ntuned      {tuned_text}\n")
                print(f"{hotword} is now right.")
                return


def main():
    # These imports follow the console setup, because the libraries enable or disable their progress bars on import.
    from asr_ft import Transcriber
    from asr_ft.training.run import run_training

    configure_malloc()
    config = compose_config(["recipes=demo", *sys.argv[1:]])
    run = run_training(config)
    print(f"\nHeld-out dialogues, each with its hotwords:\n{format_score_table(run.metrics['eval'])}\n")
    base_transcriber = Transcriber(config.model.path, language="en")
    tuned_transcriber = Transcriber(config.model.path, run.directory, language="en")
    print_corrected_hotword(read_recordings(config.data.eval_dir), base_transcriber, tuned_transcriber)
    print(f"The adapter and report.html are in {run.directory}")


if __name__ == "__main__":
    with configure_console_logging():
        main()
