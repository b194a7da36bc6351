"""Calls to the three targets, with their right results from NumPy."""

import dataclasses
import math

import jax
import ml_dtypes
import numpy as np

from jax_fp8 import ffi

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E4M3UZ, E5M2UZ = ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz
E8M0, BF16, F16, F32 = ml_dtypes.float8_e8m0fnu, ml_dtypes.bfloat16, np.float16, np.float32
FP8 = (E4M3, E5M2, E4M3UZ, E5M2UZ)


@dataclasses.dataclass
class Case:
    request: ffi.Request
    operands: list


def make_case(target, operands, results, /, **attributes):
    """`results` are (shape, dtype) pairs. An operand may be a ShapeDtypeStruct, for planning."""
    request = ffi.Request(
        target,
        tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands),
        tuple(jax.ShapeDtypeStruct(*each) for each in results),
        {"version": ffi.VERSION, **attributes},
    )
    return Case(request, list(operands))


def f64(x):
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype(np.float64)


def every_code(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size).astype(f"u{size}").view(dtype)


def grid_shape(shape, block):
    return tuple(-(-n // b) if b else 1 for n, b in zip(shape, block, strict=True))


def expand(grid, shape, block):
    """A scale with an element for each element of its data."""
    indices = [np.arange(n) // (b or max(n, 1)) for n, b in zip(shape, block, strict=True)]
    return grid[np.ix_(*indices)]


def reduce_blocks(ufunc, x, block):
    with np.errstate(invalid="ignore"):
        for axis, size in enumerate(block):
            x = ufunc.reduceat(x, np.arange(0, x.shape[axis], size or x.shape[axis]), axis)
    return x


@dataclasses.dataclass
class Operand:
    """One side of a product. `axes` names its axes for einsum; k and j are contracted."""

    axes: str
    data: np.ndarray
    scale: np.ndarray | None = None
    block: tuple | None = None
    index: int | None = None  # Then `data` is a stack, with one more axis in front.

    @property
    def shape(self):
        return self.data.shape[self.index is not None :]

    def value(self):
        data = self.data
        if self.index is not None:
            data = data[np.clip(self.index, 0, len(data) - 1)]
        if self.scale is None:
            return f64(data)
        return f64(data) * expand(f64(self.scale), self.shape, self.block)


def operand(axes, shape, dtype, block=None, scale_dtype=F32, *, index=None, seed=0):
    """Small integers with scales that are powers of two, so that every sum is exact."""
    rng = np.random.default_rng([seed, *shape, *axes.encode()])
    data = rng.integers(-3, 4, shape).astype(dtype)
    made = Operand(axes, data, None, block, index)
    if block:
        exponents = rng.integers(-2, 2, grid_shape(made.shape, block))
        made.scale = (2.0**exponents).astype(scale_dtype)
    return made


def _batch_axes(lhs, rhs):
    return [axis for axis in lhs.axes if axis in rhs.axes and axis not in "kj"]


def _result_axes(lhs, rhs):
    free = [a for a in lhs.axes + rhs.axes if (a in lhs.axes) != (a in rhs.axes) and a != "g"]
    return "".join(_batch_axes(lhs, rhs) + free)


def gemm_case(lhs, rhs, *, group_sizes=None, sides=(), results=(F32,), epilogue="", **attributes):
    named = {}
    for name, side in (("lhs", lhs), ("rhs", rhs)):
        named[name] = side.data
        contracted = [i for i, axis in enumerate(side.axes) if axis in "kj"]
        attributes[f"{name}_contracting"] = ffi.int_array(contracted)
        if batch := _batch_axes(lhs, rhs):
            attributes[f"{name}_batch"] = ffi.int_array([side.axes.index(a) for a in batch])
        if side.scale is not None:
            named[f"{name}_scale"] = side.scale
            attributes[f"{name}_block"] = ffi.int_array(side.block)
        if side.index is not None:
            named[f"{name}_index"] = np.int32(side.index)
    if group_sizes is not None:
        named["group_sizes"] = np.array(group_sizes, np.int32)
    if "constants" in attributes:
        attributes["constants"] = np.array(attributes["constants"], F32)

    sizes = dict(zip(rhs.axes, rhs.shape, strict=True))
    sizes |= {a: n for a, n in zip(lhs.axes, lhs.shape, strict=True) if n != 1 or a not in sizes}
    shape = tuple(sizes[axis] for axis in _result_axes(lhs, rhs))
    kinds = [word for word in epilogue.replace(";", " ").split() if word in ("out", "absmax")]
    shapes = [() if kind == "absmax" else shape for kind in kinds or ["out"]]
    return make_case(
        ffi.GEMM,
        [*named.values(), *sides],
        zip(shapes, results, strict=True),
        operands=" ".join([*named, *["side"] * len(sides)]),
        epilogue=epilogue,
        **attributes,
    )


def product(lhs, rhs, group_sizes=None):
    formula = f"{lhs.axes},{rhs.axes.replace('g', '')}->{_result_axes(lhs, rhs)}"
    left, right = lhs.value(), rhs.value()
    if group_sizes is None:
        return np.einsum(formula, left, right)
    result = np.zeros((left.shape[lhs.axes.index("m")], right.shape[rhs.axes.index("n")]))
    start = 0
    for weight, size in zip(right, group_sizes, strict=True):
        rows = slice(start, start := start + max(size, 0))
        if rows.start < min(rows.stop, len(result)):
            result[rows] = np.einsum(formula, left, weight)[rows]
    return result


def reduce_case(x, op, block):
    results = [(grid_shape(x.shape, block), F32 if op == "sum" else x.dtype)]
    results *= 2 if op == "minmax" else 1
    return make_case(ffi.REDUCE, [x], results, op=op, block=ffi.int_array(block))


def swap_last(values, transposed=True):
    return (*values[:-2], values[-1], values[-2]) if transposed else tuple(values)


def quantize_case(x, dtype, block, *, scale=None, scale_dtype=F32, transposed=False):
    """`block` and `scale` follow the result's axes."""
    shape = swap_last(x.shape, transposed)
    operands, results = [x], [(shape, dtype)]
    if scale is None:
        results.append((grid_shape(shape, block), scale_dtype))
    else:
        operands.append(scale)
    block = ffi.int_array(block)
    return make_case(ffi.QUANTIZE, operands, results, block=block, transposed=int(transposed))


def assert_same(actual, expected):
    """Equal values, NaN for NaN, and zeros of the same sign."""
    actual, expected = f64(actual), f64(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


EXACT_STEPS = {
    "add s0 s1": np.add,
    "sub s0 s1": np.subtract,
    "mul s0 s1": np.multiply,
    "div s0 s1": np.divide,
    "max s0 s1": np.maximum,
    "min s0 s1": np.minimum,
    "eq s0 s1": np.equal,
    "ne s0 s1": np.not_equal,
    "lt s0 s1": np.less,
    "le s0 s1": np.less_equal,
    "select s0 s1 acc": lambda a, b: np.where(a != 0, b, 0),
    "neg s0": lambda a, b: -a,
    "abs s0": lambda a, b: np.abs(a),
    "sqrt s0": lambda a, b: np.sqrt(a),
}
INEXACT_STEPS = {
    "pow s0 s1": np.power,
    "exp s0": lambda a, b: np.exp(a),
    "expm1 s0": lambda a, b: np.expm1(a),
    "log s0": lambda a, b: np.log(a),
    "log1p s0": lambda a, b: np.log1p(a),
    "tanh s0": lambda a, b: np.tanh(a),
    "logistic s0": lambda a, b: 1 / (1 + np.exp(-a)),
    "erf s0": lambda a, b: np.vectorize(math.erf)(a),
    "erfc s0": lambda a, b: np.vectorize(math.erfc)(a),
    "rsqrt s0": lambda a, b: 1 / np.sqrt(a),
}
