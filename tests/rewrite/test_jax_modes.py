"""JAX's flags, debugging modes and ways of saving a program."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import serialize_executable
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from tests.support import (
    BF16,
    E4M3FN,
    F32,
    assert_product,
    calls,
    compiled,
    f64,
    lying,
    normal,
    random_fp8,
    run_on_kernels,
    run_python,
)
from tests.support.meshes import OUR_TARGETS
from tests.support.optional import import_or_skip
from tests.support.wrappers import custom_jvp, custom_vjp, layer

X, W = normal(0, (4, 24)), lying(random_fp8(1, (24, 24), (None, 1)), 0)


@contextlib.contextmanager
def flag(name, value=True):
    if name not in jax.config.values:
        pytest.skip(f"this JAX has no {name}")
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


HIJAX = {"jax_remat3": jax.checkpoint, "jax_custom_vjp3": custom_vjp, "jax_custom_jvp3": custom_jvp}


@pytest.mark.parametrize("name", HIJAX)
def test_hijax_calls_are_entered(name):
    with flag(name):

        def loss(x, w):
            return HIJAX[name](layer)(layer(x, w), w).sum()

        rewritten, wide = fp8.rewrite(loss, strict=True), W.dequantize()
        assert [dot.fused for dot in fp8.explain(loss)(X, W).dots] == [True, True]
        assert calls(rewritten, X, W) == 2
        for gradient in jax.grad(rewritten), fp8.rewrite(jax.grad(loss)):
            assert_allclose(run_on_kernels(gradient, X, W), jax.grad(loss)(X, wide), atol=1e-4)
        with pytest.raises(fp8.RewriteError, match="`sub`"):
            fp8.rewrite(HIJAX[name](lambda x, w: x @ (w - 1)), strict=True)(X, W)


def products_in(function, *args):
    """Folded or fused."""
    return len(re.findall(r"fp8_(?:dot|gemm)\[", str(jax.make_jaxpr(function)(*args))))


@pytest.mark.parametrize("remat3", [False, True])
def test_remat_still_recomputes(remat3):
    with flag("jax_remat3", remat3):
        block = fp8.rewrite(jax.checkpoint(lambda x, w: jnp.sin(jnp.sin(x @ w) @ w).sum()))
        assert products_in(jax.value_and_grad(block), X, W) == 6


@pytest.mark.parametrize("dot", [jnp.matmul, fp8.matmul])
@pytest.mark.parametrize("batched", [False, True])
def test_remat_policies_know_a_folded_dot(dot, batched):
    x, w = (jnp.stack([X, X]), fp8.stack([W, W])) if batched else (X, W)

    def products(policy):
        block = jax.checkpoint(lambda x, w: jnp.sin(dot(x, w)).sum(), policy=policy)
        step = jax.value_and_grad(fp8.rewrite(block))
        assert " dot(" not in compiled(step, x, w)
        return products_in(step, x, w)

    policies = jax.checkpoint_policies
    assert (products(policies.dots_saveable), products(None)) == (2, 3)
    assert products(policies.dots_with_no_batch_dims_saveable) == 2 + batched


def test_a_remat_policy_sees_the_batch_axis_that_vmap_adds():
    policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    block = fp8.rewrite(jax.checkpoint(lambda x, w: jnp.sin(x @ w).sum(), policy=policy))
    step = jax.value_and_grad(lambda x, w: jax.vmap(block)(x, w).sum())
    assert products_in(step, jnp.stack([X, X]), fp8.stack([W, W])) == 3


def test_a_closed_over_array_that_lax_refuses():
    with pytest.raises((TypeError, ValueError), match="closes over, pass it as an argument"):
        fp8.rewrite(lambda x: lax.dot(x, W))(X)


@pytest.mark.parametrize("mode", ["nan", "inf"])
@pytest.mark.parametrize("outside", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("product", [fp8.dot, fp8.rewrite(jnp.dot)], ids=["dot", "rewrite"])
def test_debugging_modes_raise_their_own_error(mode, outside, product):
    scale = np.float32(np.nan if mode == "nan" else 1e38)
    x, w = jnp.ones((2, 8)), fp8.Fp8Array(np.ones((8, 2), E4M3FN), scale)
    function = outside(lambda x, w: product(x, w))
    with jax.debug_nans(mode == "nan"), jax.debug_infs(mode == "inf"):
        assert_product(product(X, W), "mk,kn->mn", X, W)
        with pytest.raises(FloatingPointError, match=mode):
            function(x, w)


def rewrite_checking_leaks():
    with jax.checking_leaks():
        jax.jit(jax.grad(fp8.rewrite(lambda x, w: layer(x, w).sum())))(X, W)
        assert_allclose(jax.jit(fp8.rewrite(layer))(X, W), layer(X, f64(W)), atol=1e-5)
    print("no leak")


def test_no_tracer_leaks(pytestconfig):
    """In a process of its own, since each check walks the heap that earlier tests have filled."""
    program = f"import {__name__} as tests; tests.rewrite_checking_leaks()"
    assert run_python("-c", program, cwd=pytestconfig.rootpath).stdout.strip() == "no leak"


GSPMD = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_use_shardy_partitioner", False)
import jax_fp8 as fp8
mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
x = jax.device_put(np.ones((8, 8), "float32"), jax.NamedSharding(mesh, jax.P("x")))
w = fp8.Fp8Array(np.ones((8, 8), "float8_e4m3fn"), 2.0)
w = jax.device_put(w, jax.NamedSharding(mesh, jax.P()))
text = jax.jit(fp8.dot).lower(x, w).compile().as_text()
print(np.unique(jax.jit(fp8.dot)(x, w)), "jax_fp8_gemm" in text, "all-gather" in text)
"""


