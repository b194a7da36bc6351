"""The JSON files of a checkpoint."""

import json
from pathlib import Path
from typing import Any

# What using a JSON value raises when it has another form than expected.
MALFORMED = (AttributeError, KeyError, TypeError, ValueError)


def read_object(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file} must hold a JSON object; it holds a {type(value).__name__}")
    return value
