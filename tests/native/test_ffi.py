"""The targets called directly, as docs/ffi.md describes them."""

import jax
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Struct
from numpy.testing import assert_array_equal

from jax_fp8 import ffi
from jax_fp8._src.core.formats import E5M2
from tests.support import BF16, E4M3FN, F32, A, B, P, bits, f64, normal, run_on_kernels

LHS, RHS = A.astype(E4M3FN), B.astype(E4M3FN)
ONE = np.ones((1, 1), F32)


def call(target, results, *operands, **attributes):
    attributes = {"version": ffi.VERSION} | attributes
    attributes = {
        name: ffi.int_array(value) if isinstance(value, list) else value
        for name, value in attributes.items()
        if value is not None
    }
    return run_on_kernels(lambda: jax.ffi.ffi_call(target, results)(*operands, **attributes))


def gemm(*arrays, result=None, **attributes):
    attributes = {"lhs_contracting": [1], "rhs_contracting": [0]} | attributes
    return call(ffi.GEMM, result or Struct((2, 2), F32), *arrays or (LHS, RHS), **attributes)


def test_scales_sides_and_several_results(level):
    results = Struct((2, 2), BF16), Struct((), F32)
    activated, largest = gemm(
        *(LHS, RHS, ONE / 2, ONE * 4, np.float32([1, -40])),
        result=results,
        operands="lhs rhs lhs_scale rhs_scale side",
        epilogue="add acc s0; max v0 c0; out v1; absmax v0",
        constants=np.float32([-25]),
    )
    assert_array_equal(f64(activated), np.maximum(P + np.array([1, -40]), -25))
    assert largest == 31


def test_codes_may_be_bytes():
    rhs = B.astype(E5M2)
    assert_array_equal(gemm(LHS, bits(rhs), formats="e5m2"), A @ B)
    result = gemm(bits(LHS), bits(rhs), result=Struct((2, 2), "uint8"), formats="e4m3fn e5m2 e5m2")
    assert_array_equal(result, bits((A @ B).astype(E5M2)))


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        (None, "another dtype"),
        ("bf16", "'bf16', which is not an FP8 format"),
        ("e4m3fn e4m3fn", "more names than there are uint8 buffers"),
        (1, "'formats' must be a string"),
    ],
)
def test_bytes_need_one_format_each(formats, message):
    with pytest.raises(Exception, match=message):
        gemm(LHS, bits(RHS), formats=formats)


@pytest.mark.parametrize(("index", "factor"), [(1, 2), (-7, 1), (9, 4)])
def test_an_index_picks_from_a_stack_and_is_clamped(level, index, factor):
    stack = np.stack([B, 2 * B, 4 * B]).astype(E4M3FN)
    result = gemm(LHS, stack, np.int32(index), operands="lhs rhs rhs_index")
    assert_array_equal(result, factor * A @ B)


def test_two_wide_operands(level):
    assert_array_equal(gemm(A, B.astype(BF16)), A @ B)


def test_register_is_idempotent():
    ffi.register()
    assert_array_equal(gemm(), A @ B)


