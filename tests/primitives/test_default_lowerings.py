"""The lowerings for accelerators, held to the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from jax_fp8._src.core.formats import E4M3FNUZ, E5M2
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F16,
    F32,
    FP8,
    all_codes,
    assert_within,
    bits,
    f64,
    normal,
    random_fp8,
)
from tests.support.lowerings import BLOCKS, MX, ROWS, TILES, check, magnitude, make, mx

pytestmark = pytest.mark.on_gpu

ONE, MXFP8 = (None,), (MX, E4M3FN, E8M0)
# name: device, rows, lhs, rhs, result, precision, spelling, roundings to bf16 before the result's.
# An f32 that is cut to two bf16 terms loses up to 2^-15, which counts as 2^-7 of a rounding.
PRODUCTS = {
    "one scale": ("H100", 40, ONE, ONE, BF16, None, "scaled_after", 2),
    "one scale, f32": ("L40S", 40, ONE, (None, E5M2), F32, None, "scaled_after", 0),
    "one scale, HIGH": ("H100", 40, ONE, ONE, BF16, "high", "scaled_after", 0),
    "one scale, f16": ("H100", 40, ONE, ONE, F16, None, "scaled_after", 0),
    "rows": ("B200", 40, (ROWS,), (ROWS,), BF16, None, "scaled_after", 1),
    "rows, few": ("H100", 8, (ROWS,), (ROWS,), BF16, None, "scaled_after", 0),
    "rows, no FP8 GEMM": ("A100", 40, (ROWS,), (ROWS,), F32, None, "scaled_after", 0),
    "rows, HIGHEST": ("any GPU", 40, (ROWS,), (ROWS,), F32, "highest", "scaled_after", 0),
    "rows, FNUZ": ("ROCm", 40, (ROWS, E4M3FNUZ), (ROWS, E4M3FNUZ), F32, None, "scaled_after", 0),
    "two families": ("TPU", 40, (ROWS, E4M3FNUZ), (ROWS,), F32, None, "scaled_after", 0),
    "f16 by rows": ("H100", 3, F16, (ROWS,), F32, None, "scaled_after", 0),
    "vector by rows": ("A100", 1, BF16, (ROWS,), F32, None, "partial_sums", 0),
    "blocks": ("H100", 300, (TILES,), (BLOCKS,), BF16, None, "dequantized", 2),
    "blocks on a TPU": ("TPU", 300, (TILES,), (BLOCKS,), F32, None, "dequantized", 2),
    "bf16 by blocks": ("A100", 16, BF16, (BLOCKS,), F32, None, "dequantized", 1),
    "f32 by blocks": ("H100", 300, F32, (BLOCKS,), F32, None, "dequantized", 1 + 2**-7),
    "blocks, HIGH": ("H100", 300, (TILES,), (BLOCKS,), F32, "high", "reference", 0),
    "few by blocks": ("H100", 32, BF16, (BLOCKS,), BF16, None, "partial_sums", 1),
    "few by blocks, f32": ("ROCm", 5, F32, (BLOCKS,), F32, None, "partial_sums", 0),
    "few tiles by blocks": ("L40S", 16, (TILES,), (BLOCKS,), F32, None, "partial_sums", 0),
    "few, HIGHEST": ("A100", 16, (TILES,), (BLOCKS,), BF16, "highest", "partial_sums", 0),
    "unlike blocks": ("H100", 4, ((2, 96),), ((5, 64),), F32, None, "partial_sums", 0),
    "partial block": ("H100", 4, (ROWS,), ((128, 100),), F32, None, "partial_sums", 0),
    "MXFP8": ("B200", 300, MXFP8, MXFP8, F32, None, "scaled_dot", 0),
    "MXFP8, few": ("H100", 8, MXFP8, (BLOCKS, E5M2, E8M0), BF16, None, "scaled_dot", 0),
    "MXFP8, not native": ("A100", 300, MXFP8, MXFP8, F32, None, "dequantized", 0),
    "MXFP8, HIGHEST": ("B200", 300, MXFP8, MXFP8, F32, "highest", "dequantized", 0),
    "bf16 algorithm": ("H100", 300, F32, (BLOCKS,), F32, "BF16_BF16_F32", "dequantized", 1),
    "f32 algorithm": ("H100", 4, F32, (BLOCKS,), F32, "F32_F32_F32", "reference", 0),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_within_its_roundings(run_as, name):
    device, rows, lhs, rhs, dtype, precision, spelling, roundings = PRODUCTS[name]
    x, w = make(0, (rows, 256), lhs), make(1, (200, 256), rhs)

    def product(x, w, dtype=dtype):
        return fp8.dot(x, w.T, precision=precision, preferred_element_type=dtype)

    result, used = run_as(device, product, x, w)
    assert (used, result.dtype) == (spelling, dtype)
    exact, _ = run_as("CPU", functools.partial(product, dtype=F32), x, w)
    check(result, exact, magnitude(x) @ magnitude(w).T, 256, roundings)


def test_f32_activations_keep_16_bits_beside_a_dequantized_weight(run_as):
    x = np.zeros((300, 256), F32)
    x[:, 0] = [*normal(0, 297), np.inf, np.nan, np.finfo(F32).max]
    w = fp8.Fp8Array(np.ones((256, 200), E4M3FN), np.ones((2, 2), F32), BLOCKS)
    result, used = run_as("H100", fp8.dot, x, w)
    assert used == "dequantized"
    assert_within(result[:-1, 0], x[:-1, 0], 2.0**-15 * np.abs(x[:-1, 0]))
    assert not np.isnan(result[-1, 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "formula", "sizes", "lhs", "rhs", "spelling"),
    [
        ("H100", "bmk,bkn->bmn", {"m": 2}, ((1, 1, 32),), ((1, 32, 8),), "partial_sums"),
        ("H100", "kmb,nbk->bmn", {"m": 2}, ((None, 1, 2),), ((3, 1, 32),), "partial_sums"),
        ("H100", "mjk,jkn->mn", {"m": 2}, BF16, ((1, None, 1),), "partial_sums"),
        ("H100", "nkj,bmjk->nbm", {"m": 2}, ((4, 64, 2),), BF16, "partial_sums"),
        ("H100", "k,kn->n", {}, BF16, ((32, 1),), "partial_sums"),
        ("A100", "jk,njk->n", {}, ((None, None),), ((1, None, None),), "partial_sums"),
        ("TPU", "bmk,bkn->bmn", {}, ((1, 1, 4),), ((1, 4, 8),), "dequantized"),
        ("H100", "bmk,bkn->bmn", {}, ((1, 1, None),), ((1, None, 1),), "scaled_after"),
        ("B200", "bmk,bkn->bmn", {}, mx(1, 1, 32), mx(1, 64, 2), "scaled_dot"),
        ("B200", "bmjk,jkn->bmn", {}, mx(1, 1, 1, 32), mx(1, 32, 1), "scaled_dot"),
        ("H100", "mk,kn->mn", {"m": 0}, (TILES,), (BLOCKS,), "reference"),
    ],
)
def test_any_axes(run_as, device, formula, sizes, lhs, rhs, spelling):
    sizes = {"b": 3, "j": 4, "k": 128, "m": 48, "n": 130, **sizes}
    shapes = [tuple(sizes[a] for a in axes) for axes in formula.split("->")[0].split(",")]
    x, w = make(0, shapes[0], lhs), make(1, shapes[1], rhs)
    product = functools.partial(fp8.einsum, formula, preferred_element_type=F32)
    result, used = run_as(device, product, x, w)
    assert used == spelling
    size = np.einsum(formula, magnitude(x), magnitude(w))
    check(result, run_as("CPU", product, x, w)[0], size, 512, 2 * (spelling == "dequantized"))


def test_steps_run_in_bf16_only_as_far_as_they_were_written_so(run_as):
    x, w = (fp8.Fp8Array(np.ones((40, 64), E4M3FN), 1.0, None, BF16) for _ in range(2))
    fine = np.float32(2.0**-10)

    def layer(x, w, bias):
        return jax.nn.relu(x @ w.T + bias).astype(F32) + fine

    result, used = run_as("H100", fp8.rewrite(layer, strict=True), x, w, np.full(40, 2, BF16))
    assert used == "scaled_after" and (result == 66 + fine).all()


def test_high_does_not_multiply_the_scales_together(run_as):
    """Their product is below f32's range, and the result is within it."""
    x = fp8.Fp8Array(np.full((40, 64), 256, E4M3FN), np.float32(2.0**-70))
    product = functools.partial(fp8.dot, precision="high", preferred_element_type=F32)
    result, used = run_as("H100", lambda x, w: product(x, w.T), x, x)
    assert used == "scaled_after" and (f64(result) == 2.0**-118).all()


