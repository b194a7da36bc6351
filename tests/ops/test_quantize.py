import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jax_fp8 as fp8
from jax_fp8._src.array.fp8_array import from_operand
from jax_fp8._src.core.formats import E4M3FNUZ, E5M2, E5M2FNUZ, largest
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.quantize import Quantize
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F16,
    F32,
    FP8_HERE,
    WIDE,
    all_codes,
    bits,
    calls,
    expand,
    f64,
    large_ops,
    lying,
    normal,
    random_fp8,
    run_on_kernels,
)

pytestmark = pytest.mark.on_gpu

SCALES = (*WIDE, E8M0)


def oracle_scale(x, dtype, block, scale_dtype):
    size = np.abs(x.astype(F32))
    with np.errstate(invalid="ignore", over="ignore"):
        for axis, step in enumerate(block):
            size = np.maximum.reduceat(
                size, np.arange(0, x.shape[axis], step or x.shape[axis]), axis
            )
        scale = np.maximum(size * np.float32(1 / largest(dtype)), np.float32(2.0**-126))
        if scale_dtype != F32:
            choices = np.unique(f64(all_codes(scale_dtype)))
            choices = choices[np.isfinite(choices)]
            scale = choices[np.searchsorted(choices, scale).clip(max=len(choices) - 1)]
        return np.where(np.isfinite(size), scale, np.nan).astype(scale_dtype)


def oracle_data(x, dtype, block, scale):
    with np.errstate(all="ignore"):
        x = x.astype(F32)
        scaled = x * (np.float32(1) / expand(np.asarray(scale).astype(F32), block, x.shape))
        scaled = np.where(np.isfinite(x) & ~np.isnan(scaled), scaled, np.nan)
        return scaled.clip(-largest(dtype), largest(dtype)).astype(dtype)


def quantize_packed(x, dtype, block, scale, scale_dtype, contracting):
    """With these axes last, as a product quantizes its operands."""
    if not contracting:
        return fp8.quantize(x, dtype, block=block, scale=scale, scale_dtype=scale_dtype)
    order = (*(axis for axis in range(x.ndim) if axis not in contracting), *contracting)
    wide = Operand.of(jnp.asarray(x)).replace(block=block, scale=scale)
    return from_operand(Quantize(dtype, scale_dtype, order).apply(wide), has_block=True)


def check(x, dtype, block, scale_dtype=F32, scale=None, contracting=()):
    """The kernel, the reference and NumPy all give the same bits."""
    q = run_on_kernels(lambda: quantize_packed(x, dtype, block, scale, scale_dtype, contracting))
    held = Operand.of(jnp.asarray(x)).replace(block=block, scale=scale)
    reference = jax.jit(
        lambda x: Quantize(dtype, scale_dtype, tuple(range(x.ndim))).reference("cpu", x)
    )(held)
    if scale is None:
        scale = oracle_scale(x, dtype, block, scale_dtype)
        # By value, because a GPU's cast gives another NaN.
        assert_array_equal(f64(reference[1]), f64(q.scale))
    assert_array_equal(f64(q.scale), f64(scale))
    assert_array_equal(bits(q.data), bits(oracle_data(x, dtype, block, scale)))
    assert_array_equal(bits(reference[0]), bits(q.data))
    assert q.dtype == x.dtype


@pytest.mark.parametrize("dtype", FP8_HERE, ids=str)
@pytest.mark.parametrize("wide", [BF16, F16], ids=str)
def test_every_16_bit_value(level, dtype, wide):
    x = all_codes(wide)
    for scale in (1, 0.3, -7, 2.0**-126):
        check(x, dtype, (None,), scale=np.array([scale], F32))
    for scale_dtype in SCALES:
        check(x, dtype, (4,), scale_dtype)


