"""The typed schema of a run config. Defaults that differ between model families are in conf/model/.

Field names are the public config keys, and they are stored in the config.yaml of every run.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from asr_ft.config.data_locations import resolve_data_locations
from asr_ft.config.validation import (
    parse_range,
    parse_string_list,
    require_choice,
    require_fraction,
    require_non_negative,
    require_positive,
    resolve_model_path,
    resolve_path,
)
from asr_ft.errors import UserError

# The metadata of fields whose command-line values are quoted for Hydra.
FREE_TEXT = {"quoting": "text"}
FREE_TEXT_LIST = {"quoting": "list"}
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
QUANTIZATIONS = ("auto", "none", "4bit")
PADDING_MODES = ("thinned", "exact")
ATTENTION_IMPLEMENTATIONS = ("auto", "sdpa", "eager", "flash_attention_2")
ADAPTER_METHODS = ("lora", "rslora", "dora", "ia3")
NORMALIZATIONS = ("auto", "basic", "chinese", "english", "none")
DEFAULT_INFERENCE_BATCH_SIZE = 16
MAX_HOTWORD_BONUS = 100
MAX_DECODING_VALUES = {"temperature": 2, "top_p": 1, "num_beams": 16}
# rsLoRA scales updates by alpha / sqrt(rank). At rank 16, this alpha gives LoRA's default scale of 2.
RSLORA_ALPHA = 8.0
TRANSFORM_LIMITS = {"snr_db": (-20, 100), "reverb_s": (0, 10), "gain_db": (-60, 40), "speed": (0.5, 2)}
DEFAULT_SNR_DB = [5, 20]


@dataclass
class ModelConfig:
    """The `model.*` keys: the base model, its runtime options, and Whisper's training augmentations."""

    family: str = ""
    path: str = field(default="", metadata=FREE_TEXT)
    revision: str | None = field(default=None, metadata=FREE_TEXT)
    tokenizer: str | None = field(default=None, metadata=FREE_TEXT)
    language: str | None = field(default=None, metadata=FREE_TEXT)
    precision: str = "auto"
    quantization: str = "auto"
    padding: str = "thinned"
    """`exact` pads Whisper's input to 30 s, and `thinned` subsamples the padding frames."""
    hotword_bonus: float = 1.5
    """The strength of contextual biasing, in nats."""
    vad: bool = True
    attn_implementation: str = "auto"
    spectrum_bend: float = 0.0
    """The magnitude of the random frequency warp, as a fraction of the mel bins."""
    time_mask: float = 0.0
    """The fraction of the frames that SpecAugment masks."""
    frequency_mask: float = 0.0
    """The maximum width of a SpecAugment frequency mask, as a fraction of the mel bins."""
    token_mask: float = 0.0
    """The fraction of the decoder's input tokens that is masked."""
    splice: float = 0.0
    """The probability that words of a training sample are replaced by words from other clips."""

    def __post_init__(self) -> None:
        if not abs(self.hotword_bonus) <= MAX_HOTWORD_BONUS:
            raise UserError(
                f"model.hotword_bonus={self.hotword_bonus}: must be a number from {-MAX_HOTWORD_BONUS} to "
                f"{MAX_HOTWORD_BONUS}, such as 2."
            )
        for name in ("spectrum_bend", "time_mask", "frequency_mask", "token_mask", "splice"):
            require_fraction(f"model.{name}", getattr(self, name))
        require_choice("model.attn_implementation", self.attn_implementation, ATTENTION_IMPLEMENTATIONS)
        require_choice("model.precision", self.precision, PRECISIONS)
        require_choice("model.quantization", self.quantization, QUANTIZATIONS)
        require_choice("model.padding", self.padding, PADDING_MODES)
        self.path = resolve_model_path(self.path)
        self.tokenizer = self.tokenizer and resolve_model_path(self.tokenizer)