SCALED = {"operands": "lhs rhs rhs_scale"}
BAD_PRODUCTS = {
    "'version' is missing": ((), {"version": None}),
    "version 2 is not supported": ((), {"version": 2}),
    "unknown attribute 'alpha'": ((), {"alpha": 1}),
    "'lhs_contracting' is missing": ((), {"lhs_contracting": None}),
    "must be a NumPy array of int64": ((), {"lhs_contracting": np.int32([1])}),
    "axis 2 is out of range": ((), {"lhs_contracting": [2]}),
    "unknown precision 'FAST'": ((), {"precision": "FAST"}),
    "needs two FP8 operands": ((A, RHS), {"precision": "ANY_F8_ANY_F8_F32"}),
    "contracting axes differ": ((LHS, normal(0, (3, 2), E4M3FN)), {}),
    "lhs must be FP8, bf16, f16 or f32": ((A.astype(np.int32), RHS), {}),
    "names 2 operands, but 3": ((LHS, RHS, ONE), {}),
    "unknown role 'bias'": ((LHS, RHS, ONE), {"operands": "lhs rhs bias"}),
    "does not broadcast against": ((LHS, RHS, np.ones((3, 1), F32)), SCALED),
    "does not fit shape": ((LHS, RHS, ONE), SCALED | {"rhs_block": [1, 2]}),
    "must have shape": ((), {"result": Struct((2, 3), F32)}),
    "unknown epilogue step 'gelu'": ((), {"epilogue": "gelu acc; out v0"}),
    "reads 's0', which is not defined": ((), {"epilogue": "add acc s0; out v0"}),
    f"more than {ffi.MAX_STEPS} steps": (
        (),
        {"epilogue": "neg acc;" * (ffi.MAX_STEPS + 1) + "out v0"},
    ),
    f"past the limit of {ffi.MAX_RANK}": ((LHS.reshape(2, 2, *[1] * ffi.MAX_RANK), RHS), {}),
    "group_sizes must be int32 of shape": (
        (LHS, RHS[None], np.int32([1, 1])),
        {"operands": "lhs rhs group_sizes", "rhs_contracting": [1]},
    ),
}


@pytest.mark.parametrize("message", BAD_PRODUCTS)
def test_a_wrong_product_names_its_cause(message):
    operands, attributes = BAD_PRODUCTS[message]
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"jax_fp8_gemm: .*{message}"):
        gemm(*operands, **attributes)


def test_reduce(level):
    results = [Struct((2, 1), E4M3FN)] * 2
    low, high = call(ffi.REDUCE, results, RHS, op="minmax", block=[1, 0])
    assert_array_equal(f64(low), [[0.5], [-1]])
    assert_array_equal(f64(high), [[1], [2]])


@pytest.mark.parametrize(
    ("message", "x", "result", "attributes"),
    [
        ("unknown op 'mean'", LHS, Struct((1, 1), F32), {"op": "mean"}),
        ("must be FP8, bf16 or f16", A, Struct((1, 1), F32), {}),
        ("the result must be f32", LHS, Struct((1, 1), BF16), {"op": "sum"}),
        ("one entry for each axis", LHS, Struct((1, 1), E4M3FN), {"block": [0]}),
        ("does not fit shape", LHS, Struct((2, 1), E4M3FN), {}),
        ("has no identity", LHS[:0], Struct((1, 1), E4M3FN), {}),
    ],
)
def test_a_wrong_reduction_names_its_cause(message, x, result, attributes):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"jax_fp8_reduce: .*{message}"):
        call(ffi.REDUCE, result, x, **{"op": "max", "block": [0, 0]} | attributes)


def test_quantize_transposed_and_back(level):
    x = np.float32([[448, -7, 2], [1, 0.5, 896]])
    results = Struct((3, 2), E4M3FN), Struct((1, 2), F32)
    codes, scale = call(ffi.QUANTIZE, results, x, block=[0, 1], transposed=1)
    assert_array_equal(scale, [[1, 2]])
    assert_array_equal(call(ffi.QUANTIZE, Struct((3, 2), F32), codes, scale), x.T)


@pytest.mark.parametrize(
    ("message", "operands", "result", "attributes"),
    [
        ("quantizing needs a scale", (A,), Struct((2, 2), E4M3FN), {}),
        ("on one side and FP8 on the other", (A, ONE), Struct((2, 2), BF16), {}),
        ("must have shape", (A, ONE), Struct((4,), E4M3FN), {}),
        ("does not fit shape", (A, ONE), Struct((2, 2), E4M3FN), {"block": [1, 1]}),
        ("'transposed' must be 0 or 1", (A, ONE), Struct((2, 2), E4M3FN), {"transposed": 2}),
    ],
)
def test_a_wrong_quantization_names_its_cause(message, operands, result, attributes):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"jax_fp8_quantize: .*{message}"):
        call(ffi.QUANTIZE, result, *operands, **attributes)
