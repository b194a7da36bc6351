"""The generated epilogue: each step, each kind of side operand, and each kind of result."""

import numpy as np
import pytest

from tests.support.cuda_cases import (
    BF16,
    E4M3,
    E4M3UZ,
    E5M2,
    E5M2UZ,
    E8M0,
    EXACT_STEPS,
    F16,
    F32,
    FP8,
    INEXACT_STEPS,
    assert_same,
    every_code,
    f64,
    gemm_case,
    operand,
    product,
)

pytestmark = [pytest.mark.on_gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def apply(run, epilogue, sides, results):
    """Runs the epilogue on a product of zeros."""
    m, n = np.broadcast_shapes(*(side.shape for side in sides))
    lhs, rhs = operand("mk", (m, 0), E4M3), operand("nk", (n, 0), E4M3)
    return run(gemm_case(lhs, rhs, sides=sides, epilogue=epilogue, results=results), "mma")


@pytest.mark.parametrize(("table", "ulps"), [(EXACT_STEPS, 0), (INEXACT_STEPS, 4)])
@pytest.mark.parametrize("half", [0, 1])
def test_steps(run, table, ulps, half):
    steps = list(table)[half::2]
    values = np.array([0, 1e-3, -0.3, 0.75, 1, -2, 3, 7.5, np.inf, -np.inf, np.nan], F32)
    a, b = values[:, None], values[None, :]
    epilogue = "; ".join([*steps, *(f"out v{i}" for i in range(len(steps)))])
    results = apply(run, epilogue, [a, b], [F32] * len(steps))
    for step, result in zip(steps, results, strict=True):
        expected = np.broadcast_to(table[step](f64(a), f64(b)), result.shape).astype(F32)
        np.testing.assert_allclose(result, expected, rtol=ulps * 2.0**-23, err_msg=step)


@pytest.mark.parametrize("as_step", [False, True])
def test_casts_round_to_even_and_overflow(run, as_step):
    names = {E4M3: "e4m3fn", E5M2: "e5m2", E4M3UZ: "e4m3fnuz", E5M2UZ: "e5m2fnuz"}
    names |= {BF16: "bf16", F16: "f16"}
    # Every FP8 value and tie is a multiple of 8 among bf16's codes. Their neighbours come too.
    bits = every_code(BF16)[::8].astype(F32).view(np.uint32)
    x = np.stack([bits - 1, bits, bits + 1, bits + 0x1000, bits + 0x8000]).view(F32)
    if as_step:
        steps = [f"round_{name} s0; out v{i}" for i, name in enumerate(names.values())]
        results = apply(run, "; ".join(steps), [x], [F32] * len(names))
    else:
        results = apply(run, "; ".join(["out s0"] * len(names)), [x], list(names))
    for dtype, result in zip(names, results, strict=True):
        assert_same(result, x.astype(dtype))


def test_sides_of_every_dtype_decode_exactly(run):
    sides = [every_code(dtype).reshape(16, 16) for dtype in (*FP8, E8M0)]
    sides += [every_code(dtype)[::257].reshape(16, 16) for dtype in (BF16, F16)]
    sides += [np.eye(16, dtype=bool)]
    results = apply(run, "; ".join(f"out s{i}" for i in range(8)), sides, [F32] * 8)
    for side, result in zip(sides, results, strict=True):
        assert_same(result, side)


@pytest.mark.parametrize(
    ("kernel", "m", "n"), [("mma", 5, 21), ("wgmma", 130, 72), ("wgmma", 40, 35)]
)
def test_broadcast_sides_and_several_results(run, kernel, m, n):
    lhs, rhs = operand("bmk", (2, m, 32), E4M3, (1, 1, 0)), operand("bnk", (2, n, 32), E4M3)
    rng = np.random.default_rng(0)
    shapes = {(n,): BF16, (m, 1): F32, (2, 1, 1): F16, (2, m, n): E5M2}
    sides = [rng.integers(1, 5, shape).astype(dtype) for shape, dtype in shapes.items()]
    case = gemm_case(
        lhs,
        rhs,
        sides=sides,
        constants=[0, 448],
        epilogue="add acc s0; mul v0 s1; max v1 c0; mul v2 s2; sub v3 s3; min v4 c1; lt c0 acc;"
        "out v4; out v5; out v6; absmax v1; absmax acc; absmax v5",
        results=[BF16, E4M3, bool, F32, BF16, E4M3],
    )
    bias, rows, batch, residual = map(f64, sides)
    y = product(lhs, rhs)
    hidden = (y + bias) * rows
    out = np.maximum(hidden, 0) * batch - residual
    clipped = np.minimum(out, 448)
    expected = [out, clipped, y > 0, *(np.abs(each).max() for each in (hidden, y, clipped))]
    for result, value in zip(run(case, kernel), expected, strict=True):
        assert_same(result, value.astype(result.dtype))


def test_absmax_keeps_a_nan_and_is_zero_of_nothing(run):
    epilogue, dtypes = "absmax s0; absmax s0; absmax s0", [F32, F16, E5M2UZ]
    x = np.full((3, 50), -3, F32)
    assert [f64(each) for each in apply(run, epilogue, [x], dtypes)] == [3] * 3
    x[2, 49] = -np.nan
    assert np.isnan([f64(each) for each in apply(run, epilogue, [x], dtypes)]).all()
    assert [f64(each) for each in apply(run, epilogue, [x[:0]], dtypes)] == [0] * 3
