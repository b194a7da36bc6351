"""A model's files, from a folder or from the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer


def model_file(model: str, name: str) -> Path:
    if Path(model).is_dir():
        return Path(model, name)
    return Path(huggingface_hub.hf_hub_download(model, name))


def load_config(model: str) -> dict[str, Any]:
    return json.loads(model_file(model, "config.json").read_bytes())


def optional_file(model: str, name: str) -> Path | None:
    try:
        path = model_file(model, name)
    except EntryNotFoundError:
        return None
    return path if path.exists() else None


def optional_settings(model: str, name: str) -> dict[str, Any]:
    path = optional_file(model, name)
    return {} if path is None else json.loads(path.read_bytes())


def load_tokenizer(model: str) -> Any:
    """An object with `encode` and `decode`."""
    tokenizer = Tokenizer.from_str(model_file(model, "tokenizer.json").read_text("utf-8-sig"))
    # Version 1.0 moved those to a compiled form. Beside transformers, pip picks an older version.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
