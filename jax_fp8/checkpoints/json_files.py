"""The JSON of a checkpoint: its files, and the text in its headers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_fp8.checkpoints import limits
from jax_fp8.checkpoints.files import check_regular

# What using a JSON value raises when it has another form than expected.
MALFORMED = (AttributeError, KeyError, TypeError, ValueError)


def parse(text: str | bytes, parse_float: Callable[[str], Any] = float) -> Any:
    too_deep = ValueError(f"it nests past the limit of {limits.NESTING} levels")
    try:
        value = json.loads(text, parse_float=parse_float)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(limits.NESTING + 1):
        nodes = [node for node in level if isinstance(node, (dict, list))]
        if not nodes:
            return value
        level = [x for node in nodes for x in (node.values() if isinstance(node, dict) else node)]
    raise too_deep


def whole_as_int(text: str) -> int | float:
    """JSON has one type of number, so an exporter may write a size as 64.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


def parse_settings(text: str | bytes) -> Any:
    return parse(text, whole_as_int)


def read_object(file: Path, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    limits.check(check_regular(file).st_size, limits.JSON_BYTES, "bytes", file)
    try:
        value = parse(file.read_bytes(), parse_float)
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file} must hold a JSON object; it holds a {type(value).__name__}")
    return value
