import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jax_fp8 as fp8
from jax_fp8._src.core.formats import E5M2
from jax_fp8._src.primitives.reduce import Reduce, ReduceArgs
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F16,
    F32,
    FP8_HERE,
    all_codes,
    assert_within,
    calls,
    f64,
    large_ops,
    lying,
    normal,
    random_fp8,
    rounding,
    run_on_kernels,
)

pytestmark = pytest.mark.on_gpu

DTYPES = (*FP8_HERE, BF16, F16)
ORACLES = {"max": np.max, "min": np.min, "absmax": lambda x, *a, **k: np.max(np.abs(x), *a, **k)}


def check(x, axis, keepdims=False):
    exact = f64(x)
    everything = jax.jit(
        lambda x: {
            name: getattr(fp8, name)(x, axis, keepdims=keepdims)
            for name in (*ORACLES, "minmax", "sum")
        }
    )
    results = run_on_kernels(everything, x)
    results["min2"], results["max2"] = results["minmax"]
    scaled = isinstance(x, fp8.Fp8Array)
    for name in (*ORACLES, "min2", "max2"):
        expected = ORACLES[name.rstrip("2")](exact, axis, keepdims=keepdims)
        assert results[name].dtype == x.dtype
        assert_array_equal(
            f64(results[name]), f64(expected.astype(F32).astype(x.dtype)) if scaled else expected
        )
    size = np.sum(np.abs(exact), axis, keepdims=keepdims)
    count = exact.size // np.size(size)
    assert results["sum"].dtype == F32
    assert_within(
        results["sum"],
        np.sum(exact, axis, keepdims=keepdims),
        (min(count, 2048) + 2) * rounding(F32) * size,
    )


@st.composite
def shapes_and_axes(draw):
    shape = draw(st.lists(st.integers(1, 7), max_size=3))
    shape.insert(
        draw(st.integers(0, len(shape))), draw(st.sampled_from([1, 3, 32, 48, 65, 128, 257]))
    )
    return tuple(shape), tuple(draw(st.sets(st.integers(0, len(shape) - 1))))


@settings(max_examples=40)
@given(shapes_and_axes(), st.sampled_from(DTYPES), st.booleans())
def test_any_axes(level, case, dtype, keepdims):
    check(normal(0, case[0], dtype), case[1], keepdims)


@settings(max_examples=25)
@given(
    shapes_and_axes(),
    st.sampled_from(FP8_HERE),
    st.sampled_from([F32, BF16]),
    st.booleans(),
    st.data(),
)
def test_scaled_arrays(level, case, dtype, wide, packed, data):
    shape, axes = case
    block = tuple(data.draw(st.sampled_from([None, 1, 2, 32])) for _ in shape)
    q = random_fp8(0, shape, block, dtype, wide=wide, signed=True)
    check(lying(q, 0) if packed else q, axes)


@pytest.mark.parametrize("dtype", [E4M3FN, BF16], ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((700_001,), None),
        ((41, 17_000), 0),
        ((41, 17_000), 1),
        ((90_001, 7), 0),
        ((90_001, 8), 1),
        ((5, 3, 40_000), (0, 2)),
        ((300, 20, 100), (0, 2)),
    ],
)
def test_large_enough_to_be_sliced(level, dtype, shape, axis):
    check(normal(0, shape, dtype), axis)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_pairs_of_codes(level, dtype, axis):
    """All pairs of 8-bit codes; each 16-bit code with its neighbour, its negation and others."""
    codes = all_codes(dtype)
    if dtype.itemsize == 1:
        pairs = np.stack(np.meshgrid(codes, codes)).reshape(2, -1)
    else:
        pairs = np.concatenate(
            [np.stack([codes, np.roll(codes, by)]) for by in (1, 1 << 15, 12345)], 1
        )
    x = pairs if axis == 0 else pairs.T.copy()
    a, b = f64(pairs)
    for function, pick, negative_zero in (
        (fp8.max, np.maximum, np.logical_and),
        (fp8.min, np.minimum, np.logical_or),
    ):
        for result in (
            function(x, axis),
            Reduce(function.__name__, (None, 1)).reference("cpu", ReduceArgs(jnp.asarray(pairs)))[
                0
            ][0],
        ):
            assert_array_equal(f64(result), pick(a, b))
            zeros = (a == 0) & (b == 0)
            assert_array_equal(
                np.signbit(f64(result))[zeros], negative_zero(np.signbit(a), np.signbit(b))[zeros]
            )
    assert_array_equal(f64(fp8.absmax(x, axis)), np.maximum(np.abs(a), np.abs(b)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [5, 64, 333])
def test_nan_at_any_position(level, dtype, length):
    codes = all_codes(dtype)
    nans = codes[np.isnan(f64(codes))]
    for nan in nans[0], nans[-1]:
        x = normal(0, (length, length), dtype)
        np.fill_diagonal(x, nan)
        for axis in (0, 1):
            for result in (*fp8.minmax(x, axis), fp8.absmax(x, axis), fp8.sum(x, axis)):
                assert np.isnan(f64(result)).all()


@pytest.mark.parametrize("repeats", [1, 256])
@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [([-448], E4M3FN, -448), ([-4, -2, -3], E4M3FN, -2), ([-np.inf], E5M2, -np.inf)],
)
def test_identity_is_below_everything(level, repeats, values, dtype, expected):
    assert f64(run_on_kernels(fp8.max, np.array(values * repeats, dtype))) == expected


