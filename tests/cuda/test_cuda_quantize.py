"""Quantization by the generated kernels, which must match its definition bit for bit."""

import ml_dtypes
import numpy as np
import pytest

from jax_fp8 import ffi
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
    assert_same,
    every_code,
    expand,
    f64,
    make_case,
    quantize_case,
    reduce_blocks,
)

pytestmark = [pytest.mark.on_gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

NAN_CODES = {E4M3: 0x7F, E5M2: 0x7E, E4M3UZ: 0x80, E5M2UZ: 0x80}


def expected_scale(x, dtype, block, scale_dtype):
    absmax = reduce_blocks(np.maximum, np.abs(x.astype(F32)), block)
    exact = np.maximum(absmax * F32(1 / float(ml_dtypes.finfo(dtype).max)), F32(2.0**-126))
    if scale_dtype != F32:
        values = np.sort(f64(every_code(scale_dtype)))
        values = values[np.isfinite(values)]
        exact = values[np.minimum(np.searchsorted(values, exact), len(values) - 1)]
    return np.where(np.isfinite(absmax), exact, np.nan).astype(F32)


def expected_codes(x, dtype, block, scale):
    largest = float(ml_dtypes.finfo(dtype).max)
    scaled = x.astype(F32) * expand(F32(1) / scale.astype(F32), x.shape, block)
    codes = np.clip(scaled, -largest, largest).astype(dtype).view(np.uint8)
    return np.where(np.isfinite(x.astype(F32)) & ~np.isnan(scaled), codes, NAN_CODES[dtype])


@pytest.mark.parametrize(
    ("wide", "dtype", "shape", "block", "scale_dtype", "transposed", "kernel"),
    [
        (BF16, E4M3, (37, 1024), (1, 0), F32, False, "fused"),
        (F32, E5M2, (3, 9, 300), (1, 1, 128), BF16, False, "fused"),
        (BF16, E4M3, (200, 264), (128, 128), F32, False, "fused"),
        (F16, E4M3UZ, (21, 96), (1, 32), E8M0, False, "fused"),
        (F32, E5M2UZ, (13, 7), (0, 1), F16, False, "fused"),
        (BF16, E4M3, (150, 512), (0, 0), F32, False, "two-pass"),
        (BF16, E5M2, (900, 40), (0, 1), E8M0, False, "two-pass"),
        (BF16, E4M3, (2, 136, 72), (1, 1, 128), F32, True, "fused"),
        (F32, E4M3, (24, 200), (0, 1), F32, True, "fused"),
        (F16, E4M3, (2000, 264), (1, 0), BF16, True, "two-pass"),
        (BF16, E4M3, (11, 5), (2, 3), F32, True, "fused"),
    ],
)
def test_computed_scales(run, wide, dtype, shape, block, scale_dtype, transposed, kernel):
    x = (np.random.default_rng(0).laplace(0, 1, shape) ** 3).astype(wide)
    case = quantize_case(x, dtype, block, scale_dtype=scale_dtype, transposed=transposed)
    data, scale = run(case, f"quantize {kernel}")
    x = x.swapaxes(-1, -2) if transposed else x
    assert_same(scale, expected_scale(x, dtype, block, scale_dtype))
    np.testing.assert_array_equal(data.view(np.uint8), expected_codes(x, dtype, block, scale))


@pytest.mark.slow
@pytest.mark.parametrize(("length", "scale_dtype"), [(8, F32), (8, F16), (8, E8M0), (20000, BF16)])
def test_zero_and_non_finite_blocks(run, length, scale_dtype):
    x = np.ones((5, length), F32)
    x[0], x[1, -1], x[2, 0], x[3, 1] = 0, -np.inf, np.nan, 3e38
    data, scale = run(quantize_case(x, E4M3, (1, 0), scale_dtype=scale_dtype), "quantize")
    assert (
        scale.tobytes()
        == expected_scale(x, E4M3, (1, 0), scale_dtype).astype(scale_dtype).tobytes()
    )
    np.testing.assert_array_equal(data.view(np.uint8), expected_codes(x, E4M3, (1, 0), scale))


def check_every_bf16(run, dtype):
    x = np.tile(every_code(BF16), (2, 1))
    scale = np.array([[1], [0.3]], F32)
    (data,) = run(quantize_case(x, dtype, (1, 0), scale=scale), "quantize elementwise")
    np.testing.assert_array_equal(data.view(np.uint8), expected_codes(x, dtype, (1, 0), scale))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FP8)
def test_a_given_scale_rounds_to_even_and_saturates(run, dtype):
    check_every_bf16(run, dtype)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_ampere_rounds_the_same_without_the_instruction(model, monkeypatch, dtype):
    model.controls.architecture = 80
    monkeypatch.setenv("JAX_FP8_CUDA", "mma")
    check_every_bf16(model.run, dtype)


@pytest.mark.parametrize(("dtype", "wide", "transposed"), [(E4M3, F32, 0), (E5M2, BF16, 1)])
def test_dequantizing_rounds_once(run, dtype, wide, transposed):
    data, block = every_code(dtype).reshape(8, 32), (3, 16)
    scale = np.random.default_rng(0).uniform(0.1, 2, (3, 2)).astype(F32)
    expected = (data.astype(F32) * expand(scale, data.shape, block)).astype(wide)
    expected = expected.T if transposed else expected
    attributes = {"block": ffi.int_array(block), "transposed": transposed}
    case = make_case(ffi.QUANTIZE, [data, scale], [(expected.shape, wide)], **attributes)
    assert_same(run(case, "quantize elementwise")[0], expected)


def test_widening_needs_no_scale(run):
    data = every_code(E4M3UZ)
    (result,) = run(make_case(ffi.QUANTIZE, [data], [(data.shape, F16)]), "quantize elementwise")
    assert_same(result, data)