@dataclass(frozen=True)
class Decoding:
    """Decoding options for transcription. The default is greedy search."""

    max_new_tokens: int | None = None
    """The limit of one generation pass. If a pass reaches it, the next pass continues from that point."""
    temperature: float = 0.0
    top_p: float = 1.0
    num_beams: int | None = None
    """The default is 1, except that Whisper uses beam search for contextual biasing when there are hotwords."""
    repetition_penalty: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_positive("", self, "max_new_tokens", "top_p", "num_beams", "repetition_penalty")
        for name, maximum in MAX_DECODING_VALUES.items():
            value = getattr(self, name)
            if value is not None and not 0 <= value <= maximum:
                raise UserError(f"{name}={value}: must be a number from 0 to {maximum}.")
        if self.temperature and self.beam_count > 1:
            raise UserError(
                f"temperature={self.temperature} cannot be combined with num_beams={self.num_beams}. "
                "Set `temperature` to 0 or `num_beams` to 1."
            )
        if self.top_p < 1 and not self.temperature:
            raise UserError(f"top_p={self.top_p} applies only in sampling. Set `temperature` above 0.")

    @property
    def beam_count(self) -> int:
        return self.num_beams or 1


@dataclass(frozen=True)
class SynthesisOptions:
    """Sampling options for speech synthesis."""

    seed: int = 0
    cfg_value: float = 2.0
    """The scale of classifier-free guidance."""
    inference_timesteps: int = 10
    max_seconds: float | None = None
    """The maximum duration of the audio. If None, it is derived from the length of the text."""

    def __post_init__(self) -> None:
        require_positive("", self, "cfg_value", "inference_timesteps", "max_seconds")


@dataclass
class LoraComponentConfig:
    """The `lora.parts.NAME.*` keys of one model component. A field that is None inherits from `LoraConfig`."""

    target_modules: Any = None
    r: int | None = None
    alpha: float | None = None

    def __post_init__(self) -> None:
        if self.target_modules is not None:
            self.target_modules = parse_string_list("lora.parts.*.target_modules", self.target_modules)


@dataclass
class LoraConfig:
    """The `lora.*` keys. With `enabled=False`, the run is a full fine-tuning."""

    enabled: bool = True
    method: str = "lora"
    r: int = 16
    alpha: float | None = None
    dropout: float = 0.0
    final_scale: float = 1.0
    """The factor by which every low-rank update is multiplied after training."""
    target_modules: Any = "all-linear"
    parts: dict[str, LoraComponentConfig] = field(default_factory=dict)
    enable_lm: bool | None = None
    enable_dit: bool | None = None
    enable_proj: bool | None = None

    def __post_init__(self) -> None:
        self.target_modules = parse_string_list("lora.target_modules", self.target_modules)
        require_choice("lora.method", self.method, ADAPTER_METHODS)
        require_positive("lora", self, "r", "alpha", "final_scale")
        for component, component_config in self.parts.items():
            require_positive(f"lora.parts.{component}", component_config, "r", "alpha")
        require_fraction("lora.dropout", self.dropout)
        if self.final_scale != 1 and (not self.enabled or self.method == "ia3"):
            raise UserError(
                f"lora.final_scale={self.final_scale} scales low-rank updates, which IA3 and full fine-tuning do not "
                "have. Set lora.final_scale=1."
            )

    def get_component_flags(self) -> dict[str, bool]:
        """Return the explicitly set `enable_*` flags by component name. They mirror upstream VoxCPM's config."""
        flags = {"lm": self.enable_lm, "dit": self.enable_dit, "proj": self.enable_proj}
        return {component: enabled for component, enabled in flags.items() if enabled is not None}

    def get_rank_and_alpha(self, component: str) -> tuple[int, float]:
        """Return the rank and alpha of `component`.

        Alpha defaults to twice the rank. A component that overrides only the rank keeps the ratio of alpha to rank.
        """
        component_config = self.parts.get(component, LoraComponentConfig())
        rank = component_config.r or self.r
        if component_config.alpha:
            return rank, component_config.alpha
        if self.method == "rslora" and not self.alpha:
            return rank, RSLORA_ALPHA
        global_alpha = self.alpha or 2 * self.r
        return rank, global_alpha * rank / self.r


