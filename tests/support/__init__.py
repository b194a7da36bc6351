"""The float64 oracle, random operands, and ways to see what ran."""

import contextlib
import os
import re
import subprocess
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jax_fp8 as fp8
from jax_fp8 import _native
from jax_fp8._src.core.formats import BF16, E3M4, E4M3FN, E8M0, F16, F32, FP8, WIDE

__all__ = ["BF16", "E3M4", "E4M3FN", "E8M0", "F16", "F32", "FP8", "WIDE"]

ON_GPU = os.environ.get("JAX_FP8_TEST_GPU") == "1"
# The formats that have kernels where the tests run.
FP8_HERE = tuple(dtype for dtype in FP8 if not (ON_GPU and dtype == E3M4))

A = np.array([[1, 2], [3, 4]], np.float32)
B = np.array([[1, 0.5], [-1, 2]], np.float32)
P = np.array([[-2, 9], [-2, 19]], np.float32)  # (A * 0.5) @ (B * 4)


def f64(x):
    """The exact value of an array or an Fp8Array."""
    if not isinstance(x, fp8.Fp8Array):
        with np.errstate(invalid="ignore"):
            return np.asarray(x).astype(np.float64)
    scaled = f64(x.data) * expand(f64(x.scale), x.block, x.shape)
    return scaled if x.offset is None else scaled + f64(x.offset)


def expand(grid, block, shape):
    for axis, size in enumerate(block or ()):
        if size is not None:
            grid = np.take(grid, np.arange(shape[axis]) // size, axis)
    return np.broadcast_to(grid, shape)


def bits(x):
    x = np.asarray(x)
    return x.view(f"uint{8 * x.dtype.itemsize}")


def all_codes(dtype):
    return np.arange(256**dtype.itemsize, dtype=f"uint{8 * dtype.itemsize}").view(dtype)


def padded(x, size, dtype=None):
    """A matrix padded with zeros to size by size."""
    x = np.asarray(x, np.float32)
    return np.pad(x, [(0, size - n) for n in x.shape]).astype(dtype or x.dtype)


def normal(seed, shape, dtype=F32):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def random_fp8(seed, shape, block=None, dtype=E4M3FN, scale_dtype=F32, wide=F32, signed=False):
    """Random codes and scales, made without the code under test."""
    rng = np.random.default_rng([seed, 1])
    grid = [
        1 if b is None else -(-n // b)
        for n, b in zip(shape, block or (None,) * len(shape), strict=True)
    ]
    scale = np.exp2(rng.uniform(-2, 2, grid)) * (rng.choice([-1, 1], grid) if signed else 1)
    return fp8.Fp8Array(
        normal(seed, shape, dtype), np.asarray(scale).astype(scale_dtype), block, wide
    )


def lying(q, last):
    """The same array as the transpose of one that has these axes last, until it is flattened."""
    last = sorted(np.ravel(last).astype(int) % max(q.ndim, 1))
    order = [axis for axis in range(q.ndim) if axis not in last] + last
    return jax.tree.map(lambda leaf: leaf, q.transpose(order)).transpose(np.argsort(order))


def rounding(dtype):
    return float(ml_dtypes.finfo(dtype).eps) / 2


def assert_within(actual, expected, bound):
    actual, expected = f64(actual), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    with np.errstate(invalid="ignore"):
        excess = np.where(finite, np.nan_to_num(np.abs(actual - expected), nan=np.inf) - bound, -1)
    if excess.size and excess.max() > 0:
        at = np.unravel_index(excess.argmax(), excess.shape)
        raise AssertionError(
            f"at {at}: {actual[at]} is not {expected[at]}, by {excess[at]:.3g} too much"
        )


def assert_product(actual, subscripts, lhs, rhs):
    """Within the worst case of K f32 additions and a few scalings, and the result's rounding."""
    a, b = f64(lhs), f64(rhs)
    with np.errstate(invalid="ignore"):
        expected = np.einsum(subscripts, a, b)
        size = np.einsum(subscripts, np.abs(a), np.abs(b))
    inputs, output = subscripts.split("->")
    k = np.prod(
        [n for name, n in zip(inputs.split(",")[0], a.shape, strict=True) if name not in output]
    )
    # Hopper's FP8 tensor cores keep 14 bits between promotions, and TF32 has 11.
    unit = 2.0**-10 if jax.default_backend() == "gpu" else 0
    bound = ((k + 6) * 2.0**-24 + unit) * size
    tiny = float(ml_dtypes.finfo(actual.dtype).smallest_subnormal)
    assert_within(
        actual, expected, bound + rounding(actual.dtype) * (np.abs(expected) + bound) + tiny
    )


def _launch_counts():
    return Counter(
        _native.cuda.launches() if jax.default_backend() == "gpu" else _native.cpu_launches()
    )


@contextlib.contextmanager
def launches():
    """Counts the kernels that run within. Block on the results before leaving."""
    before, seen = _launch_counts(), Counter()
    yield seen
    seen.update(_launch_counts() - before)


@contextlib.contextmanager
def compilations():
    """Lists an entry for each program that XLA compiles within."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def run_on_kernels(function, *args):
    """The result, having checked that one of our kernels made it."""
    with launches() as seen:
        result = jax.block_until_ready(function(*args))
    assert seen, "no kernel ran"
    return result


def lowered(function, *args):
    return jax.jit(function).lower(*args).as_text()


def compiled(function, *args):
    return jax.jit(function).lower(*args).compile().as_text()


def calls(function, *args, target=None):
    """The calls to a target. With none, the products on our kernels, which may share calls."""
    text = compiled(function, *args)
    count = text.count('custom_call_target="jax_fp8_{}"'.format(target or "gemm"))
    shared = () if target else re.findall(r'"jax_fp8_multi_gemm".*operands = "(.*?)"', text)
    return count + len(re.findall(r"\b(?:rhs|gate)\b", " ".join(shared)))


def large_ops(function, *args, size):
    """The compiled instructions, other than our calls, that compute at least `size` elements."""
    free = (
        "parameter",
        "custom-call",
        "get-tuple-element",
        "bitcast",
        "tuple",
        "while",
        "constant",
    )
    found = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", compiled(function, *args))
    return [
        op
        for shape, op in found
        if op not in free and np.prod(list(map(int, shape.split(",")))) >= size
    ]


def widens_fp8(function, *args):
    return re.search(r"stablehlo.convert.*xf8E4M3FN>\) ->", lowered(function, *args))


def dq(data, scale, wide=jnp.float32):
    return data.astype(wide) * jnp.asarray(scale).astype(wide)


def dequantized(tree):
    def is_fp8(x):
        return isinstance(x, fp8.Fp8Array)

    return jax.tree.map(lambda x: x.dequantize() if is_fp8(x) else x, tree, is_leaf=is_fp8)


def run_python(*args, check=True, cwd=None, **environment):
    """A new interpreter on the CPU, for what happens at import or once in a process."""
    process = subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, "JAX_PLATFORMS": "cpu", **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0 or not check, process.stderr
    return process
