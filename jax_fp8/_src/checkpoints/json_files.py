"""The JSON of a checkpoint: its files, and the text in its headers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp8._src.checkpoints import limits
from jax_fp8._src.checkpoints.files import check_regular

# What using a JSON value raises when it has another form than expected.
MALFORMED = (AttributeError, KeyError, TypeError, ValueError)
_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_MARKS = bytes(byte for byte in range(256) if byte not in b'"[]{}')


def parse(text: str | bytes, parse_float: Callable[[str], Any] = float) -> Any:
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text))
    if _depth(text) > limits.NESTING:
        raise ValueError(f"it nests past the limit of {limits.NESTING} levels")
    return json.loads(text, parse_float=parse_float)


def _depth(text: str) -> int:
    """From the brackets outside strings, since parsing a long text takes seconds."""
    unescaped = text.encode("ascii", "ignore").replace(rb"\\", b"").replace(rb"\"", b"")
    marks = np.frombuffer(unescaped.translate(_SQUARE, _NOT_MARKS), np.uint8)
    outside = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    steps = (outside == ord("[")).astype(np.int8) - (outside == ord("]"))
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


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