def test_initial_and_empty_axes():
    x, empty = np.array([[1, 5], [-3, 2]], E4M3FN), np.zeros((0, 3), E4M3FN)
    assert_array_equal(f64(fp8.max(x, 1, initial=4)), [5, 4])
    assert_array_equal(f64(fp8.min(x, 1, initial=0)), [0, -3])
    assert fp8.sum(x, initial=0.25) == 5.25
    assert fp8.sum(x, dtype=BF16).dtype == BF16
    assert_array_equal(f64(fp8.max(empty, 0, initial=-2)), [-2, -2, -2])
    assert_array_equal(fp8.sum(empty, 0), [0, 0, 0])
    assert fp8.max(empty, 1).shape == (0,)
    with pytest.raises(ValueError, match="zero-size array"):
        fp8.max(empty, 0)


def test_an_initial_past_the_formats_range_loses():
    x = np.array([1, 5], E4M3FN)
    assert f64(fp8.max(x, np.array([0]), initial=-np.inf)) == 5
    assert f64(fp8.min(x, initial=1e9)) == 1


def test_dtypes_without_a_kernel():
    x = jnp.ones(5000).at[2500].set(jnp.nan)
    assert np.isnan([fp8.max(x), fp8.absmax(x), *fp8.minmax(x)]).all()
    assert fp8.sum(jnp.full(3, 2**30), dtype=jnp.float32) == 3.0 * 2**30


@pytest.mark.parametrize(("axis", "message"), [(2, "out of bounds"), ((0, 0), "duplicate")])
def test_bad_axis(axis, message):
    with pytest.raises(ValueError, match=message):
        fp8.min(np.ones((2, 2), E4M3FN), axis)


@pytest.mark.cpu_only
@pytest.mark.parametrize("in_axis", [0, 1, 2])
def test_vmap_is_one_call(in_axis):
    x = normal(0, (3, 4, 5), E4M3FN)
    function = jax.vmap(lambda x: fp8.max(x, -1), in_axis)
    assert calls(function, x, target="reduce") == 1
    assert_array_equal(f64(function(x)), np.moveaxis(f64(x), in_axis, 0).max(-1))


@pytest.mark.cpu_only
@pytest.mark.parametrize("block", [None, (1, None), (1, 32), (128, 128)])
@pytest.mark.parametrize("axis", [None, 1])
def test_scaled_array_is_not_widened(block, axis):
    q = random_fp8(0, (256, 256), block, scale_dtype=E8M0)
    assert not large_ops(lambda q: (fp8.max(q, axis), fp8.sum(q, axis)), q, size=256 * 256 // 4)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("name", ["max", "min", "absmax", "sum"])
def test_derivatives_agree_with_jnp(dtype, name):
    x = jnp.array([[1, 4, 4, -4], [-2, -2, 0.5, 1]], dtype)
    plain = (lambda x, axis: jnp.abs(x).max(axis)) if name == "absmax" else getattr(jnp, name)
    weights = jnp.array([3.0, -6.0])
    grads = [
        jax.grad(lambda x, f=f: (f(x, 1).astype(F32) * weights).sum())(x)
        for f in (getattr(fp8, name), plain)
    ]
    assert_array_equal(*map(f64, grads))


@pytest.mark.cpu_only
@pytest.mark.slow
@pytest.mark.skipif(
    psutil.virtual_memory().available < 7 << 30, reason="needs 2 GiB, and room to copy it"
)
def test_index_past_32_bits():
    x = np.zeros(2**31 + 16, E4M3FN)
    x[-1] = 3
    assert f64(run_on_kernels(fp8.max, x)) == 3
