"""Products by the generated kernels. Kernel names are those planned for the model's four SMs."""

import numpy as np
import pytest

from tests.support.cuda_cases import (
    BF16,
    E4M3,
    E4M3UZ,
    E5M2,
    E5M2UZ,
    E8M0,
    F16,
    F32,
    FP8,
    Operand,
    every_code,
    f64,
    gemm_case,
    operand,
    product,
)

pytestmark = pytest.mark.on_gpu

ROWS, TILES, BLOCKS = (1, 0), (1, 128), (128, 128)
PROMOTED = {"precision": "HIGHEST"}
INT_MAX = 2**31 - 1

# name: (kernel, lhs, rhs, other arguments), with each side as the arguments of operand().
EXACT = {
    "one element": ("mma", ("mk", (1, 1), E4M3), ("nk", (1, 1), E4M3), {}),
    "odd sizes": ("mma 64x", ("mk", (257, 17), E4M3, ROWS), ("kn", (17, 33), E5M2, (0, 1)), {}),
    "no K": ("mma", ("mk", (3, 0), E4M3, TILES), ("nk", (5, 0), E4M3, ROWS), {}),
    "one row": ("mma 8x16 split 8", ("mk", (1, 2320), BF16), ("nk", (40, 2320), E4M3, ROWS), {}),
    "one column": ("mma", ("mk", (50, 96), E4M3, ROWS), ("nk", (1, 96), BF16), {}),
    "16 rows": ("mma 16x32 split 8", ("mk", (16, 640), BF16), ("nk", (72, 640), E4M3, BLOCKS), {}),
    "K major": ("mma 32x32", ("km", (200, 28), E5M2UZ, (0, 1)), ("kn", (200, 44), E4M3UZ), {}),
    "weight as stored": ("mma 8x32", ("mk", (5, 256), F16), ("kn", (256, 100), E4M3, BLOCKS), {}),
    "many rows": ("mma 64x128", ("mk", (100, 128), BF16), ("nk", (200, 128), E4M3, ROWS), {}),
    "wide on the right": ("mma", ("mk", (70, 72), E5M2, (0, 0), BF16), ("kn", (72, 36), F32), {}),
    "MXFP8": (
        "mma",
        ("mk", (70, 160), E4M3, (1, 32), E8M0),
        ("nk", (24, 160), E4M3, (1, 32), E8M0),
        {},
    ),
    "blocks of 16": (
        "mma",
        ("mk", (9, 50), E4M3, (2, 16), F16),
        ("nk", (7, 50), E4M3, (3, 48)),
        {},
    ),
    "two K axes": ("mma", ("mjk", (6, 3, 32), BF16), ("jkn", (3, 32, 8), E4M3, (1, 0, 1)), {}),
    "batch inside": (
        "mma",
        ("mabk", (5, 2, 3, 24), E4M3, (1, 1, 0, 0)),
        ("baknp", (3, 1, 24, 2, 3), E5M2, (1, 0, 0, 1, 0)),
        {},
    ),
    "true f32 sums": (
        "mma",
        ("mk", (128, 64), E4M3),
        ("nk", (64, 64), E4M3),
        {"precision": "F32_F32_F32"},
    ),
    "ring wraps": (
        "wgmma 256x256 fast",
        ("mk", (250, 656), E4M3, ROWS),
        ("nk", (1000, 656), E5M2, ROWS, BF16),
        {},
    ),
    "unpaired": (
        "wgmma 128x192 fast",
        ("mk", (300, 48), E5M2, (0, 0)),
        ("nk", (765, 48), E4M3),
        {},
    ),
    "block scales": (
        "wgmma 256x256 promoted",
        ("mk", (130, 400), E4M3, TILES),
        ("nk", (900, 400), E4M3, BLOCKS),
        {},
    ),
    "tiles on both sides": (
        "wgmma 128x128 promoted",
        ("mk", (100, 1040), E5M2, TILES, E8M0),
        ("nk", (450, 1040), E5M2, (1, 256)),
        {},
    ),
    "promoted by precision": (
        "wgmma 256x192 promoted",
        ("mk", (256, 256), E4M3, ROWS),
        ("nk", (384, 256), E4M3, ROWS),
        PROMOTED,
    ),
    "planes": (
        "wgmma",
        ("mbk", (40, 3, 144), E4M3, (1, 1, 0)),
        ("abnk", (2, 3, 20, 144), E4M3, (1, 1, 0, 128)),
        {},
    ),
    "whole tiles": (
        "wgmma 256x128",
        ("mk", (256, 128), E4M3, TILES),
        ("nk", (256, 128), E4M3, ROWS),
        {},
    ),
    "whole steps": ("mma 16x32", ("km", (256, 16), BF16), ("kn", (256, 64), E4M3, BLOCKS), {}),
    "more than a band": ("wgmma", ("mk", (2400, 16), E4M3, ROWS), ("nk", (260, 16), E4M3), {}),
}


