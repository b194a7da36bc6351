"""The CUDA kernels against XLA and PyTorch on the first GPU. `make bench-gpu` runs this."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_fp8 as fp8
from benchmarks.timing import interleaved
from jax_fp8 import cuda
from jax_fp8._native import cuda as backend

# One timed call runs this many cases, each on its own arrays. That takes the weights far past L2,
# and spreads the cost of a dispatch.
COPIES = 16
ROUNDS = 20
ROWS, TILES, BLOCKS = (1, None), (1, 128), (128, 128)
CONTRACT_LAST = (((1,), (1,)), ((), ()))

Timed = Callable[[], object]
Copies = Sequence[tuple[Any, ...]]


class Product(NamedTuple):
    label: str
    shape: tuple[int, int, int]  # M, N, K
    x_block: tuple[int, int | None] | None  # None leaves the activations in bf16.
    w_block: tuple[int, int | None]
    goal: float | None
    gelu: bool = False


PRODUCTS = [
    Product("row and column scales", (4096, 7168, 4096), ROWS, ROWS, 1.6),
    Product("(1, 128) and (128, 128) scales", (4096, 7168, 4096), TILES, BLOCKS, 1.4),
    Product("bf16 by row-scaled FP8", (1, 14336, 4096), None, ROWS, 1.5),
    Product("bf16 by row-scaled FP8", (16, 14336, 4096), None, ROWS, 1.5),
    Product("bf16 by (128, 128) scales", (16, 14336, 4096), None, BLOCKS, 1.5),
    Product("row scales, bias and GELU", (4096, 7168, 4096), ROWS, ROWS, None, gelu=True),
]


def normal(seed: int, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def widened(x: Any, dtype: Any) -> Array:
    """The plain-JAX spelling of dequantization, so that none of our kernels takes part."""
    if not isinstance(x, fp8.Fp8Array):
        return x.astype(dtype)
    (rows, cols), (grid_rows, grid_cols) = x.shape, x.scale.shape
    blocks = x.data.reshape(grid_rows, rows // grid_rows, grid_cols, cols // grid_cols)
    return (blocks.astype(dtype) * x.scale.astype(dtype)[:, None, :, None]).reshape(x.shape)


def over(copies: Copies, function: Callable[..., Any]) -> Timed:
    lowered = jax.jit(lambda copies: [function(*each) for each in copies]).lower(copies)
    run = lowered.compile()
    return lambda: jax.block_until_ready(run(copies))


def by_default(copies: Copies, function: Callable[..., Any]) -> Timed:
    """On our default lowering, which is what runs until `tune` has chosen a kernel."""
    with mock.patch.dict(os.environ, JAX_FP8_CUDA="off"):
        return over(copies, function)


def first_call(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, str, float]:
    """The result, the kernels that gave it, and the seconds it took with nothing cached."""
    jax.block_until_ready(jax.live_arrays())
    cuda.configure()
    start = time.perf_counter()
    result = jax.block_until_ready(jax.jit(function)(*args))
    return result, ", ".join(backend.launches()) or "XLA", time.perf_counter() - start


def torch_product(product: Product, copies: Copies) -> Timed | None:
    """torch._scaled_mm, where there is a CUDA build of PyTorch and it takes these scales."""
    if product.x_block is None or product.gelu:
        return None
    with contextlib.suppress(ImportError, RuntimeError, ValueError):
        import torch

        if not torch.cuda.is_available():
            return None

        def tensors(q: fp8.Fp8Array) -> tuple[Any, Any]:
            data = torch.tensor(np.asarray(q.data).view(np.uint8), device="cuda")
            scale = torch.tensor(np.asarray(q.scale), device="cuda")
            return data.view(torch.float8_e4m3fn), scale

        fast = product.x_block == ROWS  # Block scales promote every 128 of K, in ours too.
        operands = []
        for x, w, _ in copies:
            (a, a_scale), (b, b_scale) = tensors(x), tensors(w)
            a_scale = a_scale if fast else a_scale.T.contiguous().T
            operands.append((a, b.T, a_scale, b_scale.T))

        def run() -> None:
            for a, b, a_scale, b_scale in operands:
                torch._scaled_mm(a, b, a_scale, b_scale, None, None, torch.bfloat16, fast)
            torch.cuda.synchronize()

        run()
        return run
    return None


def product_row(product: Product) -> list[str]:
    m, n, k = product.shape

    def layer(x: Array, w: Array, bias: Array) -> Array:
        y = lax.dot_general(x, w, CONTRACT_LAST)
        return jax.nn.gelu(y + bias) if product.gelu else y

    def xla_fp8(x: Any, w: Any, bias: Array) -> Array:
        return layer(widened(x, jnp.bfloat16), widened(w, jnp.bfloat16), bias)

    wide = [(normal(i, m, k), normal(~i, n, k) * k**-0.5, normal(i, n)) for i in range(COPIES)]
    narrow = [
        (
            x if product.x_block is None else fp8.quantize(x, block=product.x_block),
            fp8.quantize(w, block=product.w_block),
            bias,
        )
        for x, w, bias in wide
    ]
    ours = fp8.rewrite(layer, strict=True)
    result, kernel, seconds_to_compile = first_call(ours, narrow[0])
    with jax.default_matmul_precision("highest"):
        expected = layer(*(widened(each, jnp.float32) for each in narrow[0]))
    # bf16's rounding is 2^-8 of an element. The rest is room for fast accumulation.
    error = float(jnp.abs(result - expected).max() / jnp.abs(expected).max())
    if not error <= 2**-6:
        raise SystemExit(f"{product.label}: the result is off by {error:.2g} of its largest")

    cases = {"bf16": over(wide, layer), "ours": over(narrow, ours), "xla": over(narrow, xla_fp8)}
    cases["default"] = by_default(narrow, ours)
    if scaled_mm := torch_product(product, narrow):
        cases["torch"] = scaled_mm
    seconds = interleaved(cases, ROUNDS)
    speedups = {name: f"{seconds['bf16'] / each:.2f}" for name, each in seconds.items()}
    return [
        f"{m}, {n}, {k}",
        product.label,
        kernel,
        f"{seconds['bf16'] / COPIES * 1e6:.1f}",
        speedups["ours"],
        str(product.goal or ""),
        speedups["default"],
        speedups["xla"],
        speedups.get("torch", "n/a"),
        f"{seconds_to_compile:.2f}",
    ]


def bandwidth_rows(size: int) -> list[list[str]]:
    wide = [(normal(i, size, size),) for i in range(COPIES)]
    narrow = [(x.astype(jnp.float8_e4m3fn),) for (x,) in wide]
    # Each has the bytes that it must move for an element.
    operations: dict[str, tuple[Copies, Callable[[Array], Any], int]] = {
        "device copy": (wide, jnp.copy, 4),
        "max": (narrow, fp8.max, 1),
        "absmax of rows": (narrow, lambda x: fp8.absmax(x, 1), 1),
        "sum of columns": (narrow, lambda x: fp8.sum(x, 0), 1),
        "quantize, one scale": (wide, fp8.quantize, 5),
        "quantize by rows": (wide, lambda x: fp8.quantize(x, block=ROWS), 3),
        "quantize by (1, 128)": (wide, lambda x: fp8.quantize(x, block=TILES), 3),
        "quantize by (128, 128)": (wide, lambda x: fp8.quantize(x, block=BLOCKS), 3),
    }
    firsts = {name: first_call(f, copies[0])[1:] for name, (copies, f, _) in operations.items()}
    cases = {
        (name, build): build(*each[:2])
        for name, each in operations.items()
        for build in (over, by_default)
    }
    rates = {
        (name, build): operations[name][2] * size**2 * COPIES / seconds / 1e9
        for (name, build), seconds in interleaved(cases, ROUNDS).items()
    }
    return [
        [
            name,
            kernel,
            f"{rates[name, over]:.0f}",
            f"{rates[name, over] / rates['device copy', over]:.0%}",
            f"{rates[name, by_default]:.0f}",
            f"{first:.2f}",
        ]
        for name, (kernel, first) in firsts.items()
    ]


def print_table(header: str, rows: Sequence[Sequence[str]]) -> None:
    names = header.split(" | ")
    for row in (names, ["---"] * len(names), *rows):
        print("|", " | ".join(row), "|")


def main() -> None:
    if jax.default_backend() != "gpu":
        raise SystemExit(f"this benchmark needs JAX on a CUDA GPU: {cuda.status()}")
    os.environ.setdefault("JAX_FP8_CUDA", "wgmma" if backend.device()[1] == 90 else "mma")
    os.environ["JAX_FP8_CUDA_CACHE"] = ""
    print(f"{cuda.status()}; jax {jax.__version__}\n\nSpeed as a multiple of XLA's in bf16:\n")
    print_table(
        "M, N, K | Operands | Kernel | bf16, us | Kernel's | Goal | Our default | Plain JAX FP8 | "
        "PyTorch | First call, s",
        [product_row(each) for each in PRODUCTS],
    )
    print("\nOn 8192 by 8192:\n")
    print_table(
        "Operation | Kernel | GB/s | Of a copy | Our default, GB/s | First call, s",
        bandwidth_rows(8192),
    )


if __name__ == "__main__":
    main()
