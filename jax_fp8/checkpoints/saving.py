"""`save`: write beside the target, and then take its place."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp8.checkpoints import compressed_format, saved_format, shards
from jax_fp8.checkpoints.extras import require
from jax_fp8.checkpoints.json_files import read_object

_OWN, _COMPRESSED = _FORMATS = "jax_fp8", "compressed-tensors"
_CONFIG_FILE = "config.json"
_SCRATCH_PREFIX = ".jax_fp8-"


def save(
    path: str | os.PathLike[str],
    tensors: Any,
    *,
    format: str = _OWN,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> None:
    """Writes a tree of arrays and `Fp8Array`s as one safetensors file, which `load` gives back.

    With `format="compressed-tensors"`, `path` is a folder for vLLM or transformers. The arrays
    have their Hugging Face names, and `config` is the model's config.json: its contents, its path
    or its folder. Either way, a save that fails leaves what was there whole.
    """
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {_FORMATS}; got {format!r}")
    if (config is None) == (format == _COMPRESSED):
        raise TypeError(f"format={_COMPRESSED!r} and the model's config= go together")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes a path and then a tree; got a {type(path).__name__} first")
    target = Path(path).expanduser()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {target}: there is no folder {target.parent}")
    if config is None:
        _save_file(target, tensors)
    else:
        _save_folder(target, tensors, config if isinstance(config, Mapping) else _read(config))


def _read(config: str | os.PathLike[str]) -> dict[str, Any]:
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config must be a dict or a path; got a {type(config).__name__}")
    path = Path(config).expanduser()
    return read_object(path / _CONFIG_FILE if path.is_dir() else path)


def _save_file(target: Path, tree: Any) -> None:
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder; name a file, such as model.safetensors")
    if target.suffix == ".json":
        raise ValueError(f"cannot save as {target}: load would read a .json file as an index")
    tensors, metadata = saved_format.encode(tree)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=target.parent) as scratch:
        draft = Path(scratch) / target.name
        _write_tensors(draft, target, tensors, metadata)
        draft.replace(target)


def _save_folder(folder: Path, tree: Any, config: Mapping[str, Any]) -> None:
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; compressed-tensors needs a folder")
    for pattern in shards.ANY_INDEX, "*-of-*.safetensors":
        if others := shards.files_in(folder, pattern):
            raise FileExistsError(
                f"{others[0]} belongs to a sharded checkpoint, which a reader would take for this "
                "one; save to another folder"
            )
    tensors, config = compressed_format.encode(tree, config)
    text = json.dumps(config, indent=2) + "\n"

    is_new = not folder.exists()
    home = folder.parent if is_new else folder
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=home) as scratch:
        drafts = Path(scratch) / "new"
        drafts.mkdir()
        weights = shards.SINGLE_FILE
        _write_tensors(drafts / weights, folder / weights, tensors, saved_format.FRAMEWORK)
        (drafts / _CONFIG_FILE).write_text(text, "utf-8")
        _finish(drafts / _CONFIG_FILE, _mode(drafts / _CONFIG_FILE, folder / _CONFIG_FILE))
        if is_new:
            drafts.rename(folder)
        else:
            _replace_both(drafts, folder, backup=Path(scratch) / _CONFIG_FILE)


def _replace_both(drafts: Path, folder: Path, backup: Path) -> None:
    """The config goes first, since it is small enough to copy, and so to put back."""
    config = folder / _CONFIG_FILE
    had_config = os.path.lexists(config)
    if had_config:
        shutil.copy2(config, backup, follow_symlinks=False)
    weights = drafts / shards.SINGLE_FILE
    try:
        (drafts / _CONFIG_FILE).replace(config)
        weights.replace(folder / shards.SINGLE_FILE)
    finally:
        if weights.exists() and had_config:
            backup.replace(config)
        elif weights.exists():
            config.unlink(missing_ok=True)


def _write_tensors(
    draft: Path, target: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]
) -> None:
    # safetensors makes its files private, so the mode is taken first.
    draft.touch()
    mode = _mode(draft, target)
    try:
        require("safetensors.numpy").save_file(tensors, draft, metadata)
    except require("safetensors").SafetensorError as error:
        raise OSError(f"cannot save {target}: {error}") from None
    _finish(draft, mode)


def _mode(draft: Path, target: Path) -> int:
    """The old file's, or else the umask's."""
    return (target if target.exists() else draft).stat().st_mode


def _finish(draft: Path, mode: int) -> None:
    with draft.open("rb+") as stream:
        os.fsync(stream.fileno())
    draft.chmod(mode)
