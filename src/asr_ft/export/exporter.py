"""Write an export's weights, config, tokenizer and model card to a staging directory, verify them, and publish it."""

import json
import logging
import shutil
from pathlib import Path

from safetensors import SafetensorError

from asr_ft.errors import UserError
from asr_ft.export import ct2
from asr_ft.export.model_card import NATIVE_ADAPTER_FORMAT, render_model_card
from asr_ft.export.verification import verify_export
from asr_ft.export.weights import get_tied_weights, iter_merged_tensors, write_shards
from asr_ft.files import fix_safetensors_permissions, write_directory_atomic
from asr_ft.models.model_source import ModelSource, resolve_model_source
from asr_ft.models.protocols import SupportsNativeAdapters
from asr_ft.progress import report_progress, track_progress
from asr_ft.runtime.device import GB

log = logging.getLogger(__name__)


def export_model(
    output_dir: str | Path,
    base_model: str | Path | None = None,
    lora_path: str | Path | None = None,
    tokenizer: str | Path | None = None,
    format: str | None = None,
    adapter_only: bool = False,
    revision: str | None = None,
) -> Path:
    """Export `base_model` with the adapter in `lora_path` to `output_dir`, which is created atomically and returned.

    `format` defaults to the first of the spec's `export_formats`. With `adapter_only`, the adapter is not merged, but
    converted to the native format of the model's upstream package.
    """
    output_directory = Path(output_dir).expanduser().resolve()
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise UserError(f"{output_dir}: is not empty. Set `output_dir` to a new or empty directory.")
    tokenizer_path = str(tokenizer) if tokenizer else None
    source = resolve_model_source(
        base_model, lora_path, revision=revision, tokenizer=tokenizer_path, quantization="none"
    )
    export_format = _resolve_format(source, format, adapter_only)
    with write_directory_atomic(output_directory) as staging_directory:
        verification_summary = _write_and_verify(source, staging_directory, export_format)
        log.info("%s", verification_summary)
        model_card = render_model_card(source, export_format, verification_summary)
        (staging_directory / "README.md").write_text(model_card, encoding="utf-8")
        fix_safetensors_permissions(staging_directory)
    return output_directory


def _resolve_format(source: ModelSource, requested_format: str | None, adapter_only: bool) -> str:
    """Return the format to write. Raise UserError if `source` or the installed packages do not support it."""
    supported_formats = source.spec.export_formats
    export_format = requested_format or supported_formats[0]
    if export_format not in supported_formats:
        raise UserError(
            f"`format` cannot be {export_format}: "
            f"{source.spec.model_config.path} exports as {' or '.join(supported_formats)}."
        )
    if adapter_only:
        if source.adapter is None:
            raise UserError("`adapter_only` needs an adapter. Set `lora_path` to its directory.")
        if not isinstance(source.spec, SupportsNativeAdapters):
            raise UserError(
                "`adapter_only` does not apply to this model: it has no native adapter format. "
                "Use the PEFT adapter in the run directory."
            )
        return NATIVE_ADAPTER_FORMAT
    if export_format == ct2.FORMAT_NAME:
        ct2.require_ctranslate2()
    return export_format


def _write_and_verify(source: ModelSource, directory: Path, export_format: str) -> str:
    """Create `directory` with the model in `export_format`, and return a summary of its verification."""
    if export_format == ct2.FORMAT_NAME:
        # CTranslate2 converts a merged model in the default format.
        merged_directory = directory.with_name("merged")
        merge_summary = _write_and_verify(source, merged_directory, source.spec.export_formats[0])
        with report_progress("Converting to CTranslate2"):
            conversion_summary = ct2.convert_to_ct2(merged_directory, directory)
        return f"{merge_summary} {conversion_summary}"
    directory.mkdir()
    if export_format == NATIVE_ADAPTER_FORMAT:
        assert isinstance(source.spec, SupportsNativeAdapters) and source.adapter is not None
        source.spec.save_native_adapter(directory, source.adapter)
        return verify_export(source, directory, adapter_only=True)
    _write_merged_model(source, directory, export_format)
    return verify_export(source, directory)


def _write_merged_model(source: ModelSource, directory: Path, layout: str) -> None:
    spec = source.spec
    required_bytes = sum(path.stat().st_size for path in spec.download_weights())
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise UserError(
            f"The export needs {required_bytes / GB:.1f} GB, and its disk has {free_bytes / GB:.1f} GB free. "
            "Free disk space, or set `output_dir` to a directory on another disk."
        )
    merged_tensors = track_progress(iter_merged_tensors(spec, source.adapter), "Merging", unit="tensors")
    checkpoint_tensors = (
        (checkpoint_key, tensor)
        for model_key, tensor in merged_tensors
        if (checkpoint_key := spec.to_checkpoint_key(model_key, layout))
    )
    try:
        written_keys = write_shards(directory, checkpoint_tensors, spec.export_shard_bytes)
    except SafetensorError as error:
        raise UserError(f"The weights could not be copied from {spec.model_config.path}: {error}") from error
    spec.save_config_and_processor(directory, layout)
    # A tied weight is written only if the adapter has made the input and output embeddings differ.
    if any(spec.to_checkpoint_key(key, layout) in written_keys for key in get_tied_weights(spec)):
        config_path = directory / "config.json"
        config = json.loads(config_path.read_bytes())
        config_path.write_text(json.dumps(config | {"tie_word_embeddings": False}, indent=2))
