"""Loading FP8, wide and FP4 checkpoints from the cache: `python -m benchmarks.loading`."""

import argparse
import functools
import json
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

import jax_fp8 as fp8
from benchmarks.memory import MIB, peak_growth
from benchmarks.results import report
from benchmarks.timing import copy_jax, interleaved, rotated
from jax_fp8._src.core.blocks import grid_shape
from jax_fp8._src.core.formats import BF16, E4M3FN

BLOCK = (128, 128)
SHARDS = 4
# A layer of an 8B dense model, and an expert of a 30B mixture, which has far more tensors a byte.
WEIGHT_SHAPES = {"dense": (12288, 4096), "experts": (768, 2048)}
SLOWEST_RATIO = 2


def checksum(*arrays: jax.Array | np.ndarray) -> list[int]:
    return [zlib.crc32(np.asarray(array).view(np.uint8).data) for array in arrays]


def write_checkpoint(folder: Path, shape: tuple[int, int], size: int) -> dict[str, list[int]]:
    """Random weights in DeepSeek's layout. Returns the checksums of each and of its scale."""
    rng = np.random.default_rng(0)
    weight_bytes = shape[0] * shape[1]
    shard_of: dict[str, str] = {}
    checksums = {}
    for shard in range(SHARDS):
        tensors: dict[str, np.ndarray] = {}
        for index in range(-(-size // (SHARDS * weight_bytes))):
            name = f"layers.{shard}.{index}.weight"
            data = rng.bit_generator.random_raw(weight_bytes // 8).view(E4M3FN).reshape(shape)
            scale = rng.random(grid_shape(shape, BLOCK), np.float32)
            tensors |= {name: data, f"{name}_scale_inv": scale}
            checksums[name] = checksum(data, scale)
        file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        save_file(tensors, folder / file)
        shard_of |= dict.fromkeys(tensors, file)
    quantization = {"quant_method": "fp8", "weight_block_size": BLOCK}
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return checksums


def loader(folder: Path) -> Callable[[], object]:
    return lambda: fp8.load(folder)


def measure(folder: Path, shape: tuple[int, int], size: int) -> tuple[list[float], bool]:
    """A row of the table, and whether time and memory are within their limits."""
    expected = write_checkpoint(folder, shape, size)
    if {name: checksum(q.data, q.scale) for name, q in fp8.load(folder).items()} != expected:
        raise AssertionError("load did not return the bytes that were written")
    files = sorted(folder.glob("*.safetensors"))
    sizes = [file.stat().st_size for file in files]
    seconds = interleaved(
        {
            "load": loader(folder),
            "read": lambda: [file.read_bytes() for file in files],
            # NumPy asks for huge pages, which can make it the faster way to read.
            "fromfile": lambda: [np.fromfile(file, np.uint8) for file in files],
        },
        rounds=5,
    )
    speed = min(seconds["read"], seconds["fromfile"]) / seconds["load"]
    peak = peak_growth(loader, folder)
    row = [2 * len(expected), sum(sizes) // MIB, *seconds.values(), speed, peak // MIB]
    return row, speed >= 1 / SLOWEST_RATIO and peak <= sum(sizes) + max(sizes)


def quantize_rows(name: str, array: jax.Array) -> fp8.Fp8Array:
    return fp8.quantize(array, block=(1, None))


def quantizing_loader(folder: Path) -> Callable[[], object]:
    jax.block_until_ready(quantize_rows("", jax.numpy.ones((8, 8))))  # Starts the compiler.
    return lambda: fp8.load(folder, transform=quantize_rows)


def measure_transform(folder: Path, size: int) -> tuple[list[float], bool]:
    """A row of the table, and whether the peak is within the result and three wide tensors."""
    wide = np.random.default_rng(0).standard_normal(WEIGHT_SHAPES["dense"], np.float32).astype(BF16)
    count = -(-size // wide.nbytes)
    save_file({f"{i}.weight": wide for i in range(count)}, folder / "model.safetensors")
    result = count * quantize_rows("", jax.numpy.asarray(wide)).nbytes
    peak = peak_growth(quantizing_loader, folder)
    beyond = (peak - result) / wide.nbytes
    return [count * wide.nbytes // MIB, result // MIB, peak // MIB, beyond], beyond <= 3


def measure_four_bits(folder: Path) -> list[list[object]]:
    """The time to load a weight, and to multiply a few rows by it."""
    rng, (rows, columns) = np.random.default_rng(0), WEIGHT_SHAPES["dense"]
    packed = rng.integers(0, 256, (rows, columns // 2), np.uint8)
    exponents = rng.integers(120, 128, (rows, columns // 32), np.uint8)
    tensors = {
        "MXFP8.weight": rng.standard_normal((rows, columns), np.float32).astype(E4M3FN),
        "MXFP8.weight_scale": exponents,
        "MXFP4.weight": packed,
        "MXFP4.weight_scale": exponents,
        "NVFP4.weight": packed,
        "NVFP4.weight_scale": rng.uniform(1, 448, (rows, columns // 16)).astype(E4M3FN),
        "NVFP4.weight_scale_2": np.array(0.01, np.float32),
    }
    save_file(tensors, folder / "model.safetensors")
    quantization = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))

    weights, product = fp8.load(folder, np.float32), jax.jit(lambda x, w: fp8.dot(x, w.T))
    inputs = {m: jax.numpy.asarray(rng.standard_normal((m, columns), np.float32)) for m in (1, 8)}
    cases: dict[tuple[str, int], Callable[[], object]] = {}
    for name, weight in sorted(weights.items()):
        expected = np.asarray(inputs[1]) @ np.asarray(weight).T
        np.testing.assert_allclose(product(inputs[1], weight), expected, atol=1e-4 * expected.max())
        copies = rotated(weight, copy_jax)
        cases[name, 0] = functools.partial(fp8.load, folder, include=name)
        for m, x in inputs.items():
            cases[name, m] = functools.partial(lambda x, ws: product(x, next(ws)), x, copies)
    seconds = interleaved(cases, rounds=15)
    return [
        [
            name.removesuffix(".weight"),
            weight.nbytes / weight.size,
            *(1e3 * seconds[name, m] for m in (0, *inputs)),
            seconds["MXFP8.weight", 1] / seconds[name, 1],
        ]
        for name, weight in sorted(weights.items())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048, help="the checkpoint's size")
    args = parser.parse_args()
    rows, misses = [], []
    for name, shape in WEIGHT_SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            row, within_limits = measure(Path(folder), shape, args.mib * MIB)
        rows.append([name, *row])
        misses += [] if within_limits else [name]
    headings = ["tensors", "MiB", "load s", "read_bytes s", "np.fromfile s", "speed"]
    title = f"Loading {SHARDS} cached shards; speed is against the faster read"
    report("loading", title, ["weights", *headings, "peak MiB"], rows)
    with tempfile.TemporaryDirectory() as folder:
        row, within_limits = measure_transform(Path(folder), args.mib * MIB)
    misses += [] if within_limits else ["transform"]
    headings = ["file MiB", "result MiB", "peak MiB", "wide tensors beyond the result"]
    report("loading.transform", "Quantizing bf16 weights as they are read", headings, [row])
    with tempfile.TemporaryDirectory() as folder:
        headings = [
            "format",
            "bytes a weight",
            "load ms",
            "1 row ms",
            "8 rows ms",
            "1 row, speed against MXFP8",
        ]
        title = f"A weight of {WEIGHT_SHAPES['dense']}, by rows of f32"
        report("loading.four_bits", title, headings, measure_four_bits(Path(folder)))
    if misses:
        sys.exit(f"over {SLOWEST_RATIO} times a read, or over the limit on memory: {misses}")


if __name__ == "__main__":
    main()
