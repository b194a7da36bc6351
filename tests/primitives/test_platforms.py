"""Lowering for platforms that have no kernels of ours, and the plain-JAX path that they run."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jax_fp8 as fp8
from tests.support import BF16, F32, FP8, f64, launches, normal, random_fp8

SCALES = {
    "scalar": (None, None),
    "rows and columns": ((1, None), (None, 1)),
    "blocks": ((1, 8), (8, 8)),
}


def lowered_for(platform, function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def layer(x, w):
    return jax.nn.gelu(jnp.dot(x, w, precision="highest") + 1)


def operands(scales, dtype=FP8[0]):
    return [random_fp8(i, (16, 16), block, dtype) for i, block in enumerate(SCALES[scales])]


@pytest.mark.parametrize("platform", ["rocm", "tpu"])
@pytest.mark.parametrize("dtype", FP8, ids=str)
@pytest.mark.parametrize("scales", ["scalar", "rows and columns"])
def test_the_dot_stays_in_fp8(platform, dtype, scales):
    text = lowered_for(platform, fp8.rewrite(layer, strict=True), *operands(scales, dtype))
    (dot,) = re.findall(r"stablehlo\.dot_general.*", text)
    assert dot.count(f"x{dtype.name.replace('float8_', 'f8')}>".upper().replace("XF", "xf")) == 2
    assert "precision = [HIGHEST, HIGHEST]" in dot
    assert "custom_call" not in text


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
@pytest.mark.parametrize("rows", [4, 512, "rows"])
def test_block_scales_need_no_f32_dot(platform, rows):
    """Exported, so that nothing is known of the device, and the rows can be symbolic."""
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, 256"), BF16)
    w = random_fp8(0, (256, 256), (128, 128), wide=BF16)
    experts = random_fp8(1, (2, 256, 8), (1, None, 1), wide=BF16)

    def products(x):
        grouped = fp8.ragged_dot(x, experts, jnp.array([1, 2]))
        return fp8.dot(x, w), grouped, fp8.quantize(x, block=(1, None)).data

    text = jax.export.export(jax.jit(products), platforms=[platform])(x).mlir_module()
    dots = re.findall(r"(?:dot_general|ragged_dot\"?)[ (]%.*: \((.*)\) ->", text)
    assert len(dots) >= 2 and all(operands.count("xbf16>") == 2 for operands in dots)


@pytest.mark.parametrize("platform", ["rocm", "tpu"])
def test_nothing_calls_our_targets(platform):
    def everything(x, w, experts):
        q = fp8.quantize(x, block=(1, 8))
        grouped = fp8.ragged_dot(x, experts, jnp.array([10, 6]))
        gradient = jax.grad(lambda x: fp8.dot(x, w, recipe="mxfp8").sum())(x)
        return fp8.dot(q, w), fp8.max(q), fp8.sum(q.data), q.dequantize(), grouped, gradient

    args = normal(0, (16, 16)), operands("blocks")[1], random_fp8(2, (2, 16, 4), (1, None, 1))
    assert "@jax_fp8" not in lowered_for(platform, everything, *args)
    assert "@jax_fp8" in lowered_for("cpu", everything, *args)


@pytest.mark.parametrize("scales", SCALES)
def test_the_reference_agrees_with_float64(scales, monkeypatch):
    monkeypatch.setattr(fp8.ffi.Request, "kernel", lambda *_: None)
    x, w = operands(scales)
    with launches() as seen:
        result = np.asarray(jax.jit(fp8.rewrite(lambda x, w: jnp.tanh(x @ w + 1)))(x, w))
    assert not seen and result.dtype == F32
    assert_allclose(result, np.tanh(f64(x) @ f64(w) + 1), atol=2e-5)
