"""Fp8Array, and the products as drop-ins for JAX's."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jax_fp8 as fp8
from tests.support import (
    BF16,
    E4M3FN,
    F16,
    F32,
    assert_product,
    calls,
    f64,
    normal,
    random_fp8,
    run_on_kernels,
)

CODES = normal(0, (4, 6), E4M3FN)


def test_attributes():
    q = fp8.Fp8Array(CODES, np.ones((4, 2), BF16), (4,), BF16)
    assert (q.shape, q.ndim, q.block, q.dtype, q.nbytes) == ((4, 6), 2, (1, 4), BF16, 40)
    assert (q.T.shape, q.T.block, q.T.scale.shape) == ((6, 4), (4, 1), (2, 4))
    assert q.dequantize().dtype == BF16 and q.dequantize(F32).dtype == F32
    assert repr(q) == (
        "Fp8Array(float8_e4m3fn[4, 6], scale=bfloat16[4, 2], block=(1, 4), dtype=bfloat16)"
    )
    assert fp8.Fp8Array(CODES, 2.0).scale.shape == (1, 1)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((normal(0, (4, 6)), 1.0), TypeError, "the data's dtype"),
        ((CODES, np.ones(6, np.int32)), TypeError, "the scale's dtype"),
        ((CODES, np.ones((2, 3), F32)), ValueError, "does not broadcast .* pass block="),
        ((CODES, np.ones((2, 3), F32), (2, 4)), ValueError, r"needs a scale of shape \(2, 2\)"),
        ((CODES, 1.0, (1, 1, None)), ValueError, "has 3 entries, but the array has 2 axes"),
        ((CODES, 1.0, (0, None)), ValueError, "must be positive"),
        ((CODES, 1.0, 128), TypeError, "block must be a tuple"),
        ((CODES, 1.0, None, np.int8), TypeError, "dtype"),
    ],
)
def test_bad_arrays(args, error, message):
    with pytest.raises(error, match=message):
        fp8.Fp8Array(*args)


def test_stacking_and_scanning():
    layers = [random_fp8(i, (8, 5), (4, 2)) for i in range(3)]
    stack, x = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers), normal(9, (2, 8))
    assert stack.block == (1, 4, 2)
    assert_product(lax.map(lambda w: x @ w, stack), "mk,lkn->lmn", x, stack)
    assert_product(jax.vmap(lambda w: x @ w)(stack), "mk,lkn->lmn", x, stack)


DROP_INS = [
    ("dot", (), (5,), (5,)),
    ("dot", (), (2, 3, 5), (4, 5, 6)),
    ("dot", (), (), (4, 5)),
    ("matmul", (), (5,), (2, 5, 3)),
    ("matmul", (), (2, 1, 3, 5), (4, 5, 6)),
    ("matmul", (), (3, 5), (5,)),
    ("einsum", ("bhd,hdo->ob",), (2, 3, 4), (3, 4, 5)),
    ("einsum", ("...k,nk",), (2, 3, 4), (5, 4)),
    ("einsum", ("ab,cd->ac",), (2, 3), (4, 5)),
    ("einsum", ("ii,ij->j",), (3, 3), (3, 2)),
]


@pytest.mark.filterwarnings("ignore:jnp.dot received arrays with a.ndim")  # Later releases warn.
@pytest.mark.parametrize(("name", "first", "a", "b"), DROP_INS)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_drop_ins_agree_with_jnp(name, first, a, b, wrap):
    x, codes = np.round(normal(0, a) * 2), np.round(normal(1, b) * 2)
    product = wrap(lambda x, w: getattr(fp8, name)(*first, x, w))
    result = run_on_kernels(product, x, fp8.Fp8Array(codes.astype(E4M3FN), 0.5))
    assert_array_equal(result, getattr(jnp, name)(*first, x, codes / 2), strict=True)


@pytest.mark.parametrize(
    "product",
    [
        lambda lib, a, b: lib[0].dot(a, b),
        lambda lib, a, b: lib[0].matmul(a, b),
        lambda lib, a, b: lib[0].einsum("ij,jk->ik", a, b),
        lambda lib, a, b: lib[1].dot_general(a, b, (((5,), (0,)), ((), ()))),
    ],
)
def test_errors_are_jaxs(product):
    x = normal(0, (2, 3))
    with pytest.raises((TypeError, ValueError)) as theirs:
        product((jnp, lax), x, CODES.astype(F32))
    with pytest.raises(theirs.type) as ours:
        product((fp8, fp8), x, fp8.Fp8Array(CODES, 1.0))
    assert str(ours.value) == str(theirs.value)


def test_a_list_is_not_an_operand():
    with pytest.raises(TypeError, match="dot takes arrays or Fp8Arrays; got list"):
        fp8.dot([1.0], CODES)


def test_result_dtypes():
    half = fp8.Fp8Array(CODES, 1.0, dtype=F16)
    assert fp8.dot(CODES.T, CODES).dtype == F32
    assert fp8.dot(CODES.T, half).dtype == F16
    assert fp8.dot(CODES.T.astype(BF16), CODES).dtype == BF16
    assert fp8.dot(CODES.T.astype(F32), half).dtype == F32
    assert fp8.dot(half.T, half, preferred_element_type=E4M3FN).dtype == E4M3FN


def test_which_operands_are_quantized():
    x, w = normal(0, (5, 4)), normal(1, (4, 6))
    rows, columns = fp8.quantize(x, block=(1, None)), fp8.quantize(w, block=(None, 1))
    assert_product(fp8.dot(x, w), "mk,kn->mn", rows, columns)
    assert_product(fp8.dot(x, columns), "mk,kn->mn", x, columns)
    assert_product(fp8.dot(x, columns, recipe="tensorwise"), "mk,kn->mn", fp8.quantize(x), columns)
    assert calls(fp8.dot, x, w, target="quantize") == 2


@pytest.mark.parametrize("dtype", [np.int32, np.complex64, np.float64])
def test_other_types_go_to_jax(dtype):
    with jax.enable_x64():
        x = (normal(0, (3, 3)) * 9).astype(dtype)
        assert_array_equal(fp8.dot(x, x), jnp.dot(x, x), strict=True)
        assert calls(fp8.dot, x, x) == 0


def test_many_python_threads():
    w = random_fp8(0, (600, 500), (128, 128))
    step = jax.jit(fp8.rewrite(lambda x, w: fp8.quantize(jnp.tanh(x @ w), block=(1, None))))
    inputs = [normal(i, (m, 600)) for i, m in enumerate((1, 7, 150, 3) * 16)]
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda x: f64(step(x, w)), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert_array_equal(result, f64(run_on_kernels(step, x, w)))


def test_an_axis_summed_before_the_product_is_not_rounded_to_the_arrays_dtype():
    w = fp8.Fp8Array(jnp.full((2, 1, 2), 448, jnp.float8_e4m3fn), 256, dtype=jnp.float16)
    x = jnp.full(2, 1 / 64, jnp.float16)
    assert fp8.einsum("j,jkl->k", x, w, preferred_element_type=jnp.float32) == 7168


def test_a_traced_python_number_is_a_scale():
    q = jax.jit(lambda scale: fp8.quantize(jnp.full(3, 6.0), scale=scale))(2)
    assert q.scale.dtype == jnp.float32 and (q.data == 3).all()