def test_gspmd():
    """In a process of its own, since the failure was an abort."""
    assert run_python("-c", GSPMD).stdout.strip() == "[16.] True False"


@pytest.mark.parametrize("devices", [4, 64])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_lowering_for_an_abstract_mesh(kind, devices):
    mesh = AbstractMesh((devices,), ("x",), (kind,))
    x = jax.ShapeDtypeStruct((64, 24), F32, sharding=NamedSharding(mesh, P("x")))
    w = jax.ShapeDtypeStruct((24, 8), E4M3FN, sharding=NamedSharding(mesh, P()))
    text = jax.jit(fp8.dot).trace(x, w).lower(lowering_platforms=("cpu",)).as_text()
    partitioned = "CustomSPMDPartitioning" if devices == 4 else "dot_general"
    assert ("@jax_fp8_gemm" if kind == AxisType.Explicit else partitioned) in text


def test_serializing_an_executable_for_an_auto_mesh():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    x = jax.device_put(X, NamedSharding(mesh, P("x")))
    payload = serialize_executable.serialize(jax.jit(fp8.dot).lower(x, W).compile())
    restored = serialize_executable.deserialize_and_load(*payload)
    assert_product(run_on_kernels(restored, x, W), "mk,kn->mn", X, W)


@pytest.mark.parametrize("block", [None, (4, 4), (3, 5)], ids=str)
def test_convert_on_an_explicit_mesh(block):
    q = random_fp8(0, (16, 16), block)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)):
        placed = jax.device_put(q, fp8.shardings(q, P("x", "y")))
        twin = fp8.convert(placed, jnp.float8_e4m3fnuz)
    assert twin.sharding == placed.sharding
    assert_array_equal(f64(twin), f64(q))


def exported(function, *args):
    saved = jax.export.export(jax.jit(function), disabled_checks=OUR_TARGETS)(*args).serialize()
    return jax.export.deserialize(saved).call


def test_fp8_arrays_pass_through_a_serialized_export():
    def function(x, w):
        return fp8.quantize(x @ w, block=(1, None)).T

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 24"), F32)
    assert_allclose(f64(exported(function, rows, W)(X, W)), f64(function(X, W)), rtol=1e-5)
    assert_array_equal(f64(run_on_kernels(exported(function, X, W), X, W)), f64(function(X, W)))


