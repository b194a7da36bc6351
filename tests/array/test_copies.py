"""No compiled program copies or widens a weight, however it is passed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import NamedSharding
from numpy.testing import assert_allclose

import jax_fp8 as fp8
from tests.support import (
    assert_product,
    calls,
    dequantized,
    large_ops,
    normal,
    random_fp8,
    run_on_kernels,
)

K, N = 512, 256
X = normal(0, (2, K))


def assert_in_place(function, *args, size=K * N):
    assert calls(function, *args) and not large_ops(function, *args, size=size)
    assert jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes < size / 2


def weight(block=(None, 1)):
    return fp8.prepack(random_fp8(1, (K, N), block), 0)


def test_a_copy_would_be_seen():
    assert large_ops(lambda w: fp8.dot(X, w.data), weight(), size=K * N)
    assert large_ops(lambda w: w.T, weight(), size=K * N)


USES = {
    "@": lambda x, w: x @ w,
    "rewrite": fp8.rewrite(jnp.dot),
    "transposed": lambda x, w: fp8.dot(x[:, :N], w.T),
    "transposed into rewrite": lambda x, w: fp8.rewrite(jnp.dot)(x[:, :N], w.T),
    "transposed within rewrite": fp8.rewrite(lambda x, w: x[:, :N] @ w.T),
    "reshaped": fp8.rewrite(lambda x, w: jnp.einsum("mk,khd->mhd", x, w.reshape(K, 2, -1))),
    "in a loop": fp8.rewrite(lambda x, w: lax.map(lambda row: row @ w, x)),
    "gradient": jax.grad(fp8.rewrite(lambda x, w: jnp.tanh(x @ w).sum())),
    "reduced": lambda x, w: x @ w + fp8.max(w, 0),
}


@pytest.mark.parametrize("block", [(None, 1), (128, 128)], ids=str)
@pytest.mark.parametrize("use", USES)
def test_under_jit(use, block):
    assert_in_place(USES[use], X, weight(block))


@pytest.mark.parametrize("product", [fp8.dot, fp8.rewrite(jnp.dot)], ids=["dot", "rewrite"])
def test_an_array_that_is_made_of_fp8_data_under_jit(product):
    w = weight()
    assert_in_place(lambda data, scale: product(X, fp8.Fp8Array(data, scale)), w.data, w.scale)


@pytest.mark.parametrize("block", [(None, 1, None), (1, 128, 32)], ids=str)
@pytest.mark.parametrize(
    ("subscripts", "shape"), [("mhd,hnd->mn", (2, 4, 128)), ("mn,hnd->mhd", (2, N))]
)
def test_a_weight_with_heads_outermost(subscripts, shape, block):
    x, w = normal(0, shape), random_fp8(1, (4, N, 128), block)
    product = fp8.rewrite(lambda x, w: -jnp.einsum(subscripts, x, w))
    assert_in_place(product, x, w)
    assert_product(-run_on_kernels(jax.jit(product), x, w), subscripts, x, w)


def test_under_scan():
    def layers(stack, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w / 16), None), x, stack)[0]

    stack = fp8.quantize_params(layers, normal(1, (3, K, K)), X, where=lambda _: True)
    assert_in_place(fp8.rewrite(layers), stack, X, size=K * K)
    actual = run_on_kernels(jax.jit(fp8.rewrite(layers)), stack, X)
    assert_allclose(actual, layers(dequantized(stack), X), atol=1e-4)


@pytest.mark.parametrize("spec", [P("x"), P(None, "y"), P("x", "y")], ids=str)
def test_on_a_mesh(mesh, spec):
    w = weight((128, 128))
    w = jax.device_put(w, fp8.shardings(w, NamedSharding(mesh, spec)))
    x = jax.device_put(X, P(None, spec[0]))
    placed = {"out_sharding": P()} if mesh.explicit_axes else {}
    assert_in_place(lambda x, w: fp8.dot(x, w, **placed), x, w, size=K * N // 4)


def test_in_shard_map(mesh):
    @jax.shard_map(in_specs=(P(None, "x"), P("x", "y")), out_specs=P(None, "y"))
    def product(x, w):
        return lax.psum(x @ w, "x")

    args = jax.device_put((X, weight((128, 128))), (P(None, "x"), P("x", "y")))
    assert_in_place(product, *args, size=K * N // 4)


def test_a_donated_weight_comes_back_in_its_buffer():
    w = jax.tree.map(jnp.copy, weight())
    step = jax.jit(fp8.rewrite(lambda w, x: (w, x @ w)), donate_argnums=0)
    assert step.lower(w, X).compile().memory_analysis().temp_size_in_bytes < K * N / 2
    address = jax.tree.leaves(w)[0].unsafe_buffer_pointer()
    again, y = run_on_kernels(step, w, X)
    assert jax.tree.leaves(again)[0].unsafe_buffer_pointer() == address
    assert_allclose(y, X @ np.asarray(again), rtol=1e-4, atol=1e-3)