@dataclass
class DataSourceConfig:
    """The `data.sources.NAME.*` keys: one corpus of a mixture, with its sampling weight and language."""

    dir: Any = field(default=None, metadata=FREE_TEXT_LIST)
    eval_dir: Any = field(default=None, metadata=FREE_TEXT_LIST)
    weight: float = 1.0
    language: str | None = field(default=None, metadata=FREE_TEXT)

    def __post_init__(self) -> None:
        self.dir = resolve_data_locations("data.sources.*.dir", self.dir)
        self.eval_dir = resolve_data_locations("data.sources.*.eval_dir", self.eval_dir)


@dataclass
class TextNormalizationConfig:
    """The `data.normalize.*` keys, which normalize the text of the labels."""

    width: bool = False
    """Whether to normalize the Unicode width of characters."""
    control: bool = False
    """Whether to strip control characters."""
    script: str | None = None
    case: str | None = None

    def __post_init__(self) -> None:
        require_choice("data.normalize.script", self.script, ("simplified", "traditional"))
        require_choice("data.normalize.case", self.case, ("lower", "upper"))


@dataclass
class AugmentationConfig:
    """Waveform augmentation. Each transform takes a number or a range `[low, high]`, and None disables it."""

    noise_dir: str | None = field(default=None, metadata=FREE_TEXT)
    snr_db: Any = None
    reverb_s: Any = None
    gain_db: Any = None
    speed: Any = None
    non_speech: float = 0.0
    """The number of non-speech examples to add, as a fraction of the corpus."""

    def resolve_and_validate(self, group: str) -> None:
        """Resolve `noise_dir` and convert each transform to a range. `group` is the config key for error messages."""
        self.noise_dir = self.noise_dir and resolve_path(self.noise_dir)
        if self.noise_dir and self.snr_db is None:
            self.snr_db = DEFAULT_SNR_DB
        for name, limits in TRANSFORM_LIMITS.items():
            setattr(self, name, parse_range(f"{group}.{name}", getattr(self, name), *limits))
        require_fraction(f"{group}.non_speech", self.non_speech)

    @property
    def has_transforms(self) -> bool:
        return any(getattr(self, name) is not None for name in TRANSFORM_LIMITS)


@dataclass
class HotwordSamplingConfig:
    """The `data.hotwords.*` keys, which control how the hotword list of each training sample is sampled."""

    mode: str = "dynamic"
    mine: bool = True
    """Whether to mine rare words from the transcripts as additional hotwords."""
    no_list: float = 0.2
    """The probability that a sample has no context."""
    only_distractors: float = 0.1
    """The probability that the list of a sample contains only distractors."""
    drop: float = 0.1
    """The probability that a reference term is omitted from the list."""
    respell: float = 0.35
    """The probability that a reference term is respelled."""
    most_distractors: int = 40
    """The maximum number of distractors in one list."""
    lookalikes: float = 0.15
    """The fraction of distractors that are hard negatives, which resemble a reference term."""

    def __post_init__(self) -> None:
        require_choice("data.hotwords.mode", self.mode, ("dynamic", "static"))
        for name in ("no_list", "only_distractors", "drop", "respell", "lookalikes"):
            require_fraction(f"data.hotwords.{name}", getattr(self, name))
        require_non_negative("data.hotwords.most_distractors", self.most_distractors)


