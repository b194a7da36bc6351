"""`save`: write beside the target, and then take its place."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp8._src.checkpoints import compressed_format, drafts, limits, saved_format, shards
from jax_fp8._src.checkpoints.extras import require
from jax_fp8._src.checkpoints.json_files import read_object

_OWN, _COMPRESSED = _FORMATS = "jax_fp8", "compressed-tensors"
_CONFIG_FILE, _WEIGHTS_FILE = "config.json", shards.SINGLE_FILE
_DYNAMIC, _WIDE = _ACTIVATIONS = "dynamic", "wide"


def save(
    path: str | os.PathLike[str],
    tensors: Any,
    *,
    format: str = _OWN,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    activations: str = _DYNAMIC,
) -> None:
    """Writes a tree of arrays and `Fp8Array`s as one safetensors file, which `load` gives back.

    With `format="compressed-tensors"`, `path` is a folder for vLLM, SGLang or transformers. The
    arrays have their Hugging Face names, and `config` is the model's config.json: its contents, its
    path or its folder. The servers quantize their activations to FP8 as they run, unless
    `activations="wide"`. What they cannot run is refused.

    Either way, a save that fails leaves what was there whole.
    """
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {_FORMATS}; got {format!r}")
    if (config is None) == (format == _COMPRESSED):
        raise TypeError(f"format={_COMPRESSED!r} and the model's config= go together")
    if activations not in _ACTIVATIONS:
        raise ValueError(f"activations must be one of {_ACTIVATIONS}; got {activations!r}")
    if activations == _WIDE and format != _COMPRESSED:
        raise TypeError(f"activations= is only for format={_COMPRESSED!r}")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes a path and then a tree; got a {type(path).__name__} first")
    target = Path(path).expanduser()
    if config is None:
        _save_file(target, tensors)
    else:
        settings = config if isinstance(config, Mapping) else _read(config)
        _save_folder(target, tensors, settings, activations)


def _read(config: str | os.PathLike[str]) -> dict[str, Any]:
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config must be a dict or a path; got a {type(config).__name__}")
    path = Path(config).expanduser()
    return read_object(path / _CONFIG_FILE if path.is_dir() else path)


def _save_file(path: Path, tree: Any) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file, such as model.safetensors")
    if path.suffix == ".json":
        raise ValueError(f"cannot save as {path}: load would read a .json file as an index")
    target = drafts.destination(path)
    tensors, metadata = saved_format.encode(tree)
    with drafts.scratch_in(target.parent) as scratch:
        _write_tensors(scratch / target.name, target, tensors, metadata)
        (scratch / target.name).replace(target)


def _save_folder(folder: Path, tree: Any, config: Mapping[str, Any], activations: str) -> None:
    is_new = not folder.exists()
    if not (is_new or folder.is_dir()):
        raise NotADirectoryError(f"{folder} is a file; compressed-tensors needs a folder")
    for pattern in shards.ANY_INDEX, "*-of-*.safetensors":
        if others := shards.files_in(folder, pattern):
            raise FileExistsError(
                f"{others[0]} belongs to a sharded checkpoint, which a reader would take for this "
                "one; save to another folder"
            )
    tensors, metadata, config = compressed_format.encode(tree, config, activations)
    text = json.dumps(config, indent=2, ensure_ascii=False) + "\n"

    if is_new:
        folder = drafts.destination(folder)
        with drafts.scratch_in(folder.parent) as new:
            _write_tensors(new / _WEIGHTS_FILE, folder / _WEIGHTS_FILE, tensors, metadata)
            _write_text(new / _CONFIG_FILE, folder / _CONFIG_FILE, text)
            new.rename(folder)
        return
    # Either may be a link to another disk, so each has its draft beside it.
    weights, settings = (
        drafts.destination(folder / name) for name in (_WEIGHTS_FILE, _CONFIG_FILE)
    )
    with drafts.scratch_in(weights.parent) as first, drafts.scratch_in(settings.parent) as second:
        _write_tensors(first / _WEIGHTS_FILE, weights, tensors, metadata)
        _write_text(second / _CONFIG_FILE, settings, text)
        _replace_both(second / _CONFIG_FILE, settings, first / _WEIGHTS_FILE, weights)


def _replace_both(new_config: Path, config: Path, new_weights: Path, weights: Path) -> None:
    """The config goes first, since it is small enough to copy, and so to put back."""
    backup, had_config = new_config.with_suffix(".old"), config.exists()
    if had_config:
        with drafts.drafting(backup, config):
            shutil.copy2(config, backup)
    try:
        new_config.replace(config)
        new_weights.replace(weights)
    finally:
        if new_weights.exists() and had_config:
            backup.replace(config)
        elif new_weights.exists():
            config.unlink(missing_ok=True)


def _write_tensors(
    draft: Path, target: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]
) -> None:
    limits.check(len(tensors), limits.TENSORS, "tensors", target)
    with drafts.drafting(draft, target):
        try:
            require("safetensors.numpy").save_file(tensors, draft, metadata)
        except require("safetensors").SafetensorError as error:
            raise OSError(f"cannot save {target}: {error}") from None


def _write_text(draft: Path, target: Path, text: str) -> None:
    with drafts.drafting(draft, target):
        draft.write_text(text, "utf-8")
