"""Four CPU devices: the right values, with no operand gathered."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from tests import support
from tests.support import (
    BF16,
    E4M3FN,
    F32,
    A,
    B,
    assert_product,
    bits,
    compiled,
    dq,
    f64,
    normal,
    random_fp8,
    run_on_kernels,
)
from tests.support.meshes import OUR_TARGETS, collectives, put


def result_on(mesh, *spec):
    """Explicit meshes want to be told where a product over a sharded axis goes."""
    return {"out_sharding": P(*spec)} if mesh.explicit_axes else {}


BLOCKS = {"one": (None, None), "rows": ((1, None), (None, 1)), "tiles": ((1, 8), (8, 4))}


@pytest.mark.parametrize("scales", BLOCKS)
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        ("x", None, None),
        (None, None, ("x", "y")),
        ("x", None, "y"),
        ("x", "y", None),
        (None, ("x", "y"), None),
    ],
    ids=str,
)
def test_products(mesh, scales, m, k, n):
    x, w = random_fp8(0, (16, 32), BLOCKS[scales][0]), random_fp8(1, (32, 48), BLOCKS[scales][1])
    product = jax.jit(functools.partial(fp8.dot, **result_on(mesh, m, n)))
    args = put(x, m, k), put(w, k, n)
    result = run_on_kernels(product, *args)
    assert_product(result, "mk,kn->mn", x, w)
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, P(m, n)), 2)
    assert collectives(product, *args) == ({"all-reduce": 1} if k else {})


def test_batch_axes_and_prepacked_weights(mesh):
    x, w = normal(0, (4, 6, 16)), random_fp8(1, (4, 16, 8), (1, None, 1))
    args = put(x, "x"), put(fp8.prepack(w, 1), "x", None, "y")
    for function in fp8.matmul, jax.vmap(fp8.dot), fp8.rewrite(jnp.matmul, strict=True):
        assert_product(function(*args), "bmk,bkn->bmn", x, w)
        assert not collectives(function, *args)


def test_a_mesh_that_is_not_in_context():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    x, w = normal(0, (16, 8)), random_fp8(1, (8, 8))
    rows = jax.device_put(x, NamedSharding(mesh, P("x")))
    assert_product(fp8.dot(rows, w), "mk,kn->mn", x, w)
    assert not collectives(fp8.dot, rows, w)


def test_the_bias_is_added_once(mesh):
    @fp8.rewrite
    def layer(a, b, bias):
        y = jnp.dot(dq(a, 0.5), dq(b, 4.0), **result_on(mesh)) + bias
        return y, jnp.abs(y).max()

    args = put(A.astype(E4M3FN), None, "x"), put(B.astype(E4M3FN), "x"), np.float32([8, 16])
    y, largest = layer(*args)
    assert_array_equal(y, support.P + args[2])
    assert largest == 35
    assert collectives(layer, *args) == {"all-reduce": 1}


def test_an_epilogue_runs_on_each_shard(mesh):
    def layer(x, w, bias, residual):
        y = jax.nn.gelu(x @ w + bias) + residual
        return y, jnp.abs(y).max()

    x, w = normal(0, (8, 16)), random_fp8(1, (16, 12), (None, 1))
    bias, residual = normal(2, (12,)), normal(3, (8, 12))
    args = put(x, "x"), put(w, None, "y"), put(bias, "y"), put(residual, "x", "y")
    rewritten = fp8.rewrite(layer, strict=True)
    for actual, expected in zip(rewritten(*args), layer(x, f64(w), bias, residual), strict=True):
        assert_allclose(actual, expected, atol=1e-4)
    assert collectives(rewritten, *args) == {"all-reduce": 1}
    assert " tanh(" not in compiled(rewritten, *args)


def test_a_shard_cuts_a_block(mesh):
    x = put(fp8.Fp8Array(np.ones((1, 384), E4M3FN), np.float32([[1, 2, 4]]), (1, 128)), None, "x")
    w = put(np.ones((384, 1), E4M3FN), "x")
    product = functools.partial(fp8.dot, **result_on(mesh))
    assert product(x, w).item() == 896
    assert collectives(product, x, w) == {"all-reduce": 1}
    assert fp8.sum(x) == 896
    assert_array_equal(x.dequantize(), f64(x))
    assert_array_equal(fp8.max(x, 0), f64(x)[0])


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("name", ["max", "min", "absmax", "sum"])
def test_reductions_keep_nan_across_devices(mesh, name, axis):
    reduce = functools.partial(getattr(fp8, name), axis=axis)
    for position in (0, 0), (7, 11):
        x = np.round(normal(0, (8, 12)) * 4).astype(E4M3FN)
        x[position] = np.nan
        plain = np.abs(f64(x)).max(axis) if name == "absmax" else getattr(np, name)(f64(x), axis)
        assert_array_equal(f64(run_on_kernels(reduce, put(x, "x", "y"))), plain)
    assert set(collectives(reduce, put(x, "x", "y"))) == {"all-reduce"}


@pytest.mark.parametrize("block", [None, (1, None), (None, 1), (4, 8), (3, 32)], ids=str)
@pytest.mark.parametrize("wide", [BF16, F32], ids=str)
def test_quantization_has_one_devices_bits(mesh, block, wide):
    x, quantize = normal(0, (16, 48), wide), functools.partial(fp8.quantize, block=block)
    split, whole = quantize(put(x, "x", "y")), quantize(x)
    assert_array_equal(bits(split.data), bits(whole.data))
    assert_array_equal(split.scale, whole.scale)
    assert split.data.sharding.is_equivalent_to(NamedSharding(mesh, P("x", "y")), 2)
    expected = {"all-reduce"}
    if block == (4, 8):
        # An auto mesh does not know that the 4 by 6 scale lies like the data, and replicates it.
        expected = set() if mesh.explicit_axes else {"all-gather"}
        gathered = re.findall(r"= (\w+\[.*?\])\S* all-gather", compiled(quantize, put(x, "x", "y")))
        assert set(gathered) <= {"f32[4,6]", "f32[2,6]", "f32[4,3]"}
    assert set(collectives(quantize, put(x, "x", "y"))) == expected


@pytest.mark.parametrize("through", ["dot", "rewrite inside", "rewrite outside"])
def test_shard_map(mesh, through):
    x, w = normal(0, (8, 32)), random_fp8(1, (32, 12), (8, 1))
    local = {"dot": fp8.dot, "rewrite inside": fp8.rewrite(jnp.dot)}.get(through, jnp.dot)
    product = jax.shard_map(
        lambda x, w: lax.psum(local(x, w), "y"), in_specs=(P("x", "y"), P("y")), out_specs=P("x")
    )
    if through == "rewrite outside":
        product = fp8.rewrite(product, strict=True)
    args = put(x, "x", "y"), put(w, "y")
    assert_product(run_on_kernels(jax.jit(product), *args), "mk,kn->mn", x, w)
    assert collectives(product, *args) == {"all-reduce": 1}
    gradient = jax.jit(jax.grad(lambda x, w: product(x, w).sum()))
    assert_product(run_on_kernels(gradient, *args), "mn,kn->mk", np.ones((8, 12)), w)


def test_quantizing_and_reducing_inside_shard_map(mesh):
    @jax.shard_map(in_specs=P("x"), out_specs=P("x"))
    def row_maxima(x):
        return fp8.max(fp8.quantize(x, block=(1, None)), 1)

    x = normal(0, (8, 32))
    assert_allclose(jax.jit(row_maxima)(put(x, "x")), f64(fp8.quantize(x, block=(1, None))).max(1))


def test_a_partly_manual_mesh(mesh):
    x, w = normal(0, (8, 32)), random_fp8(1, (32, 12), (None, 1))
    product = jax.shard_map(fp8.dot, in_specs=(P("x"), P()), out_specs=P("x"), axis_names={"x"})
    assert_product(jax.jit(product)(put(x, "x"), put(w, None, "y")), "mk,kn->mn", x, w)


def test_experts_under_shard_map(mesh):
    x, w, sizes = (
        normal(0, (12, 16)),
        random_fp8(1, (4, 16, 8), (1, None, 1)),
        np.int32([2, 4, 6, 0]),
    )
    experts = jax.shard_map(fp8.ragged_dot, in_specs=P("x"), out_specs=P("x"))
    args = put(x, "x"), put(w, "x"), put(sizes, "x")
    rows = f64(w)[np.repeat(range(4), sizes)]
    assert_product(run_on_kernels(jax.jit(experts), *args), "mk,mkn->mn", x, rows)
    assert not collectives(experts, *args)


def test_jit_with_shardings_and_constraints_inside_rewrite():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    columns = NamedSharding(mesh, P(None, "x"))

    @functools.partial(jax.jit, in_shardings=(None, columns), out_shardings=columns)
    def layer(x, w):
        return x @ lax.with_sharding_constraint(w, columns)

    x, w = normal(0, (4, 8)), fp8.prepack(random_fp8(1, (8, 16), (None, 1)), 0)
    result = run_on_kernels(jax.jit(fp8.rewrite(layer, strict=True)), x, w)
    assert_product(result, "mk,kn->mn", x, w)
    assert result.sharding.is_equivalent_to(columns, 2)


# The specs of the batch, and of an MLP's two weights.
LAYOUTS = {
    "data parallel": ((("x", "y"),), (), ()),
    "FSDP": ((("x", "y"),), (("x", "y"),), (None, ("x", "y"))),
    "tensor parallel": (("x",), (None, "y"), ("y",)),
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_step_matches_one_device(mesh, layout, recipe):
    rows, *specs = LAYOUTS[layout]

    def step(weights, x, cast, rows):
        def loss(weights):
            hidden = jnp.dot(
                x, weights[0], **result_on(mesh, *rows[:1], *specs[1][:1] * bool(rows))
            )
            return jnp.dot(jax.nn.relu(hidden), weights[1], **result_on(mesh, *rows)).sum()

        return jax.value_and_grad(cast(loss))(weights)

    # Sums of these are nearly exact, so their order seldom moves a value to another FP8 step.
    rng = np.random.default_rng(0)
    x, *weights = (
        rng.choice(np.float32([-2, -1, 1, 2]), s) for s in ((32, 16), (16, 64), (64, 16))
    )
    cast = functools.partial(fp8.autocast, recipe=recipe, where=lambda _: True)
    args = [put(w, *spec) for w, spec in zip(weights, specs, strict=True)], put(x, *rows)
    split = jax.jit(functools.partial(step, cast=cast, rows=rows))
    results, whole = run_on_kernels(split, *args), step(weights, x, cast, ())
    for actual, expected in zip(*map(jax.tree.leaves, (results, whole)), strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-3)
    assert " dot(" not in compiled(split, *args)
    stock = compiled(functools.partial(step, cast=lambda f: f, rows=rows), *args)
    if "all-gather" not in stock:
        assert set(collectives(split, *args)) == {"all-reduce"}


def test_export_on_one_device():
    x, w = normal(0, (4, 8)), random_fp8(1, (8, 8))
    function = jax.jit(lambda x: fp8.rewrite(jnp.dot)(x, w))
    with pytest.raises(ValueError, match="jax_fp8_gemm"):
        jax.export.export(function)(x)
    exported = jax.export.export(function, disabled_checks=OUR_TARGETS)(x)
    restored = jax.export.deserialize(exported.serialize())
    assert_product(run_on_kernels(restored.call, x), "mk,kn->mn", x, w)


def test_export_on_a_mesh(mesh):
    x, codes = normal(0, (4, 8)), normal(1, (8, 8), E4M3FN)
    args = put(x, "x"), put(codes, None, "y")
    exported = jax.export.export(jax.jit(fp8.dot), disabled_checks=OUR_TARGETS)(*args)
    assert_product(exported.call(*args), "mk,kn->mn", x, codes)


def test_export_with_symbolic_rows():
    x, w = normal(0, (5, 8)), random_fp8(1, (8, 8))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 8"), F32)
    exported = jax.export.export(jax.jit(lambda x: fp8.dot(x, w)), disabled_checks=OUR_TARGETS)(
        rows
    )
    assert_product(exported.call(x), "mk,kn->mn", x, w)


def test_rewriting_with_symbolic_rows():
    x, w, head = normal(0, (5, 8)), random_fp8(1, (8, 8)), normal(2, (4, 3))

    def model(x, w):
        return (x @ w).reshape(-1, 2, 4) @ head

    def export(function):
        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 8"), F32)
        return jax.export.export(jax.jit(lambda x: function(x, w)))(rows)

    assert_allclose(export(fp8.rewrite(model)).call(x), model(x, w.dequantize()), atol=1e-5)
    with pytest.raises(fp8.RewriteError, match="symbolic shape; pass where="):
        export(fp8.autocast(model))


SPLIT_BY_A_STEP = {
    "scale": lambda x, w, s: x @ dq(w, s),
    "reshard": lambda x, w, s: x @ jax.reshard(dq(w, s), P()),
    "concatenate": lambda x, w, s: (
        x @ jnp.concatenate([dq(w, s), jax.reshard(dq(w, 0.5), P(None, "y"))])[4:12]
    ),
    "auto_axes": lambda x, w, s: jax.sharding.auto_axes(jnp.dot, out_sharding=P("x"))(x, dq(w, s)),
}


@pytest.mark.parametrize("mesh", [AxisType.Explicit], indirect=True)
@pytest.mark.parametrize("name", SPLIT_BY_A_STEP)
def test_folded_steps_keep_their_explicit_sharding(mesh, name):
    function = SPLIT_BY_A_STEP[name]
    args = put(normal(0, (4, 8))), put(normal(1, (8, 8), E4M3FN)), put(normal(2, (8,)), "y")
    actual = run_on_kernels(jax.jit(fp8.rewrite(function, strict=True)), *args)
    expected = jax.jit(function)(*args)
    assert jax.typeof(actual) == jax.typeof(expected)
    assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("mesh", [AxisType.Explicit], indirect=True)
def test_an_unreduced_product_is_left_to_xla(mesh):
    def product(dot, x, w):
        return jax.reshard(dot(x, dq(w, 0.5), out_sharding=P(unreduced={"x"})), P())

    args = put(normal(0, (4, 8)), None, "x"), put(normal(1, (8, 8), E4M3FN), "x")
    written = functools.partial(product, jnp.dot)
    assert_array_equal(jax.jit(fp8.rewrite(written))(*args), jax.jit(written)(*args))
    assert "`unreduced`" in fp8.explain(written)(*args).dots[0].reason
    with pytest.raises(NotImplementedError, match="`unreduced`"):
        jax.jit(functools.partial(product, fp8.dot))(*args)