@dataclass
class DataConfig:
    """The `data.*` keys. After validation, `dir` and `eval_dir` are lists of absolute paths and Hub dataset IDs."""

    dir: Any = field(default=None, metadata=FREE_TEXT_LIST)
    eval_dir: Any = field(default=None, metadata=FREE_TEXT_LIST)
    sources: dict[str, DataSourceConfig] = field(default_factory=dict)
    label_suffix: str | None = field(default=None, metadata=FREE_TEXT)
    audio_root: str | None = field(default=None, metadata=FREE_TEXT)
    holdout: float = 0.1
    """The fraction of a source that is held out if it has no evaluation data."""
    max_holdout_s: float = 3600.0
    seed: int = 0
    skip_errors: bool = False
    speaker: str | None = field(default=None, metadata=FREE_TEXT)
    max_audio_length: float | None = None
    use_customized_context: bool = True
    normalize: TextNormalizationConfig = field(default_factory=TextNormalizationConfig)
    hotwords: HotwordSamplingConfig = field(default_factory=HotwordSamplingConfig)
    augment: AugmentationConfig = field(default_factory=lambda: AugmentationConfig(non_speech=0.03))
    augment_copies: int = 2
    eval_augment: AugmentationConfig = field(default_factory=AugmentationConfig)
    max_batch_tokens: int | None = None
    cache_dir: str | None = field(default=None, metadata=FREE_TEXT)

    def __post_init__(self) -> None:
        self.dir = resolve_data_locations("data.dir", self.dir)
        self.eval_dir = resolve_data_locations("data.eval_dir", self.eval_dir)
        self.cache_dir = self.cache_dir and resolve_path(self.cache_dir)
        self.audio_root = self.audio_root and resolve_path(self.audio_root)
        require_positive("data", self, "max_audio_length", "max_batch_tokens", "max_holdout_s", "augment_copies")
        require_fraction("data.holdout", self.holdout)
        require_non_negative("data.seed", self.seed)
        self.augment.resolve_and_validate("data.augment")
        self.eval_augment.resolve_and_validate("data.eval_augment")
        for name, source in self.sources.items():
            require_positive(f"data.sources.{name}", source, "weight")
            if not source.dir and not source.eval_dir:
                raise UserError(f"data.sources.{name}.dir is not set. Set it to a corpus, or correct the source name.")


@dataclass
class EvalConfig:
    """The `eval.*` keys, for periodic validation and the final evaluation."""

    normalize: str = "auto"
    batch_size: int = DEFAULT_INFERENCE_BATCH_SIZE
    patience: int | None = None
    """The number of validations without improvement after which training stops early."""
    max_periodic_s: float = 1800.0
    """The maximum duration of the audio in one periodic validation."""
    general_dir: Any = field(default=None, metadata=FREE_TEXT_LIST)
    """An out-of-domain test set, which measures forgetting."""
    general_language: str | None = field(default=None, metadata=FREE_TEXT)
    report_audio: bool = True
    judge: str = field(default="openai/whisper-small", metadata=FREE_TEXT)
    """The ASR model that transcribes synthesized speech to evaluate a TTS model."""

    def __post_init__(self) -> None:
        require_choice("eval.normalize", self.normalize, NORMALIZATIONS)
        require_positive("eval", self, "batch_size", "patience", "max_periodic_s")
        self.judge = resolve_model_path(self.judge)
        self.general_dir = resolve_data_locations("eval.general_dir", self.general_dir)


@dataclass
class MemoryConfig:
    """The `memory.*` keys. The memory planner selects each field that is None for every batch."""

    limit_gb: float | None = None
    checkpoint_layers: int | None = None
    tile_mlp: bool | None = None
    offload: bool | None = None

    def __post_init__(self) -> None:
        require_positive("memory", self, "limit_gb")
        require_non_negative("memory.checkpoint_layers", self.checkpoint_layers)


@dataclass
class RunConfig:
    """The root of the config of one training run."""

    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    data: DataConfig = field(default_factory=DataConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    trainer: dict[str, Any] = field(default_factory=dict)
    """Fields of `transformers.TrainingArguments`."""
    loss: dict[str, float] = field(default_factory=dict)
    """The weight of each loss term, for a family whose loss has several terms."""
    output_dir: str | None = field(default=None, metadata=FREE_TEXT)
    sweep: dict[str, Any] = field(default_factory=dict)
    """The list of values to sweep over, by config key."""

    def __post_init__(self) -> None:
        self.output_dir = self.output_dir and resolve_path(self.output_dir)
        for name, weight in self.loss.items():
            if not 0 <= weight < math.inf:
                raise UserError(f"loss.{name}={weight}: must be a finite weight of 0 or more.")
        if not self.lora.enabled and self.model.quantization == "4bit":
            raise UserError("model.quantization=4bit: full fine-tuning does not support 4-bit weights. Use LoRA.")
