"""Products against the float64 oracle, over shapes, layouts, formats and scales."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jax_fp8 as fp8
from jax_fp8._src.core.formats import E5M2
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F16,
    F32,
    FP8_HERE,
    ON_GPU,
    WIDE,
    assert_product,
    f64,
    large_ops,
    launches,
    normal,
    random_fp8,
    run_on_kernels,
)

pytestmark = pytest.mark.on_gpu

lengths = st.one_of(st.integers(1, 9), st.integers(10, 70), st.sampled_from([128, 129, 200, 257]))
# The CUDA kernels take blocks along K only in multiples of 16.
block_sizes = st.sampled_from([None, None, *([] if ON_GPU else [1, 3, 8]), 32, 48, 64, 128])


@st.composite
def operand(draw, shape, may_be_wide):
    seed = draw(st.integers(0, 99))
    if may_be_wide and draw(st.booleans()):
        return normal(seed, shape, draw(st.sampled_from(WIDE)))
    dtype = draw(st.sampled_from(FP8_HERE))
    if draw(st.integers(0, 5)) == 0:
        return normal(seed, shape, dtype)
    block = tuple(draw(block_sizes) for _ in shape)
    return random_fp8(seed, shape, block, dtype, draw(st.sampled_from([*WIDE, E8M0])))


@st.composite
def problem(draw, subscripts, sizes):
    spec = draw(subscripts)
    dims = {name: draw(sizes) for name in sorted(set(spec) - set(",->"))}
    wide_side = draw(st.integers(0, 1))
    operands = [
        draw(operand(tuple(dims[name] for name in names), side == wide_side))
        for side, names in enumerate(spec.split("->")[0].split(","))
    ]
    return spec, *operands, draw(st.sampled_from([F32, F32, BF16, F16]))


def check(spec, lhs, rhs, dtype=F32):
    result = run_on_kernels(lambda: fp8.einsum(spec, lhs, rhs, preferred_element_type=dtype))
    assert result.dtype == dtype
    assert_product(result, spec, lhs, rhs)


LAYOUTS = ["mk,nk->mn", "mk,kn->mn", "km,nk->mn", "km,kn->mn"]


@settings(max_examples=150)
@given(problem(st.sampled_from(LAYOUTS), lengths))
def test_matrices(level, case):
    check(*case)


@st.composite
def any_subscripts(draw):
    batch, left, right, inner = (
        names[: draw(st.integers(0, 2))] for names in ("ab", "cd", "ef", "gh")
    )
    inner = inner or "g"
    lhs, rhs = ("".join(draw(st.permutations(batch + own + inner))) for own in (left, right))
    return f"{lhs},{rhs}->{batch}{left}{right}"


@settings(max_examples=100)
@given(problem(any_subscripts(), st.integers(1, 5)))
def test_any_axes(level, case):
    check(*case)


def test_a_batch_axis_before_a_last_axis_of_one(level):
    check("bk,nkbo->bno", normal(0, (3, 37)), normal(1, (4, 37, 3, 1), E4M3FN))


@pytest.mark.parametrize("spec", LAYOUTS)
@pytest.mark.parametrize("m", [1, 2, 3, 4, 5, 7, 13, 35, 65])
def test_every_tail_is_exact_on_small_integers(level, spec, m):
    rng = np.random.default_rng(m)
    for tail in range(m % 3, 66, 3):
        dims = {"m": m, "n": 64 + tail, "k": 130 - tail}
        lhs, rhs = (
            rng.integers(-4, 5, [dims[name] for name in names]) for names in spec[:5].split(",")
        )
        result = fp8.einsum(spec, lhs.astype(BF16), rhs.astype(E4M3FN), preferred_element_type=F32)
        assert_array_equal(result, np.einsum(spec, lhs, rhs))


@pytest.mark.parametrize("spec", LAYOUTS)
@pytest.mark.parametrize(
    ("m", "n", "k", "block"),
    [
        (1, 40, 17000, None),
        (2, 33, 17000, 96),
        (1, 33, 40000, 20032),
        pytest.param(3, 4200, 530, 24, marks=pytest.mark.cpu_only),
        (1, 600, 1100, 32),
        (16, 800, 1100, 128),
        pytest.param(790, 6, 70, 1, marks=pytest.mark.cpu_only),
        (200, 270, 270, 128),
        (7, 9, 2200, None),
        (5, 41, 8300, 96),
        (60, 270, 2100, 32),
        (70, 270, 1100, 128),
    ],
)
def test_past_every_cache_block(level, spec, m, n, k, block):
    dims, blocks = {"m": m, "n": n, "k": k}, {"m": 1, "n": 1, "k": block}
    left, right = spec[:5].split(",")
    lhs = normal(0, [dims[name] for name in left], BF16)
    check(spec, lhs, random_fp8(1, [dims[x] for x in right], [blocks[x] for x in right]))


@pytest.mark.parametrize("dtype", FP8_HERE, ids=str)
@pytest.mark.parametrize("m", [1, 5, 70])
def test_infinities_and_nan_in_a_wide_operand(level, dtype, m):
    x = normal(0, (m + 2, 70))
    x[0, 3], x[1, 69] = np.inf, np.nan
    check("mk,nk->mn", x, random_fp8(1, (50, 70), (1, None), dtype))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("spec", "m", "dtype", "kernel"),
    [
        ("mk,nk->mn", 1, BF16, "stream_nk"),
        ("mk,kn->mn", 4, F32, "stream_kn"),
        ("mk,nk->mn", 9, F32, "staged_nk"),
        ("mk,kn->mn", 5, BF16, "staged_kn"),
        ("mk,nk->mn", 100, BF16, "blocked"),
    ],
)
def test_kernel_choice(level, spec, m, dtype, kernel):
    if kernel == "blocked":
        kernel += "_bf16" if level.removesuffix("-model") in ("avx512", "amx") else "_f32"
    # f32 by e5m2 stays in f32 at every level.
    x, w = normal(0, (m, 256), dtype), random_fp8(1, (256, 256), dtype=E5M2)
    with launches() as seen:
        fp8.einsum(spec, x, w).block_until_ready()
    assert seen == {kernel: 1}


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("spec", "x_shape", "w_shape"),
    [
        ("mk,kn->mn", (3, 96), (96, 80)),
        ("nk,mk->mn", (80, 96), (80, 96)),
        ("btd,hdk->bthk", (1, 2, 96), (4, 96, 20)),
        ("bthd,hde->bte", (1, 2, 4, 24), (4, 24, 80)),
        ("bmk,bkn->bmn", (2, 3, 48), (2, 48, 80)),
    ],
)
def test_weights_are_not_copied(spec, x_shape, w_shape):
    x, w = normal(0, x_shape, BF16), random_fp8(1, w_shape)
    assert not large_ops(lambda x, w: fp8.einsum(spec, x, w), x, w, size=96 * 80)


def test_lazy_transposes_reorder_the_result(level):
    x, w = normal(0, (3, 5)), random_fp8(1, (4, 6, 5), (1, 2, None))
    assert_array_equal(f64(w.T), f64(w).T)
    check("mk,kab->mab", x, w.T)
