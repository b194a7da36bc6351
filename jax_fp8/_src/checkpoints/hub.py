"""From what the user named to a local path, downloading from Hugging Face where it is a name."""

import os
import re
from pathlib import Path

from jax_fp8._src.checkpoints import config, shards
from jax_fp8._src.checkpoints.extras import require

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def local_path(source: str | os.PathLike[str]) -> Path:
    text = os.fspath(source)
    path = Path(text).expanduser()
    if text and path.exists():
        return path
    name = text if isinstance(source, str) else path.as_posix()
    # A typo in a local path should fail at once, and should not be sent anywhere.
    if not _NAME.fullmatch(name) or path.suffix in (".safetensors", ".json"):
        raise FileNotFoundError(
            f"{text!r} is not a file, a folder or a Hugging Face name (owner/model)"
        )
    if path.parent.is_dir():
        raise FileNotFoundError(
            f"the folder {path.parent} has no {path.name!r}. To use {name!r} as a Hugging Face "
            "name, work in a directory without that folder"
        )
    return _download(name)


def _download(name: str) -> Path:
    """Fetches one copy of the weights, where a repository has several."""
    hub = require("huggingface_hub")
    try:
        first = [*config.FILES, shards.SINGLE_FILE, shards.ANY_INDEX]
        folder = Path(hub.snapshot_download(name, allow_patterns=first, ignore_patterns="*/*"))
        entry = shards.entry_point(folder)
        if entry is None:
            rest = {"allow_patterns": [shards.ANY_FILE], "ignore_patterns": ["*/*"]}
        elif entry.suffix == ".json":
            rest = {"allow_patterns": sorted(set(shards.read_index(entry).values()))}
        else:
            return folder
        # A snapshot's folder is named after its commit, so a push in between mixes nothing.
        return Path(hub.snapshot_download(name, revision=folder.name, **rest))
    except OSError as error:
        raise OSError(
            f"{name!r} is not a local path, and downloading it from Hugging Face failed: "
            f"{error.__cause__ or error}"
        ) from error