def test_high_does_not_round_the_scale_of_a_side(run_as):
    x = np.zeros((40, 64), E4M3FN)
    # 7 times this rounds to 7.03125 in bf16, and to 7 if the scale is rounded first.
    side = fp8.Fp8Array(np.full((40, 40), 7, E4M3FN), np.float32(1 + 2.0**-8), None, BF16)

    def layer(x, side):
        return jnp.dot(x, x.T, precision="high", preferred_element_type=BF16) + side

    result, used = run_as("H100", fp8.rewrite(layer, strict=True), x, side)
    assert used == "scaled_after" and (result == 7.03125).all()


def test_a_product_written_in_fp8_is_rounded_once(run_as):
    """Its sum is just above 17, a tie in e4m3fn, to which bf16 would round it."""
    x, w = np.zeros((40, 64), E4M3FN), np.ones((64, 40), E4M3FN)
    x[:, :3] = [16, 1, 2.0**-6]
    result, used = run_as("H100", fp8.rewrite(lambda x, w: (x @ w).astype(BF16)), x, w)
    assert used == "scaled_after" and (result == 18).all()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_a_gradients_products(run_as, recipe):
    x, w, cotangent = (np.abs(normal(i, (256, 256))) for i in range(3))

    def gradients(x, w):
        return jax.vjp(functools.partial(fp8.dot, recipe=recipe), x, w)[1](cotangent)

    results, used = run_as("B200", gradients, x, w)
    assert "reference" not in used
    for result, exact in zip(results, run_as("CPU", gradients, x, w)[0], strict=True):
        # No term is negative, so the result is also the sum of their magnitudes.
        check(result, exact, f64(exact), 256, 2 * (recipe == "blockwise"))