@pytest.mark.parametrize("name", EXACT)
def test_small_integers_are_exact(run, name):
    kernel, lhs, rhs, others = EXACT[name]
    lhs, rhs = operand(*lhs), operand(*rhs)
    (result,) = run(gemm_case(lhs, rhs, **others), kernel)
    np.testing.assert_array_equal(f64(result), product(lhs, rhs), strict=True)


@pytest.mark.parametrize(("kernel", "m"), [("mma", 4), ("wgmma", 64)])
def test_an_index_picks_from_a_stack_and_is_clamped(run, kernel, m):
    for left, right in [(0, 1), (1, 2), (-7, INT_MAX)]:
        lhs = operand("mk", (2, m, 32), E4M3, ROWS, index=left)
        rhs = operand("nk", (3, 24, 32), E4M3, ROWS, index=right)
        (result,) = run(gemm_case(lhs, rhs), kernel)
        np.testing.assert_array_equal(result, product(lhs, rhs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "lhs", "rhs"),
    [
        ("mma", ("mk", (60, 160), BF16), ("gnk", (4, 36, 160), E4M3, (1, 16, 128))),
        ("mma", ("km", (20, 300), E4M3, (0, 1)), ("gkn", (4, 20, 9), E5M2UZ, (1, 0, 1))),
        ("wgmma", ("mk", (300, 272), E4M3, TILES), ("gnk", (4, 140, 272), E4M3, (1, 128, 128))),
        ("wgmma", ("mk", (300, 32), E4M3, ROWS), ("gnk", (4, 70, 32), E4M3, (1, 1, 0))),
    ],
)
def test_groups_of_any_sizes(run, kernel, lhs, rhs):
    lhs, rhs = operand(*lhs), operand(*rhs)
    m = lhs.shape[lhs.axes.index("m")]
    bias = np.arange(rhs.shape[rhs.axes.index("n")], dtype=F32)
    for sizes in [
        [1, 0, m // 2, m - m // 2 - 1],
        [1, 1, 1, 1],
        [0, 0, 0, 0],
        [-5, 7, -INT_MAX - 1, 3],
        [9, INT_MAX, INT_MAX, INT_MAX],
    ]:
        case = gemm_case(lhs, rhs, group_sizes=sizes, sides=[bias], epilogue="add acc s0; out v0")
        (result,) = run(case, kernel)
        np.testing.assert_array_equal(result, product(lhs, rhs, sizes) + bias, str(sizes))


@pytest.mark.parametrize("groups", [0, 32, 70])
def test_any_number_of_groups(run, groups):
    lhs, rhs = operand("mk", (90, 16), BF16), operand("gnk", (groups, 8, 16), E4M3, (1, 1, 0))
    sizes = np.random.default_rng(0).integers(0, 3, groups)
    rhs.scale[sizes == 0] = np.nan
    lhs.data[sizes.sum() :] = np.nan
    (result,) = run(gemm_case(lhs, rhs, group_sizes=sizes), "mma")
    np.testing.assert_array_equal(result, product(lhs, rhs, sizes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "dtype", "m"), [*(("mma", each, 16) for each in FP8), ("wgmma", E4M3, 48)]
)
def test_every_code_decodes_exactly(run, kernel, dtype, m):
    # Each code has a row of its own, and takes each place in a word in turn.
    codes = np.zeros((4, 256, 16), dtype)
    for place in range(4):
        codes[place, :, place] = every_code(dtype)
    lhs, rhs = Operand("mk", np.ones((m, 16), E5M2)), Operand("pnk", codes)
    (result,) = run(gemm_case(lhs, rhs), kernel)
    np.testing.assert_array_equal(result, np.broadcast_to(f64(every_code(dtype)), result.shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "precision", "bits"),
    [(F32, "HIGHEST", 24), (F32, "DEFAULT", 11), (F16, "DEFAULT", 24), (F32, "BF16_BF16_F32", 8)],
)
def test_a_wide_operand_keeps_its_precision(run, dtype, precision, bits):
    x = np.random.default_rng(0).normal(size=(16, 16)).astype(dtype)
    lhs, rhs = Operand("mk", x), Operand("nk", np.eye(16).astype(E4M3))
    (result,) = run(gemm_case(lhs, rhs, precision=precision), "mma")
    expected = f64(x.astype(BF16) if bits == 8 else x)
    np.testing.assert_allclose(result, expected, rtol=2.0**-11 if bits == 11 else 0)


def test_splitting_f32_makes_no_nan_of_an_infinity(run):
    x = np.array([[1.0], [-1.00001], [np.inf], [0.0], [np.nan], [3.4e38]], F32)
    lhs, rhs = Operand("mk", x), Operand("nk", np.array([[np.inf], [-0.5], [0.0]], E5M2))
    (result,) = run(gemm_case(lhs, rhs, precision="HIGHEST"), "mma")
    np.testing.assert_array_equal(result, product(lhs, rhs))


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "m"), [("mma", 8), ("wgmma", 40)])
def test_small_terms_survive_a_large_one(run, kernel, m):
    row = np.array([256] + [0] * 127 + [0.5] * 8064, E4M3)
    lhs, rhs = Operand("mk", np.tile(row, (m, 1))), Operand("nk", np.tile(row, (8, 1)))
    (result,) = run(gemm_case(lhs, rhs, precision="HIGHEST"), kernel)
    np.testing.assert_array_equal(result, 67552)


