"""Each step on an Fp8Array is the same step on its dequantized value."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from jax_fp8._src.array.fp8_array import held_by
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F32,
    FP8,
    f64,
    lying,
    normal,
    random_fp8,
    run_on_kernels,
)

SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 6, 9]), min_size=1, max_size=3).map(tuple)


@st.composite
def fp8_arrays(draw, shape):
    """In any blocks, stored in any order."""
    sizes = st.tuples(*[st.sampled_from([None, 1, 2, 3, 4])] * len(shape))
    block, scale_dtype = draw(st.none() | sizes), draw(st.sampled_from([F32, F32, BF16, E8M0]))
    q = random_fp8(draw(st.integers(0, 99)), shape, block, scale_dtype=scale_dtype)
    return lying(q, draw(st.lists(st.integers(0, len(shape) - 1), unique=True)))


@st.composite
def steps(draw, shape):
    """A function of a namespace and an array, and then of any further arrays."""
    axis = draw(st.integers(0, len(shape) - 1))
    n, before, size = shape[axis], (slice(None),) * axis, int(np.prod(shape))
    kind = draw(
        st.sampled_from(["index", "take", "mask", "reshape", "transpose", "split", "join", "stack"])
    )
    if kind == "index":
        index = draw(arrays.basic_indices(shape, allow_newaxis=True))
        return lambda m, x: x[index], []
    if kind == "take":
        rows = np.array(draw(st.lists(st.integers(-n, n + 1), min_size=1, max_size=4)))
        return lambda m, x: x[(*before, rows)], []
    if kind == "mask":
        mask = np.array(draw(st.lists(st.booleans(), min_size=n, max_size=n)))
        return lambda m, x: x[(*before, mask)], []
    if kind == "reshape":
        first = draw(st.sampled_from([d for d in range(1, size + 1) if size % d == 0]))
        order = draw(st.sampled_from("CCF"))
        return lambda m, x: x.reshape(first, -1, order=order), []
    if kind == "transpose":
        axes = draw(st.permutations(range(len(shape))))
        return lambda m, x: x.transpose(axes), []
    if kind == "split":
        cuts = sorted(draw(st.lists(st.integers(0, n), max_size=2)))
        return lambda m, x: m.split(x, cuts, axis), []
    if kind == "stack":
        return lambda m, *xs: m.stack(xs, axis), draw(st.lists(fp8_arrays(shape), max_size=2))
    lengths = draw(st.lists(st.integers(0, 5), min_size=1, max_size=2))
    others = [draw(fp8_arrays((*shape[:axis], length, *shape[axis + 1 :]))) for length in lengths]
    return lambda m, *xs: m.concatenate(xs, axis), others


@pytest.mark.slow
@settings(max_examples=250)
@given(st.data(), SHAPES, st.booleans())
def test_steps_agree_with_the_dequantized_array(data, shape, jitted):
    q, (step, others) = data.draw(fp8_arrays(shape)), data.draw(steps(shape))
    ours = jax.jit(lambda *xs: step(fp8, *xs)) if jitted else lambda *xs: step(fp8, *xs)
    results, expected = ours(q, *others), step(jnp, *(x.dequantize() for x in (q, *others)))
    if not isinstance(results, list):
        results, expected = [results], [expected]
    for result, wide in zip(results, expected, strict=True):
        assert_array_equal(np.asarray(result), wide, strict=True)
        # f64 reads the data and the scale by itself.
        assert_allclose(f64(result), f64(wide), rtol=2**-23)


W = lying(random_fp8(0, (3, 256, 384), (1, 128, 128), scale_dtype=E8M0), 1)


@pytest.mark.parametrize(
    ("step", "block"),
    [
        (lambda q: q[1], (128, 128)),
        (lambda q: q[1, 5], (128,)),
        (lambda q: q[:, 128:], (1, 128, 128)),
        (lambda q: q[:, 64:], (1, 64, 128)),
        (lambda q: q[:, ::-1], (1, 128, 128)),
        (lambda q: q[np.array([2, 0])], (1, 128, 128)),
        (lambda q: q[0, jnp.array([200, 3])], (1, 128)),
        (lambda q: q.reshape(768, 3, 128), (128, 1, None)),
        (lambda q: q.transpose(2, 0, 1), (128, 1, 128)),
        (lambda q: fp8.split(q, 3, -1)[1], (1, 128, 128)),
        (lambda q: fp8.stack(list(q)), (1, 128, 128)),
        (lambda q: fp8.concatenate([q, q[:, :7]], 1), (1, 128, 128)),
    ],
)
def test_steps_stay_in_fp8_and_copy_only_their_result(step, block):
    result = step(W)
    assert (result.block, result.scale.dtype) == (block, E8M0)
    memory = jax.jit(step).lower(W).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= result.nbytes


def test_an_entry_of_a_stack_is_as_if_quantized_alone():
    entry = jax.tree.map(lambda leaf: leaf[1], W)
    assert jax.tree.structure(W[1]) == jax.tree.structure(entry)
    assert jax.tree.structure(fp8.stack([entry] * 3)) == jax.tree.structure(W)
    assert_array_equal(f64(jax.jit(lambda q, i: q[i])(W, -2)), f64(entry))


def test_what_needs_a_scale_for_each_element_is_wide():
    q = random_fp8(0, (4, 6), (1, None))
    for index in (2, 3), (slice(None), 0):
        assert isinstance(q[index], jax.Array)
        assert_array_equal(q[index], q.dequantize()[index])
    other = random_fp8(1, (4, 6), dtype=FP8[1])
    for pair in (q, other), (q, other.dequantize()):
        assert_array_equal(fp8.concatenate(pair), np.concatenate(pair), strict=True)


def test_transposing_and_casting_copy_nothing():
    w = random_fp8(0, (3, 8, 6), (1, 4, 4))
    for result in w.T, w.transpose(1, 0, 2), w.astype(BF16), w[...]:
        assert all(map(operator.is_, jax.tree.leaves(held_by(result)), jax.tree.leaves(w)))


@pytest.mark.parametrize("dtype", [BF16, np.float16, float, np.int32, E4M3FN])
def test_astype(dtype):
    q = random_fp8(0, (4, 6), (2, 3))
    assert_array_equal(np.asarray(q.astype(dtype)), q.dequantize().astype(dtype), strict=True)


def test_sizes():
    assert (len(W), W.size, len(W.T)) == (3, 3 * 256 * 384, 384)
    with pytest.raises(TypeError, match="unsized"):
        len(random_fp8(0, ()))
    assert W[:0] and W in [W.T, W] and {W: 1}[W]


OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"]


@pytest.mark.parametrize("name", [*OPERATORS, "eq", "ne"])
def test_arithmetic_is_wide(name):
    function, q = getattr(operator, name), lying(random_fp8(0, (4, 6), (2, 3), wide=BF16), 0)
    wide = q.dequantize()
    for other in 2, jnp.asarray(normal(1, (6,))), wide, np.float32(3), normal(2, (4, 1)):
        same = other if isinstance(other, int) else jnp.asarray(other)
        assert_array_equal(function(q, other), function(wide, same), strict=True)
        assert_array_equal(function(other, q), function(same, wide), strict=True)
    if name in OPERATORS:
        assert_array_equal(f64(function(q, q)), f64(function(wide, wide)))
    assert_array_equal(abs(-q), abs(wide), strict=True)


def test_jax_numpy_takes_them_but_the_product_stays_ours():
    q, x = random_fp8(0, (6, 4), (2, 3)), jnp.asarray(normal(1, (2, 6)))
    assert_array_equal(jnp.stack([q, q])[1], q.dequantize())
    assert_array_equal(jnp.split(q, 2)[1], q.dequantize()[3:])
    text = jax.jit(operator.matmul).lower(x, q).as_text()
    assert "jax_fp8_gemm" in text and "dot_general" not in text
    assert_allclose(run_on_kernels(operator.matmul, x, q), f64(x) @ f64(q), atol=1e-5)


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: x[7, 7, 7],
        lambda m, x: x.reshape(5, 5),
        lambda m, x: m.split(x, 3),
        lambda m, x: m.concatenate([x, x.T]),
        lambda m, x: m.stack([]),
    ],
)
def test_errors_are_jaxs(step):
    q = random_fp8(0, (4, 6))
    with pytest.raises((TypeError, ValueError, IndexError)) as theirs:
        step(jnp, q.dequantize())
    with pytest.raises(theirs.type) as ours:
        step(fp8, q)
    assert str(ours.value) == str(theirs.value)


def test_gradients_pass_straight_through_the_steps():
    def loss(w, quantize, m):
        q = m.concatenate([quantize(w)[1:].reshape(6, 3).T, quantize(w)[:2]]).astype(F32)
        return (q @ np.arange(6, dtype=F32)).sum() + 3 * q[0, 1]

    w = normal(0, (4, 6))
    assert_array_equal(jax.grad(loss)(w, fp8.quantize, fp8), jax.grad(loss)(w, jnp.asarray, jnp))