@pytest.mark.parametrize("dtype", FP8_HERE, ids=str)
def test_f32_around_every_rounding_boundary(level, dtype):
    values = np.unique(f64(all_codes(dtype)))
    values = values[np.isfinite(values)]
    edges = np.concatenate([values, (values[1:] + values[:-1]) / 2, values[[0, -1]] * 1.1]).astype(
        F32
    )
    x = (bits(edges)[:, None] + np.arange(-2, 3).astype(np.uint32)).view(F32)
    check(x, dtype, (None, None), scale=np.ones((1, 1), F32))


@st.composite
def cases(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 5, 17, 64, 130]), min_size=1, max_size=2))
    shape = (*draw(st.lists(st.integers(1, 3), max_size=2)), *shape)
    block = tuple(draw(st.sampled_from([None, 1, 1, 2, 3, 32, 128])) for _ in shape)
    return shape, block, tuple(draw(st.sets(st.integers(0, len(shape) - 1))))


@settings(max_examples=50)
@given(
    cases(),
    st.sampled_from(WIDE),
    st.sampled_from(FP8_HERE),
    st.sampled_from(SCALES),
    st.booleans(),
)
def test_any_block_and_layout(level, case, wide, dtype, scale_dtype, is_given):
    shape, block, contracting = case
    scale = (
        np.asarray(random_fp8(1, shape, block, scale_dtype=scale_dtype).scale) if is_given else None
    )
    check((normal(0, shape) * 100).astype(wide), dtype, block, scale_dtype, scale, contracting)


def test_a_block_that_spans_an_outer_axis_but_not_an_inner_one(level):
    check(normal(0, (2, 3, 5, 7)), E4M3FN, (None, 1, 2, 1))


@pytest.mark.parametrize("contracting", [(), (0,)])
@pytest.mark.parametrize(
    "block", [(None, None), (1, None), (None, 1), (1, 32), (128, 128), (3, 100), (2, 3000)]
)
def test_past_every_tile(level, block, contracting):
    check(normal(0, (270, 4200), BF16), E4M3FN, block, contracting=contracting)


@settings(max_examples=50)
@given(cases(), st.sampled_from(WIDE), st.sampled_from(FP8_HERE), st.sampled_from(SCALES))
def test_dequantize_rounds_once(level, case, wide, dtype, scale_dtype):
    shape, block, contracting = case
    q = lying(random_fp8(0, shape, block, dtype, scale_dtype, wide), contracting)
    assert_array_equal(bits(q.dequantize()), bits(f64(q).astype(F32).astype(wide)))


@pytest.mark.parametrize("contracting", [(), (0,)])
def test_dequantize_past_every_tile(level, contracting):
    q = lying(random_fp8(0, (150, 2300), (3, 100)), contracting)
    assert_array_equal(q.dequantize(), f64(q).astype(F32))


@pytest.mark.parametrize("size", [4, 256 * 256])
def test_quantize_saturates_where_a_cast_overflows(level, size):
    x = np.resize(np.array([448, 464, 465, -1000], F32), size)
    assert_array_equal(f64(jnp.asarray(x).astype(E4M3FN))[:4], [448, 448, np.nan, np.nan])
    assert_array_equal(f64(fp8.quantize(x, scale=1.0).data)[:4], [448, 448, 448, -448])


@pytest.mark.parametrize("scale_dtype", SCALES, ids=str)
def test_zero_block(level, scale_dtype):
    x = jnp.array([[0.0, 0.0], [1.0, -2.0]])

    def quantize(x):
        return fp8.quantize(x, block=(1, None), scale_dtype=scale_dtype)

    assert_array_equal(quantize(x).dequantize()[0], [0, 0])
    assert (np.isfinite(f64(quantize(x).scale)) & (f64(quantize(x).scale) > 0)).all()
    assert_array_equal(jax.grad(lambda x: quantize(x).dequantize().sum())(x), np.ones((2, 2)))
    assert np.isfinite(jax.grad(lambda x: fp8.dot(x, x).sum())(x)).all()


