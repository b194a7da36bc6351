"""Reductions by the generated kernels."""

import numpy as np
import pytest

from tests.support.cuda_cases import (
    BF16,
    E4M3,
    E4M3UZ,
    E5M2,
    F16,
    FP8,
    assert_same,
    every_code,
    f64,
    reduce_blocks,
    reduce_case,
)

pytestmark = pytest.mark.on_gpu


def expected_results(x, op, block):
    x = f64(x)
    if op == "sum":
        return [reduce_blocks(np.add, x, block) + 0.0]
    if op == "absmax":
        return [reduce_blocks(np.maximum, np.abs(x), block)]
    # NumPy does not order the zeros, so they stand apart while it compares.
    tiny = 1e-300
    apart = np.where(x == 0, np.copysign(tiny, x), x)
    ufuncs = {"max": [np.maximum], "min": [np.minimum], "minmax": [np.minimum, np.maximum]}[op]
    found = [reduce_blocks(ufunc, apart, block) for ufunc in ufuncs]
    return [np.where(np.abs(each) == tiny, np.copysign(0, each), each) for each in found]


def check(run, x, op, block, kernel="reduce"):
    results = run(reduce_case(x, op, block), kernel)
    for result, expected in zip(results, expected_results(x, op, block), strict=True):
        assert_same(result, expected)


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "block", "kernel"),
    [
        ("max", E4M3, (), (), "one-pass"),
        ("minmax", E5M2, (400, 512), (0, 0), "two-pass"),
        ("sum", E4M3UZ, (33333,), (0,), "two-pass"),
        ("min", E4M3, (37, 4096), (1, 0), "one-pass"),
        ("absmax", BF16, (300, 34), (1, 0), "one-pass"),
        ("minmax", E4M3, (700, 528), (0, 1), "two-pass"),
        ("sum", BF16, (3000, 24), (0, 1), "two-pass"),
        ("max", F16, (90, 7), (0, 1), "one-pass"),
        ("absmax", E4M3, (130, 304), (128, 128), "one-pass"),
        ("sum", F16, (5, 6, 7, 8), (0, 1, 3, 0), "one-pass"),
        ("min", E5M2, (9, 4, 11, 2), (2, 1, 0, 1), "one-pass"),
    ],
)
def test_any_blocks(run, op, dtype, shape, block, kernel):
    rng = np.random.default_rng(0)
    # Heavy tails make each block's extremes its own.
    x = rng.integers(-3, 9, shape) if op == "sum" else rng.laplace(0, 1, shape) ** 2 - 20
    check(run, np.asarray(x).astype(dtype), op, block, f"reduce {kernel}")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*FP8, BF16, F16])
def test_pairs_of_codes(run, dtype):
    codes = every_code(dtype)
    if codes.size > 256:
        # The ends of each binade that matters: zero, infinity and NaN, of either sign.
        ends = np.array([0, 0x3C00, 0x7C00, 0x7F80, 0x8000])[:, None] + np.arange(-2, 3)
        codes = codes[np.concatenate([ends.ravel(), ends.ravel() - 0x8000])]
    x = np.stack(np.broadcast_arrays(codes[:, None], codes[None, :])).reshape(2, -1)
    check(run, x, "minmax", (0, 1))
    check(run, np.ascontiguousarray(x.T[::7]), "absmax", (1, 0))


@pytest.mark.slow
@pytest.mark.parametrize("op", ["max", "min", "sum"])
def test_a_nan_at_any_position(run, op):
    x = np.ones((128, 64), E4M3)
    x.view(np.uint8)[np.arange(128), np.arange(128) % 64] = np.repeat([0x7F, 0xFF], 64)
    (result,) = run(reduce_case(x, op, (1, 0)), "reduce")
    assert np.isnan(f64(result)).all()


def test_a_sum_of_nothing_is_zero(run):
    (result,) = run(reduce_case(np.zeros((3, 0), E4M3), "sum", (1, 0)), "reduce empty")
    assert_same(result, np.zeros((3, 1)))
