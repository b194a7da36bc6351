"""The precision table: the attribute that reaches the call, and the arithmetic that follows."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import DotAlgorithm, Precision
from jax.lax import DotAlgorithmPreset as Preset

import jax_fp8 as fp8
from tests.support import BF16, E4M3FN, F16, F32, calls, lowered, run_on_kernels

LEVELS = [
    (None, "DEFAULT"),
    (Precision.DEFAULT, "DEFAULT"),
    (Precision.HIGH, "HIGH"),
    ((Precision.DEFAULT, Precision.HIGHEST), "HIGHEST"),
    ((Precision.HIGH, Precision.DEFAULT), "HIGH"),
]
FP8_ALGORITHMS = [
    *((each, each.name) for each in Preset if each.name.startswith("ANY_F8")),
    (DotAlgorithm(E4M3FN, E4M3FN, F32), "ANY_F8_ANY_F8_F32"),
    (DotAlgorithm(E4M3FN, E4M3FN, F32, 1, 1, 1, True), "ANY_F8_ANY_F8_F32_FAST_ACCUM"),
]
WIDE_ALGORITHMS = [
    *((p, p.name) for p in Preset if re.fullmatch(r"(T?F32|B?F16)_\1_F32(_X\d)?", p.name)),
    (DotAlgorithm(BF16, BF16, F32), "BF16_BF16_F32"),
    (DotAlgorithm(BF16, BF16, F32, 3, 3, 6), "BF16_BF16_F32_X6"),
    (DotAlgorithm(F32, F32, F32), "F32_F32_F32"),
]
FINE = 1 + 2.0**-20  # Only f32 holds this.
TWO = np.full((1, 1), 2, E4M3FN)


def stock(precision):
    return lambda a, b: lax.dot(a, b, precision=precision, preferred_element_type=F32)


def through(route, precision):
    if route == "dot":
        return functools.partial(fp8.dot, precision=precision)
    return fp8.rewrite(stock(precision), strict=True)


def weight_only(precision):
    return lambda x, codes: stock(precision)(x, codes.astype(F32))


def attributes(function, *args):
    return re.findall(r'precision = "(\w+)"', lowered(function, *args))


@pytest.mark.parametrize("route", ["dot", "rewrite"])
@pytest.mark.parametrize(("precision", "name"), LEVELS + FP8_ALGORITHMS + WIDE_ALGORITHMS, ids=str)
def test_fp8_by_fp8(route, precision, name):
    x = np.array([[256] + [0] * 127 + [0.5] * 8064], E4M3FN)
    assert attributes(through(route, precision), x, x.T) == [name]
    assert run_on_kernels(through(route, precision), x, x.T) == 67552


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("precision", "name"), LEVELS + WIDE_ALGORITHMS, ids=str)
def test_wide_by_fp8(level, rows, precision, name):
    x, w = np.full((rows, 1), FINE, F32), np.tile(TWO, 50)
    for product in through("dot", precision), fp8.rewrite(weight_only(precision), strict=True):
        assert attributes(product, x, w) == [name]
        expected = 2 if name == "BF16_BF16_F32" else 2 * FINE
        assert (run_on_kernels(product, x, w) == expected).all()


@pytest.mark.parametrize("name", ["highest", "BF16_BF16_F32"])
def test_default_matmul_precision(name):
    x = np.full((1, 1), FINE, F32)
    for product in fp8.dot, fp8.rewrite(weight_only(None)):
        assert attributes(product, x, TWO) == ["DEFAULT"]
        with jax.default_matmul_precision(name):
            assert attributes(product, x, TWO) == [name.upper()]
            assert product(x, TWO) == (2 * FINE if name == "highest" else 2)


@pytest.mark.parametrize("preset", [each for each, _ in FP8_ALGORITHMS[:4]], ids=str)
def test_an_fp8_preset_on_a_wide_operand_gets_jaxs_error(preset):
    x, product = np.ones((1, 1), F32), weight_only(preset)
    with pytest.raises(ValueError) as theirs:
        jax.jit(product)(x, TWO)
    everywhere = fp8.autocast(product, where=lambda _: True)
    for ours in fp8.rewrite(product), everywhere, through("dot", preset):
        with pytest.raises(ValueError, match=re.escape(str(theirs.value))):
            jax.jit(ours)(x, TWO)


@pytest.mark.parametrize(
    "algorithm", [Preset.F16_F16_F16, Preset.BF16_BF16_BF16, DotAlgorithm(F16, BF16, F32)], ids=str
)
def test_other_algorithms_are_left_and_reported(algorithm):
    x, product = np.ones((1, 1), F32), weight_only(algorithm)
    assert "fp8_gemm" not in str(jax.make_jaxpr(fp8.rewrite(product))(x, TWO))
    (dot,) = fp8.explain(product)(x, TWO).dots
    assert not dot.fused and "no kernel implements" in dot.reason
    with pytest.raises(fp8.RewriteError, match="no kernel implements"):
        fp8.rewrite(product, strict=True)(x, TWO)


# Quantizing by rows rounds the 1.03 to 1.
ROW, COLUMN = np.float32([[448, 1.03125]]), np.float32([[0], [448]])


@pytest.mark.parametrize(("precision", "name"), LEVELS + WIDE_ALGORITHMS, ids=str)
def test_autocast_quantizes_only_at_the_default(precision, name):
    cast = fp8.autocast(stock(precision), where=lambda _: True)
    (dot,) = fp8.explain(stock(precision), "rowwise", where=lambda _: True)(ROW, COLUMN).dots
    assert dot.fused == (name == "DEFAULT")
    if name == "DEFAULT":
        assert run_on_kernels(cast, ROW, COLUMN) == 448
    else:
        assert "precision" in dot.reason
        assert str(jax.make_jaxpr(cast)(ROW, COLUMN)).count("dot_general") == 1
    if name in ("HIGH", "HIGHEST") or precision is Preset.F32_F32_F32:
        assert cast(ROW, COLUMN) == 462


@pytest.mark.parametrize(("precision", "name"), LEVELS + FP8_ALGORITHMS, ids=str)
def test_an_explicit_dot_quantizes(precision, name):
    assert attributes(through("dot", precision), ROW, COLUMN) == [name]
    assert fp8.dot(ROW, COLUMN, precision=precision) == 448


def test_a_wide_algorithm_stops_an_explicit_dot_from_quantizing():
    product = through("dot", Preset.F32_F32_F32)
    assert product(ROW, COLUMN) == jnp.dot(ROW, COLUMN) == 462
    assert calls(product, ROW, COLUMN, target="quantize") == 0


def squares(product):
    return lambda x, w: (product(x, w) ** 2).sum()


def handwritten(x, w):
    return stock(None)(x.astype(E4M3FN), w.astype(E4M3FN))


@jax.custom_vjp
def with_own_rule(x, w):
    return handwritten(x, w)


with_own_rule.defvjp(
    lambda x, w: (handwritten(x, w), (x, w)),
    lambda saved, g: (handwritten(g, saved[1].T), handwritten(saved[0].T, g)),
)


def both_gradients(function):
    return jax.grad(function, (0, 1))


def everywhere(function):
    return fp8.autocast(function, where=lambda _: True)


@pytest.mark.parametrize(
    "step",
    [
        both_gradients(squares(fp8.dot)),
        both_gradients(everywhere(squares(jnp.dot))),
        everywhere(both_gradients(squares(jnp.dot))),
        fp8.rewrite(both_gradients(squares(with_own_rule))),
        both_gradients(fp8.rewrite(squares(with_own_rule))),
    ],
)
def test_backward_products_promote_by_default(step):
    x, w = np.ones((4, 8), F32), np.ones((8, 2), F32)
    assert attributes(step, x, w) == ["DEFAULT", "ANY_F8_ANY_F8_F32", "ANY_F8_ANY_F8_F32"]