@pytest.mark.parametrize("block", [None, (1, None), (2, 2)])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty(shape, block):
    q = fp8.quantize(np.zeros(shape, F32), block=block)
    assert q.dequantize().shape == shape
    assert np.isfinite(q.scale).all()


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("block", [None, (1, None), (2, 2)])
def test_vmap_equals_a_loop(axis, block):
    x = normal(0, (3, 4, 5))
    mapped = jax.vmap(lambda x: fp8.quantize(x, block=block), axis)(x)
    looped = [fp8.quantize(each, block=block) for each in np.moveaxis(x, axis, 0)]
    assert_array_equal(f64(mapped), np.stack([f64(each) for each in looped]))
    assert_array_equal(jax.vmap(fp8.Fp8Array.dequantize)(mapped), f64(mapped).astype(F32))


@pytest.mark.cpu_only
def test_no_widened_copy():
    x = normal(0, (256, 256), BF16)
    assert not large_ops(lambda x: fp8.quantize(x, block=(None, 1)), x, size=x.size)
    assert calls(fp8.dot, x, x, target="quantize") == 2
    assert not large_ops(fp8.dot, x, x, size=x.size)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block": (1, 1, 1)}, ValueError, "3 entries, but the array has 2 axes"),
        ({"block": (0, 1)}, ValueError, "must be positive"),
        ({"block": 32}, TypeError, "must be a tuple"),
        ({"dtype": BF16}, TypeError, "dtype must be one of"),
        ({"scale_dtype": np.int8}, TypeError, "scale_dtype must be one of"),
        ({"scale": np.ones((2, 3), F32)}, ValueError, "does not broadcast"),
        (
            {"scale": np.ones((4, 1), F32), "block": (1, 2)},
            ValueError,
            r"needs a scale of shape \(4, 3\)",
        ),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        fp8.quantize(np.ones((4, 6), F32), **options)


def test_integers_are_refused():
    with pytest.raises(TypeError, match="got int32"):
        fp8.quantize(np.ones(3, np.int32))


TWINS = [(E4M3FN, E4M3FNUZ), (E5M2, E5M2FNUZ)]


@pytest.mark.parametrize(("ocp", "fnuz"), TWINS)
@pytest.mark.parametrize("scale_dtype", SCALES, ids=str)
def test_convert_to_fnuz_is_exact(ocp, fnuz, scale_dtype):
    q = fp8.Fp8Array(all_codes(ocp), np.array([0.25], scale_dtype))
    converted = fp8.convert(q, fnuz)
    assert (converted.data.dtype, converted.scale.dtype) == (
        fnuz,
        F32 if scale_dtype == F16 else scale_dtype,
    )
    assert_array_equal(f64(converted), np.where(np.isfinite(f64(q)), f64(q), np.nan))


@pytest.mark.parametrize(("ocp", "fnuz"), TWINS)
def test_convert_to_ocp_rounds_only_the_smallest(ocp, fnuz):
    q = fp8.Fp8Array(all_codes(fnuz), 3.0)
    before, after = f64(q), f64(fp8.convert(q, ocp))
    info = ml_dtypes.finfo(ocp)
    normal_or_nan = ~(np.abs(before) < 3 * float(info.smallest_normal))
    assert_array_equal(after[normal_or_nan], before[normal_or_nan])
    assert np.nanmax(np.abs(after - before)) == 3 * float(info.smallest_subnormal) / 2


def test_convert_keeps_values_whose_scale_cannot_double():
    q = fp8.Fp8Array(np.array([1, -448], E4M3FN), np.array([60000], F16))
    assert_array_equal(f64(fp8.convert(q, E4M3FNUZ)), f64(q))
    for dtype in (F32, BF16, E8M0):
        q = fp8.Fp8Array(np.array([1, -0.25], E4M3FN), np.array([2.0**127], dtype))
        assert_array_equal(f64(fp8.convert(q, E4M3FNUZ)), f64(q))


def test_convert_refuses_another_exponent_width():
    with pytest.raises(ValueError, match="FNUZ twin"):
        fp8.convert(random_fp8(0, (2,)), E5M2)
