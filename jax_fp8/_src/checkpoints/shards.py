"""Which files make up a checkpoint, and which tensors they hold."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from jax_fp8._src.checkpoints.container import Header, read_header
from jax_fp8._src.checkpoints.json_files import read_object

SINGLE_FILE = "model.safetensors"
ANY_FILE = "*.safetensors"
ANY_INDEX = "*.safetensors.index.json"
# Well under the 256 files that macOS lets a process open.
_MOST_OPEN = 64
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")


def files_in(folder: Path, pattern: str) -> list[Path]:
    # macOS leaves a hidden "._" twin of each file on foreign file systems.
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def entry_point(folder: Path) -> Path | None:
    """The file or the index that stands for a folder."""
    single, index = folder / SINGLE_FILE, folder / f"{SINGLE_FILE}.index.json"
    # Merging shards can leave a stale index behind, which does not list the merged file.
    if index.exists() and (not single.exists() or SINGLE_FILE in read_index(index).values()):
        return index
    if single.exists():
        return single
    indexes = files_in(folder, ANY_INDEX)
    if len(indexes) > 1:
        raise ValueError(f"{folder} has several indexes; pass one of {[i.name for i in indexes]}")
    return indexes[0] if indexes else None


def read_index(index: Path) -> dict[str, str]:
    """The shard of each tensor."""
    shard_of = read_object(index).get("weight_map")
    if not (isinstance(shard_of, dict) and shard_of):
        raise ValueError(f"{index} is not a safetensors index: it has no 'weight_map'")
    for name, shard in shard_of.items():
        if not isinstance(shard, str):
            raise ValueError(f"{index} gives {shard!r} as the file of {name!r}")
    # The names are checked, not their targets: a Hugging Face cache links to files elsewhere.
    for shard in set(shard_of.values()):
        path = PureWindowsPath(shard)  # Splits at either slash.
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{index} points outside its folder, to {shard!r}")
    return shard_of


def missing_shards(files: list[Path]) -> Iterator[str]:
    """The files that names such as model-00001-of-00003.safetensors promise beyond these."""
    numbers: dict[tuple[str, int, str], set[int]] = {}
    for match in filter(None, (_NUMBERED.fullmatch(file.name) for file in files)):
        numbers.setdefault((match[1], len(match[2]), match[3]), set()).add(int(match[2]))
    return (
        f"{stem}-{number:0{width}}-of-{count}.safetensors"
        for (stem, width, count), present in numbers.items()
        # Some exporters count from 0, and then end at either count - 1 or count.
        for number in range(1, int(count) + (0 not in present))
        if number not in present
    )


def read_headers(source: Path, keep_open: ExitStack) -> list[Header]:
    """The headers of a file, an index or a folder. No name is in two of them."""
    if source.is_dir():
        entry = entry_point(source)
        if entry is not None:
            return read_headers(entry, keep_open)
        headers = _unindexed_headers(source, keep_open)
    elif source.suffix == ".json":
        headers = _indexed_headers(source, keep_open)
    else:
        headers = [read_header(source, keep_open)]

    file_of: dict[str, Path] = {}
    for header in headers:
        for name in header.tensors:
            if file_of.setdefault(name, header.file) != header.file:
                raise ValueError(
                    f"{name!r} is in both {file_of[name]} and {header.file}; "
                    "pass the file or the index to load"
                )
    return headers


def _headers(files: list[Path], keep_open: ExitStack) -> list[Header]:
    return [read_header(f, keep_open if i < _MOST_OPEN else None) for i, f in enumerate(files)]


def _unindexed_headers(folder: Path, keep_open: ExitStack) -> list[Header]:
    files = files_in(folder, ANY_FILE)
    if not files:
        raise FileNotFoundError(f"{folder} has no .safetensors file; no other format is read")
    if missing := next(missing_shards(files), None):
        raise FileNotFoundError(f"the shard {folder / missing} is missing")
    return _headers(files, keep_open)


def _indexed_headers(index: Path, keep_open: ExitStack) -> list[Header]:
    shard_of = read_index(index)
    files = {shard: index.parent / shard for shard in sorted(set(shard_of.values()))}
    for file in files.values():
        if not file.is_file():
            raise FileNotFoundError(f"the shard {file} is missing; {index.name} lists it")
    headers = dict(zip(files, _headers(list(files.values()), keep_open), strict=True))
    for name, shard in shard_of.items():
        if name not in headers[shard].tensors:
            raise ValueError(f"{index} puts {name!r} in {shard}, which does not hold it")
    # A tensor that the index omits is kept, since it may be a scale.
    return [
        replace(
            header,
            tensors={n: t for n, t in header.tensors.items() if shard_of.get(n, shard) == shard},
        )
        for shard, header in headers.items()
    ]
