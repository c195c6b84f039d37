"""The Python interface for text-to-speech."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asr_ft.audio.decode import read_audio
from asr_ft.config.schema import SynthesisOptions
from asr_ft.errors import UserError
from asr_ft.inference.adapter_manager import AdapterManager
from asr_ft.models.model_source import resolve_model_source
from asr_ft.models.tts import AnyTTSModel, Speech, VoicePrompt

log = logging.getLogger(__name__)


class Synthesizer(AdapterManager[AnyTTSModel]):
    """A loaded text-to-speech model. `base_model` defaults to that of the run or adapter in `lora_path`."""

    task = "tts"
    _compile_options: Mapping[str, Any] | None = None

    def __init__(
        self,
        base_model: str | Path | None = None,
        lora_path: str | Path | None = None,
        *,
        revision: str | None = None,
        tokenizer: str | Path | None = None,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        source = resolve_model_source(
            base_model, lora_path, revision=revision, tokenizer=tokenizer and str(tokenizer), precision=precision
        )
        super().__init__(source, self._load_model(source, device))

    def compile(self, **options: Any) -> None:
        """Use `torch.compile` with `options` in all later calls, for every adapter."""
        self._compile_options = options

    def synthesize(
        self, text: str, prompt_audio: str | Path | None = None, prompt_text: str | None = None, **settings: Any
    ) -> Speech:
        """Synthesize `text` in the voice of `prompt_audio`, whose transcript is `prompt_text`.

        `settings` are fields of SynthesisOptions.
        """
        text = " ".join(text.split())
        if not text:
            raise UserError("`text` is empty. Pass a non-empty string to synthesize.")
        if prompt_text and not prompt_audio:
            raise UserError("`prompt_text` requires `prompt_audio`, the audio that it transcribes.")
        prompt = None
        if prompt_audio:
            prompt = VoicePrompt(read_audio(Path(prompt_audio).expanduser(), self.model.spec.sample_rate), prompt_text)
        speech = self.model.synthesize(text, prompt, SynthesisOptions(**settings), self._compile_options)
        if speech.ran_away:
            message = 'The model did not stop, and reached the length limit after %.1f s of "%.40s". Try another seed.'
            log.warning(message, speech.seconds, text)
        return speech