def steps_apart(a, b):
    def place(codes):
        return np.where(bits(codes) & 0x80, -1, 1) * (bits(codes) & 0x7F).astype(int)

    nan = np.isnan(f64(b))
    np.testing.assert_array_equal(np.isnan(f64(a)), nan)
    return np.abs(place(a) - place(b))[~nan].max()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_quantize_is_within_one_step(run_as, dtype):
    x = all_codes(BF16).reshape(512, 128)
    # A GPU keeps subnormals, and XLA's CPU backend does not.
    x = np.where(np.abs(f64(x)) < 2.0**-126, 0, x).astype(BF16)

    def conversions(x):
        return [
            fp8.quantize(x, dtype, block=(1, 48)),
            fp8.quantize(x, dtype, block=(3, None), scale_dtype=E8M0),
            fp8.quantize(x, dtype, scale=0.3),
        ]

    for ours, exact in zip(*(run_as(d, conversions, x)[0] for d in ("H100", "CPU")), strict=True):
        np.testing.assert_array_equal(f64(ours.scale), f64(exact.scale))
        assert steps_apart(ours.data, exact.data) <= 1


def test_a_handwritten_quantization_still_clips_infinities(run_as):
    def handwritten(x, scale):
        return jnp.clip(x / scale, -448, 448).astype(E4M3FN)

    x = np.float32([np.inf, -np.inf, np.nan, 3, 1e30])
    codes, _ = run_as("H100", fp8.rewrite(handwritten), x, np.float32(2))
    np.testing.assert_array_equal(f64(codes), [448, -448, np.nan, 1.5, 448])


def test_dequantize_and_reductions_are_exact(run_as):
    def everything(q):
        return q.dequantize(), fp8.max(q.data, 0), fp8.absmax(q), fp8.sum(q.data, 1)

    q = random_fp8(0, (40, 50), (8, 16))
    for ours, exact in zip(*(run_as(d, everything, q)[0] for d in ("H100", "CPU")), strict=True):
        np.testing.assert_array_equal(bits(ours), bits(exact))
