"""Products with e4m3fn weights, beside the fastest of XLA and PyTorch in f32 or bf16."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_fp8 as fp8
from benchmarks.limits import Limits
from benchmarks.products import Case, ours, quantized, random_bf16, rivals, xla
from benchmarks.results import report
from benchmarks.timing import interleaved
from jax_fp8 import _native

SHAPES = ((1, 14336, 4096), (16, 14336, 4096), (128, 4096, 4096), (2048, 2048, 2048))
OURS = "jax_fp8"


def at_level(level: str, case: Case) -> Any:
    before = _native.cpu_level()
    _native.select_cpu_level(level)
    result = jax.block_until_ready(case())
    _native.select_cpu_level(before)
    return result


def compare(m: int, n: int, k: int, limits: Limits) -> dict[str, str]:
    x, w = random_bf16(0, m, k), random_bf16(1, n, k)
    rows = quantized(w, "rowwise")
    by_rows = ours(rows)
    own = {
        OURS: by_rows(x),
        "f32 activations": by_rows(x.astype(jnp.float32)),
        "weight as [K, N]": ours(rows, "kn")(x),
        "FP8 by FP8": by_rows(quantized(x, "rowwise")),
        "128-blocks": ours(quantized(w, "blockwise"))(x),
        "MXFP8": ours(quantized(w, "mxfp8"))(x),
    }
    for level, usable in _native.cpu_levels():
        if usable and level != _native.cpu_level() and not level.endswith("-model"):
            own[f"level {level}"] = functools.partial(at_level, level, own[OURS])
    stock = {name: make(x) for name, make in rivals(w).items()}
    others = {"XLA bf16 by FP8": xla(rows, "kn")(x)}
    cases = own | stock | others
    seconds = interleaved(cases | limits.cases, rounds=15)
    best = min(seconds[name] for name in stock)
    bandwidth, peak = limits.rates(seconds)
    cells = {name: f"{seconds[name] * 1e3:.3g}, {best / seconds[name]:.2f}x" for name in cases}
    share = limits.share(seconds, OURS, n * k, 2 * m * n * k)
    return cells | {
        "The machine's limits": f"{bandwidth / 1e9:.0f} GB/s, {peak / 1e9:.0f} GFLOP/s",
        "Our share of the one that binds": share,
    }


def epilogue_cost() -> None:
    x, residual, bias = random_bf16(0, 2048, 2048), random_bf16(1, 2048, 2048), random_bf16(2, 2048)
    w = quantized(random_bf16(3, 2048, 2048), "rowwise")
    bare = jax.jit(fp8.rewrite(lambda x, w: x @ w.T))
    fused = jax.jit(fp8.rewrite(lambda x, w, b, r: jax.nn.gelu(x @ w.T + b) + r))
    seconds = interleaved(
        {"bare": lambda: bare(x, w), "bias, GELU, residual": lambda: fused(x, w, bias, residual)},
        15,
    )
    rows = [(name, each * 1e3, each / seconds["bare"]) for name, each in seconds.items()]
    report(
        "gemm.epilogue",
        "A fused epilogue at 2048 cubed",
        ("product", "ms", "time against bare"),
        rows,
    )


def call_overhead() -> None:
    x = random_bf16(0, 8, 8)
    w, stock, own = quantized(x, "rowwise"), jax.jit(jnp.dot), jax.jit(fp8.dot)
    cases = {"XLA bf16": lambda: stock(x, x), "jax_fp8": lambda: own(x, w)}
    # A busy neighbour on the core doubles a call this short, so the best round is given too.
    median, best = interleaved(cases, 61), interleaved(cases, 61, summary=min)
    report(
        "gemm.tiny",
        "A jitted 8 by 8 product",
        ("product", "µs, median", "µs, best round"),
        [(name, median[name] * 1e6, best[name] * 1e6) for name in cases],
    )


def main() -> None:
    limits = Limits()
    columns = [compare(*shape, limits) for shape in SHAPES]
    report(
        "gemm",
        "Time in ms, and speed against the fastest rival",
        ("M, N, K", *(", ".join(map(str, shape)) for shape in SHAPES)),
        [(name, *(column[name] for column in columns)) for name in columns[0]],
    )
    epilogue_cost()
    call_overhead()


if __name__ == "__main__":
    main()
