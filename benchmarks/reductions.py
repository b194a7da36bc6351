"""Reductions and quantization on 8192 by 8192, beside XLA merely touching the same bytes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_fp8 as fp8
from benchmarks.products import random_bf16
from benchmarks.results import report
from benchmarks.timing import copy_jax, interleaved, rotated

SIZE = 8192
Timed = tuple[Callable[..., Any], Any]


def first_values(result: Any) -> np.ndarray:
    """Of a quantized result, its codes."""
    if isinstance(result, fp8.Fp8Array):
        result = result.data
    return np.ravel(jax.tree.leaves(result)[0])[:4096].astype(np.float32)


def row(name: str, own: Timed, floor: Timed, stock: Timed) -> tuple[Any, ...]:
    pairs = {"own": own, "floor": floor, "stock": stock}
    jitted = {key: jax.jit(function) for key, (function, _) in pairs.items()}
    mine, theirs = (first_values(jitted[key](pairs[key][1])) for key in ("own", "stock"))
    # Stock XLA divides where we multiply and sums in another order: an FP8 step apart at most.
    np.testing.assert_allclose(mine, theirs, rtol=0.13, atol=0.01)
    results = {key: map(jitted[key], rotated(pairs[key][1], copy_jax)) for key in pairs}
    seconds = interleaved({key: each.__next__ for key, each in results.items()}, 5)
    speed = min(seconds["floor"], seconds["stock"]) / seconds["own"]
    return name, *(seconds[key] * 1e3 for key in pairs), speed


def reduction_row(kind: str, x: jax.Array, axis: int | None) -> tuple[Any, ...]:
    stock: dict[str, Any] = {
        "max": jnp.max,
        "min": jnp.min,
        "absmax": lambda x, axis: jnp.abs(x).max(axis),
        "sum": functools.partial(jnp.sum, dtype=jnp.float32),
    }
    integers = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return row(
        f"{kind} of {x.dtype}{list(x.shape)}, axis {axis}",
        (lambda x: getattr(fp8, kind)(x, axis), x),
        (lambda x: jnp.max(x, axis), integers),
        (lambda x: stock[kind](x, axis), x),
    )


def stock_quantize(x: jax.Array, block: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    tiles = x.astype(jnp.float32).reshape(SIZE // block[0], block[0], SIZE // block[1], block[1])
    scale = jnp.abs(tiles).max((1, 3), keepdims=True) / 448
    return jnp.clip(tiles / scale, -448, 448).astype(jnp.float8_e4m3fn).reshape(x.shape), scale


def main() -> None:
    wide = random_bf16(0, SIZE, SIZE)
    codes = wide.astype(jnp.float8_e4m3fn)
    rows = [reduction_row("max", codes, axis) for axis in (None, 0, 1)]
    rows += [reduction_row(kind, codes, 1) for kind in ("min", "absmax", "sum")]
    rows += [reduction_row("sum", codes, 0), reduction_row("max", wide, 1)]
    rows += [reduction_row("max", codes.reshape(-1, 8), axis) for axis in (0, 1)]
    headings = ("operation", "ms", "floor, ms", "stock XLA, ms", "speed against the faster")
    report(
        "reductions",
        "Reductions; the floor is XLA's max of the same bytes as integers",
        headings,
        rows,
    )

    narrowing = (lambda x: x.astype(jnp.uint8), lax.bitcast_convert_type(wide, jnp.uint16))
    blocks = {
        "rows": (1, SIZE),
        "columns": (SIZE, 1),
        "one scale": (SIZE, SIZE),
        "(1, 128)": (1, 128),
        "(128, 128)": (128, 128),
        "(1, 32)": (1, 32),
    }
    rows = [
        row(
            f"quantize bf16, {name}",
            (functools.partial(fp8.quantize, block=block), wide),
            narrowing,
            (functools.partial(stock_quantize, block=block), wide),
        )
        for name, block in blocks.items()
    ]
    q = fp8.quantize(wide, block=(1, None))
    widening = (lambda x: x.astype(jnp.uint16), lax.bitcast_convert_type(codes, jnp.uint8))
    stock = (lambda q: (q.data.astype(jnp.float32) * q.scale).astype(jnp.bfloat16), q)
    rows.append(row("dequantize to bf16", (fp8.Fp8Array.dequantize, q), widening, stock))
    report(
        "quantization",
        "Quantization; the floor is XLA's integer copy between the same widths",
        headings,
        rows,
    )


if __name__ == "__main__":
    main()
