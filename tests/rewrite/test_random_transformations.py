"""Random programs under random transformations and meshes, on operands stored in any order.

The oracle is the same program, not rewritten, on dequantized arrays.
"""

import contextlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from numpy.testing import assert_allclose

import jax_fp8 as fp8
from tests.support import BF16, E8M0, F32, FP8, dequantized, f64, lying, run_on_kernels
from tests.support.chains import Chain
from tests.support.wrappers import custom_jvp, custom_vjp

# Raise it to search further.
SEEDS = int(os.environ.get("JAX_FP8_TEST_SEEDS", "120"))
SHAPE = (4, 12, 8)
SPECS = [P(), P("x"), P(None, "x"), P(None, None, "y"), P("y", "x"), P(None, ("x", "y"))]


def if_allowed(step, x):
    """An explicit mesh refuses some steps, by the types alone and so to both programs alike."""
    try:
        return step(x)
    except Exception:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            raise
        return x


def program(seed):
    """A function of a vector and a weight of any shape, which gives a vector like the first."""

    def function(x, w):
        chain = Chain(seed, jnp, F32)
        for _ in range(chain.rng.integers(4)):
            w = if_allowed(chain.move, w)
        axis = int(chain.rng.integers(w.ndim))
        rows = jnp.resize(x, (2, w.shape[axis])) * chain.factor((2, w.shape[axis]))
        whole = P(*[None] * w.ndim) if jax.sharding.get_abstract_mesh().explicit_axes else None
        y = lax.dot_general(rows, w, (((1,), (axis,)), ((), ())), out_sharding=whole)
        for _ in range(chain.rng.integers(4)):
            y = chain.step(y)
        return jnp.resize(y, x.shape) / 16 + y.sum() / y.size

    return function


def stacked(w, axis=0):
    return (fp8 if isinstance(w, fp8.Fp8Array) else jnp).stack([w, w[:, ::-1]], axis)


def over_shards(f):
    """Each device runs `f` on its own part of the weight."""

    def mapped(x, w):
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty or mesh.manual_axes or w.shape != SHAPE:
            return f(x, w)
        spec = P(None, "x", "y")
        specs = fp8.shardings(w, spec)
        w = jax.reshard(w, specs) if mesh.explicit_axes else w

        def body(x, w):
            return lax.psum(f(lax.pcast(x, ("x", "y"), to="varying"), w), ("x", "y"))

        return jax.shard_map(body, in_specs=(P(), specs), out_specs=P())(x, w)

    return mapped


# Each takes and gives a function of (x, w), and works on either side of `rewrite`.
TRANSFORMATIONS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "loop": lambda f: lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0],
    "cond": lambda f: lambda x, w: lax.cond(jnp.ones(2).sum() > 0, f, lambda x, w: x, x, w),
    "vmap x": lambda f: lambda x, w: jax.vmap(f, (1, None))(jnp.stack([x, 2 * x], 1), w).sum(0),
    "vmap w": lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, stacked(w)).sum(0),
    "scan w": lambda f: lambda x, w: lax.map(lambda w: f(x, w), stacked(w)).sum(0),
    "transposed": lambda f: lambda x, w: f(x, w.transpose(2, 0, 1)),
    "grad": lambda f: lambda x, w: jax.grad(lambda x: (f(x, w) ** 2).sum())(x),
    "jvp": lambda f: lambda x, w: sum(jax.jvp(lambda x: f(x, w), (x,), (x + 1,))),
    "custom_jvp": custom_jvp,
    "custom_vjp": custom_vjp,
    "shard_map": over_shards,
}


def random_offset(rng):
    shape = [size if rng.integers(3) == 0 else 1 for size in SHAPE]
    return rng.integers(-3, 4, shape).astype([F32, BF16][rng.integers(2)])


def random_weight(rng, has_offset):
    block = tuple(rng.choice([None, 1, 2, 3, 5], 3).tolist())
    grid = [1 if b is None else -(-n // b) for n, b in zip(SHAPE, block, strict=True)]
    scale = np.exp2(rng.integers(-2, 2, grid)).astype([F32, BF16, E8M0][rng.integers(3)])
    data = rng.integers(-2, 3, SHAPE).astype(FP8[rng.integers(len(FP8))])
    w = fp8.Fp8Array(data, scale, block, offset=random_offset(rng) if has_offset else None)
    return lying(w, rng.permutation(3)[: rng.integers(3)].tolist())


def fit_for_shards(w):
    """With smaller blocks, as docs/arrays.md asks, where `shard_map` would refuse its cuts."""
    sizes = {axis: w.block[axis] for axis in (1, 2)}
    cut = [axis for axis, size in sizes.items() if size and SHAPE[axis] // 2 % size]
    if len(cut) == 2 or None in w.block:
        for axis in cut:
            w = fp8.concatenate(fp8.split(w, 2, axis), axis)
    return w


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("seed", [*range(SEEDS), 181, 632])
def test_random_transformations(seed):
    rng = np.random.default_rng([seed, 2])
    names = rng.choice(list(TRANSFORMATIONS), rng.integers(1, 4)).tolist()
    if "custom_vjp" in names:
        # JAX has no forward mode for it.
        names = ["grad" if name == "jvp" else name for name in names]
    position, kind = rng.integers(len(names) + 1), rng.choice(["none", "Auto", "Explicit"])
    x, w = rng.integers(-2, 3, 6).astype(F32), random_weight(rng, has_offset=seed % 3 == 0)
    if "shard_map" in names[position:] and kind != "none":
        w = fit_for_shards(w)

    def transformed(rewrite):
        function = program(seed)
        steps = [TRANSFORMATIONS[name] for name in names]
        for step in (*steps[:position], rewrite, *steps[position:]):
            function = step(function)
        return jax.jit(function)

    with contextlib.ExitStack() as stack:
        wide = dequantized(w)
        if kind != "none":
            mesh = jax.make_mesh((2, 2), ("x", "y"), (getattr(AxisType, kind),) * 2)
            stack.enter_context(jax.set_mesh(mesh))
            # JAX itself cannot reverse an axis that is explicitly sharded.
            reverses = kind == "Explicit" and {"vmap w", "scan w"} & set(names)
            spec = [s for s in SPECS if not (reverses and any(s[1:2]))]
            spec = spec[rng.integers(len(spec))]
            x, wide = jax.device_put(x, P()), jax.device_put(wide, spec)
            w = jax.device_put(w, fp8.shardings(w, spec))
        expected = f64(transformed(lambda f: f)(x, wide))
        function = transformed(fp8.rewrite)
        # A custom rule's gradient can be had without any product.
        is_shortcut = "grad" in names and {"custom_jvp", "custom_vjp"} & set(names)
        # Around an offset there is no exact zero, so padding with zeros widens the weight.
        is_widened = w.offset is not None and " pad[" in str(jax.make_jaxpr(function)(x, w))
        actual = function(x, w) if is_shortcut or is_widened else run_on_kernels(function, x, w)
    tolerance = 1e-5 * np.abs(expected).max()
    assert_allclose(f64(actual), expected, rtol=0, atol=tolerance, err_msg=str((names, kind)))