SQUARE = jnp.asarray(np.round(normal(2, (64, 64))))
ON_SYMBOLIC_ROWS = {
    "reshape": lambda v: v.reshape(-1, 32) @ SQUARE[:32],
    "merge": lambda v: v.T.reshape(2, -1).T @ SQUARE[:2],
    "concatenate": lambda v: jnp.concatenate([v, v]) @ SQUARE,
    "slice": lambda v: v[1:] @ SQUARE,
    "reverse": lambda v: v[::-1] @ SQUARE,
    "contract": lambda v: v.T @ v,
}


def assert_exports_with_symbolic_rows(function):
    rows, x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 64"), F32), normal(0, (140, 64))
    assert_allclose(exported(function, rows)(x), function(x), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("block", [None, (1, 32), (16, 16)], ids=str)
@pytest.mark.parametrize("name", ON_SYMBOLIC_ROWS)
def test_folding_with_symbolic_rows(name, block):
    def function(x):
        return ON_SYMBOLIC_ROWS[name](fp8.quantize(x, block=block).dequantize())

    assert_exports_with_symbolic_rows(fp8.rewrite(function, strict=True))


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
def test_a_weight_gradient_over_symbolic_rows(recipe):
    assert_exports_with_symbolic_rows(
        lambda x: jax.grad(lambda w: fp8.dot(x, w, recipe=recipe).sum())(SQUARE)
    )


def test_flax_bytes():
    serialization = import_or_skip("flax.serialization")
    params = {"w": lying(random_fp8(0, (8, 8), (4, 2), wide=BF16), 0)}
    saved = serialization.to_bytes(params)
    # What was stored says how to read it, whatever the target's blocks and order are.
    restored = serialization.from_bytes({"w": random_fp8(1, (8, 8))}, saved)
    assert jax.tree.structure(restored) == jax.tree.structure(params)
    assert_array_equal(f64(restored["w"]), f64(params["w"]))
    with pytest.raises(ValueError, match="stored tree has none"):
        serialization.from_bytes(params, serialization.to_bytes({"w": X}))


@pytest.mark.parametrize("order", ["import flax, jax_fp8", "import jax_fp8, flax"])
def test_flax_is_told_in_either_order_of_imports(order):
    import_or_skip("flax.serialization")
    code = f"{order}; print(sorted(flax.serialization.to_state_dict(jax_fp8.quantize([1.0]))))"
    assert run_python("-c", code).stdout.strip() == "['codes_e4m3fn', 'encoding', 'scales']"


def test_static_numpy_arguments():
    def first_rows(x, count, w):
        return x[:count].reshape(count, -1) @ w

    assert fp8.rewrite(lambda count: count.at[...].add(1))(np.int64(3)) == 4
    function = jax.jit(fp8.rewrite(first_rows), static_argnums=1)
    assert_product(run_on_kernels(function, X, np.int64(3), W), "mk,kn->mn", X[:3], W)


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_a_mask_as_an_index(kind):
    mask, masked = kind([True, False, True, True]), fp8.rewrite(lambda x, mask, w: x[mask] @ w)
    for function in lambda x: masked(x, mask, W), jax.jit(lambda x: masked(x, mask, W)):
        assert_product(run_on_kernels(function, X), "mk,kn->mn", X[np.asarray(mask)], W)
    with pytest.raises(jax.errors.NonConcreteBooleanIndexError):
        jax.jit(masked)(X, mask, W)


def test_a_barrier_passes_fp8_through():
    function = fp8.rewrite(lambda x, w: jnp.dot(*lax.optimization_barrier((x, w))), strict=True)
    assert_product(run_on_kernels(function, X, W), "mk,kn->mn", X, W)
    assert "optimization_barrier" in jax.jit(function).lower(X, W).as_text()