def test_random_values_are_within_the_bound_of_f32_sums(run):
    rng, k = np.random.default_rng(0), 1000
    lhs = Operand("mk", rng.normal(size=(12, k)).astype(BF16))
    scale = rng.uniform(1e-24, 1e-22, (1, 8)).astype(F32)
    rhs = Operand("nk", rng.normal(0, 50, (48, k)).astype(E4M3), scale, BLOCKS)
    (result,) = run(gemm_case(lhs, rhs), "mma")
    bound = (k + 2) * 2.0**-24 * (np.abs(lhs.value()) @ np.abs(rhs.value()).T)
    assert (np.abs(result - product(lhs, rhs)) <= bound).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_layouts_scales_and_sizes(run, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    sizes = {"m": pick(2, 9, 20, 33, 68, 129), "n": pick(1, 3, 24, 100, 192), "b": 2}
    sizes["k"] = pick(3, 12, 24, 48, 100, 256, 528)
    batch_at = pick(None, 0, 1)

    def side(rows, dtype):
        axes = pick(f"{rows}k", f"{rows}k", f"k{rows}")
        if batch_at is not None:
            axes = f"{axes[:batch_at]}b{axes[batch_at:]}"
        block = tuple(pick(0, 0, 32, 128) if a == "k" else pick(0, 1, 5, 64) for a in axes)
        return operand(axes, tuple(sizes[a] for a in axes), dtype, block, seed=seed)

    lhs, rhs = side("m", pick(E4M3, E4M3, E5M2UZ, BF16, F16, F32)), side("n", pick(E4M3, *FP8))
    (result,) = run(gemm_case(lhs, rhs, **PROMOTED), "")
    np.testing.assert_array_equal(f64(result), product(lhs, rhs), strict=True)
