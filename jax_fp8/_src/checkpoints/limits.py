"""The most that `load` takes, and so the most that `save` writes. No real model comes near."""

from pathlib import Path

HEADER_BYTES = 100_000_000  # The safetensors format's own.
TENSORS = 500_000  # In one file.
JSON_BYTES = 256 << 20  # Of a config or an index.
NESTING = 256  # Of JSON.
BLOCKS = 64  # Different ones in a config. Each is tried on every weight.


def check(count: int, limit: int, what: str, file: Path) -> None:
    if count > limit:
        raise ValueError(f"{file} has {count:,} {what}, and the limit is {limit:,}")
