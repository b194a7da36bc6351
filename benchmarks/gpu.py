"""Products, reductions and quantization on the first GPU. `make bench-gpu` runs this."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_fp8 as fp8
from benchmarks.gpu_timing import (
    Copies,
    Timed,
    normal,
    over,
    own_kernels,
    speeds,
    start,
)
from benchmarks.results import report
from jax_fp8._native import cuda as backend
from jax_fp8._src.native import cuda

COPIES = 16
ROWS, TILES, BLOCKS = (1, None), (1, 128), (128, 128)
CONTRACT_LAST = (((1,), (1,)), ((), ()))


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
    Product("(1, 128) scales on both sides", (4096, 7168, 4096), TILES, TILES, 1.4),
    Product("bf16 by row-scaled FP8", (1, 14336, 4096), None, ROWS, 1.5),
    Product("bf16 by row-scaled FP8", (16, 14336, 4096), None, ROWS, 1.5),
    Product("bf16 by (128, 128) scales", (16, 14336, 4096), None, BLOCKS, 1.5),
    Product("row scales, bias and GELU", (4096, 7168, 4096), ROWS, ROWS, None, gelu=True),
]


def widened(x: Any, dtype: Any) -> Array:
    """The plain-JAX spelling of dequantization, so that none of our kernels takes part."""
    if not isinstance(x, fp8.Fp8Array):
        return x.astype(dtype)
    (rows, cols), (grid_rows, grid_cols) = x.shape, x.scale.shape
    blocks = x.data.reshape(grid_rows, rows // grid_rows, grid_cols, cols // grid_cols)
    return (blocks.astype(dtype) * x.scale.astype(dtype)[:, None, :, None]).reshape(x.shape)


def first_call(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[str, str]:
    """Our kernels that serve it, and the seconds that it takes with none of them compiled."""
    jax.block_until_ready(jax.live_arrays())
    with mock.patch.dict(os.environ, JAX_FP8_CUDA=own_kernels(), JAX_FP8_CUDA_CACHE=""):
        cuda.configure()
        begin = time.perf_counter()
        jax.block_until_ready(jax.jit(lambda *args: function(*args))(*args))
    return ", ".join(backend.launches()) or "XLA", f"{time.perf_counter() - begin:.2f}"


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
    kernel, seconds_to_compile = first_call(ours, narrow[0])
    cases = {"xla": over(narrow, ours), "ours": over(narrow, ours, own_kernels())}
    if product.x_block == TILES and backend.device()[1] == 90 and cuda.has_cublaslt():
        cases["cublaslt"] = over(narrow, ours, "cublaslt")
    with jax.default_matmul_precision("highest"):
        expected = layer(*(widened(each, jnp.float32) for each in narrow[0]))
    for name, case in cases.items():
        # bf16's rounding is 2^-8 of an element. The rest is room for fast accumulation.
        error = float(jnp.abs(case()[0] - expected).max() / jnp.abs(expected).max())
        if not error <= 2**-6:
            raise SystemExit(f"{product.label}: {name} is off by {error:.2g} of the largest result")

    cases["bf16"] = over(wide, layer)
    if scaled_mm := torch_product(product, narrow):
        cases["torch"] = scaled_mm
    cells = speeds(cases, COPIES)
    figures = [cells.get(name, "") for name in ("bf16", "xla", "cublaslt", "ours", "torch")]
    goal = str(product.goal or "")
    return [f"{m}, {n}, {k}", product.label, *figures, goal, kernel, seconds_to_compile]


def bandwidth_rows(size: int) -> list[list[str]]:
    wide = [(normal(i, size, size),) for i in range(COPIES)]
    narrow = [(x.astype(jnp.float8_e4m3fn),) for (x,) in wide]
    # Each has the bytes that it must move for an element.
    operations: dict[str, tuple[Copies, Callable[[Array], Any], int]] = {
        "max": (narrow, fp8.max, 1),
        "absmax of rows": (narrow, lambda x: fp8.absmax(x, 1), 1),
        "sum of columns": (narrow, lambda x: fp8.sum(x, 0), 1),
        "quantize, one scale": (wide, fp8.quantize, 5),
        "quantize by rows": (wide, lambda x: fp8.quantize(x, block=ROWS), 3),
        "quantize by (1, 128)": (wide, lambda x: fp8.quantize(x, block=TILES), 3),
        "quantize by (128, 128)": (wide, lambda x: fp8.quantize(x, block=BLOCKS), 3),
    }
    rows = []
    for name, (copies, function, element_bytes) in operations.items():
        kernel, first = first_call(function, copies[0])
        cases = {"bf16": over(wide, jnp.copy), "xla": over(copies, function)}
        cases["ours"] = over(copies, function, own_kernels())
        copy_us, *ratios = map(float, speeds(cases, COPIES).values())
        rates = [4 / copy_us, *(ratio * element_bytes / copy_us for ratio in ratios)]
        rows.append([name, *(f"{rate * size**2 / 1e3:.0f}" for rate in rates), kernel, first])
    return rows


def main() -> None:
    start()
    report(
        "gpu.products",
        "Speed as a multiple of XLA's in bf16:",
        (
            "M, N, K",
            "Operands",
            "bf16, us",
            "Default lowering",
            "cuBLASLt",
            "Our kernel",
            "PyTorch",
            "Goal",
            "Kernel",
            "First call, s",
        ),
        [product_row(each) for each in PRODUCTS],
    )
    report(
        "gpu.bandwidth",
        "On 8192 by 8192, in GB/s:",
        ("Operation", "A copy", "Default lowering", "Our kernel", "Kernel", "First call, s"),
        bandwidth_rows(8192),
    )


if __name__ == "__main__":
    main()
