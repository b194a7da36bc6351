"""Each usual way to write, shift, reorder or clear a cache keeps it one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from tests.support import calls, f64, normal
from tests.support.caches import SHAPE, SIZE, B, D, H, S, assert_in_place, run

ROWS = np.arange(B)
BIAS = 30 * normal(7, (H, D))


def one_hot(position):
    return jax.nn.one_hot(position, S)[:, :, None, None]


def flat(c, x, p):
    return c.reshape(-1, H, D).at[ROWS * S + p].set(x[:, 0]).reshape(SHAPE)


def by_elements(c, x, p, arange=jnp.arange):
    b, _, h, d = jnp.ix_(arange(B), p, arange(H), arange(D))
    return c.at[b, p[:, None, None, None], h, d].set(x)


def in_two_slices(c, x, p):
    c = lax.dynamic_update_slice(c, x[..., :5], (0, p[0], 0, 0))
    return lax.dynamic_update_slice(c, x[..., 5:], (0, p[0], 0, 5))


IN_PLACE = {
    "a flat slot": flat,
    "a flat slot out of range": lambda c, x, p: flat(c, x, p + S),
    "a flat slice": lambda c, x, p: lax.dynamic_update_slice_in_dim(
        c.reshape(-1, H, D), x[:, 0], S - 1 + 0 * p[0], 0
    ).reshape(SHAPE),
    "two flat slots": lambda c, x, p: (
        c.reshape(-1, H, D).at[ROWS * S + p].set(x[:, 0]).at[ROWS * S].set(x[:, 0]).reshape(SHAPE)
    ),
    "a part by flat slot": lambda c, x, p: (
        c.reshape(-1, H, D).at[ROWS * S + p, :, :4].set(x[:, 0, :, :4]).reshape(SHAPE)
    ),
    "a page and a place": lambda c, x, p: (
        c.reshape(B, 3, 8, H, D).at[ROWS, p // 8, p % 8].set(x[:, 0]).reshape(SHAPE)
    ),
    "four index arrays": by_elements,
    "four of NumPy's": lambda c, x, p: by_elements(c, x, p, np.arange),
    "a vector in two parts": lambda c, x, p: (
        c.at[ROWS, p, :, :4].set(x[:, 0, :, :4]).at[ROWS, p, :, 4:].set(x[:, 0, :, 4:])
    ),
    "a vector in two slices": in_two_slices,
    "a part out of range": lambda c, x, p: c.at[ROWS, p + S - 4, :, 3:].set(x[:, 0, :, 3:]),
}
WHOLE = {
    "where": lambda c, x, p: jnp.where(one_hot(p), x, c),
    "a blend": lambda c, x, p: c * (1 - (m := one_hot(p))) + x * m,
    "a blend of booleans": lambda c, x, p: (m := one_hot(p) > 0) * x + ~m * c,
    "a roll if full": lambda c, x, p: lax.cond(p[0] > 1, lambda: jnp.roll(c, -1, 1), lambda: c),
    "a roll by any distance": lambda c, x, p: jnp.roll(c, p[0], 1),
    "tiled": lambda c, x, p: jnp.tile(c, (3, 1, 1, 1)),
    "masked": lambda c, x, p: c * (jnp.arange(S) < p[:, None])[:, :, None, None],
    "one sequence cleared": lambda c, x, p: (p > 5).astype(c.dtype)[:, None, None, None] * c,
    "zeros": lambda c, x, p: jnp.zeros_like(c),
    "zeros if full": lambda c, x, p: lax.cond(p[0] > 1, jnp.zeros_like, lambda c: c, c),
    "beams by a product": lambda c, x, p: jnp.einsum("no,oshd->nshd", jax.nn.one_hot(p % 2, B), c),
    "a beam of none": lambda c, x, p: jnp.einsum("oshd,no->nshd", c, jax.nn.one_hot(p - 2, B)),
    "beams in a batch": lambda c, x, p: jnp.einsum(
        "bno,bohd->bnhd", jax.nn.one_hot(p[:, None] + jnp.arange(4) // 2, S), c
    ),
}
POSITIONS = np.int32([3, 8])


def arguments(has_offset):
    """The cache, new vectors and their positions. With an offset, that is far above the spread."""
    wide, new = (
        normal(i, shape) + BIAS * has_offset for i, shape in enumerate([SHAPE, (B, 1, H, D)])
    )
    cache = fp8.quantize_cache(wide, None)
    if has_offset:
        q = jnp.ones((B, 1, H, D))
        like = fp8.quantize_cache(k := jnp.asarray(wide), jax.nn.dot_product_attention, q, k, k + 0)
        cache = fp8.quantize_cache_like(wide, like)
    return cache, new, POSITIONS


@pytest.mark.parametrize("name", IN_PLACE | WHOLE)
@pytest.mark.parametrize("has_offset", [False, True])
def test_it_stays_a_cache(name, has_offset):
    function, args = (IN_PLACE | WHOLE)[name], arguments(has_offset)
    result = run(function, *args)
    expected = f64(jax.jit(function)(args[0].dequantize(), *args[1:]))
    assert jax.tree.structure(result) == jax.tree.structure(args[0])
    # Zeros lie a whole offset from it. A lost offset would cost as much everywhere.
    bound = np.where(expected == 0, 2**-5 * np.abs(BIAS).max() * has_offset, 0.2)
    assert (np.abs(f64(result) - expected) <= bound).all()
    if has_offset:
        assert_allclose(result.offset[0, 0], BIAS, atol=1)
    if name in IN_PLACE:
        assert_in_place(function, *args, size=SIZE // 2)
        assert not fp8.explain(function)(*args).copies
    elif name not in ("zeros", "tiled", "beams in a batch"):
        assert fp8.explain(function)(*args).copies
    program = jax.jit(fp8.rewrite(function)).lower(*args).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * SIZE


LOOKALIKES = {
    "a factor": lambda c, x, p: c * (one_hot(p) + 1) + x * one_hot(p),
    "two masks": lambda c, x, p: c * (1 - one_hot(p)) + x * one_hot(p + 1),
    "a mask within vectors": lambda c, x, p: jnp.where(jnp.arange(D) < 4, x, c),
    "a sum of beams": lambda c, x, p: jnp.einsum("no,oshd->nshd", jnp.tri(B), c),
    "elements reversed": lambda c, x, p: c.at[0, 1, 0, jnp.arange(D)[::-1]].set(x[0, 0, 0]),
    "a fill": lambda c, x, p: jnp.where(one_hot(p), c, -jnp.inf).max(1),
    "some channels of all": lambda c, x, p: c.at[..., :4].set(x[..., :4]),
    "zeros, and then a write": lambda c, x, p: jnp.zeros_like(c).at[:, :1].set(x),
    "after a roll": lambda c, x, p: jnp.roll(c, 1, 1) + x,
    "after any roll": lambda c, x, p: jnp.roll(c, p[0], 1) + x,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_right_and_loud(name):
    function, args = LOOKALIKES[name], arguments(False)
    expected = function(args[0].dequantize(), *args[1:])
    assert_allclose(jax.jit(fp8.rewrite(function))(*args), expected, atol=1e-6)
    assert fp8.explain(function)(*args).widenings
    with pytest.raises(fp8.RewriteError, match="widens a whole cache"):
        run(function, *args)


@pytest.mark.parametrize("name", ["a blend", "where", "a flat slot", "a vector in two parts"])
def test_quantize_cache_finds_the_keys_behind_it(name):
    def step(cache, x, p):
        keys, values = ((IN_PLACE | WHOLE)[name](each, x, p) for each in cache)
        return jax.nn.dot_product_attention(x, keys, values), (keys, values)

    empty, new = (jax.ShapeDtypeStruct(SHAPE, jnp.float32),) * 2, arguments(True)[1]
    keys, values = fp8.quantize_cache(empty, step, empty, new, POSITIONS)
    assert_allclose(keys.offset, new, atol=0.2)
    assert values.offset is None


@pytest.mark.parametrize("in_a_branch", [False, True])
def test_emptied_caches_keep_their_own_offsets(in_a_branch):
    def reset(cache, other, is_full):
        def zeros():
            return [jnp.zeros_like(cache[name]) for name in "kv"]

        def kept():
            values = jnp.roll(cache["v"], 1, 1)
            return [jnp.roll(cache["k"], 1, 1), values]

        keys, values = lax.cond(is_full, zeros, kept) if in_a_branch else zeros()
        return {"k": keys, "v": values}, jnp.zeros_like(other)

    cache = {"k": arguments(True)[0], "v": arguments(False)[0]}
    result, other = jax.jit(fp8.rewrite(reset))(cache, jnp.ones(SHAPE), True)
    assert jax.tree.structure(result) == jax.tree.structure(cache) and isinstance(other, jax.Array)
    assert_array_equal(result["k"].offset, cache["k"].offset)


@pytest.mark.parametrize("has_offset", [False, True])
def test_a_branch_under_vmap_clears_some_sequences(has_offset):
    cache = arguments(has_offset)[0]
    clear = jax.vmap(lambda c, p: lax.cond(p > 5, jnp.zeros_like, lambda c: c, c))
    result = run(clear, cache, POSITIONS)
    assert jax.tree.structure(result) == jax.tree.structure(cache)
    assert_array_equal(f64(result)[0], f64(cache)[0])
    assert np.abs(f64(result)[1]).max() <= 2**-5 * np.abs(BIAS).max() * has_offset


def restacked(c, x, p):
    return jnp.stack([c[i].at[p[i]].set(x[i, 0]) for i in range(B)])


BY_HEADS = {
    "a flat slot": lambda c, x, p: (
        c.reshape(B * S, -1, D).at[ROWS * S + p].set(x[:, 0]).reshape(c.shape)
    ),
    "restacked": restacked,
    "a vector in two parts": IN_PLACE["a vector in two parts"],
    **{name: WHOLE[name] for name in ("where", "a blend", "masked", "beams by a product")},
}


@pytest.mark.parametrize("name", BY_HEADS)
def test_inside_shard_map(name):
    mesh, heads = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P(None, None, "x")
    specs = {"in_specs": (heads, heads, jax.P()), "out_specs": heads}
    args = arguments(False)
    result = run(jax.shard_map(BY_HEADS[name], mesh=mesh, **specs), *args)
    assert_array_equal(f64(result), f64(run(BY_HEADS[name], *args)))


def stacked_as_in_keras(cache, x, position):
    layers = []
    for i in range(cache.shape[1]):
        layer = cache[:, i, ...]
        keys, values = (
            lax.dynamic_update_slice(layer[:, j, ...], (j + 1) * x, (0, position, 0, 0))
            for j in (0, 1)
        )
        x = jax.nn.dot_product_attention(x, keys, values, mask=jnp.arange(S) <= position)
        layers.append(jnp.stack((keys, values), axis=1))
    return jnp.stack(layers, axis=1), x


@pytest.mark.parametrize("batch", [1, B])
def test_keys_and_values_stacked_and_then_the_layers(batch):
    wide, x = jnp.zeros((batch, 3, 2, S, H, D)), normal(1, (batch, 1, H, D))
    cache = fp8.quantize_cache(wide, stacked_as_in_keras, wide, x, 0)
    for position in range(2):
        wide, expected = stacked_as_in_keras(wide, (1 + position) * x, position)
        cache, actual = run(stacked_as_in_keras, cache, (1 + position) * x, position)
    assert_allclose(actual, expected, rtol=0.1, atol=0.1 * np.abs(expected).max())
    assert calls(fp8.rewrite(stacked_as_in_keras), cache, x, 2, target="attention") == 3
    assert_in_place(stacked_as_in_keras, cache, x, 2, size=batch * S * H * D)
    assert not fp8.explain(stacked_as_in_keras)(cache, x, 2).copies


def one_sequence(cache, x, position):
    layers = []
    for own in zip(*cache, strict=True):
        layers.append([lax.dynamic_update_slice_in_dim(c, x, position, 0) for c in own])
        x = jax.nn.dot_product_attention(x, *layers[-1], mask=jnp.arange(S) <= position)
    return [jnp.stack(each) for each in zip(*layers, strict=True)], x


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("positions", [3, 3 + ROWS], ids=["together", "apart"])
def test_layers_stacked_anew_under_vmap(axis, positions):
    step = jax.vmap(one_sequence, (axis, 0, 0 if np.ndim(positions) else None), (axis, 0))
    # As many layers as sequences, so that no shape tells their axes apart.
    wide, x = [normal(seed, (B, B, S, H, D)) for seed in (0, 1)], normal(2, (B, 1, H, D))
    cache = fp8.quantize_cache(wide, None)
    expected = step([c.dequantize() for c in cache], x, positions)
    (keys, values), y = run(step, cache, x, positions)
    for actual, wanted in zip((keys, values, y), jax.tree.leaves(expected), strict=True):
        assert_allclose(f64(actual), wanted, atol=0.1 * np.abs(wanted).max())
    assert calls(fp8.rewrite(step), cache, x, positions, target="attention") == B
    assert_in_place(step, cache, x, positions, size=SIZE)


def test_a_stack_whose_layers_are_transposed_too_is_copied():
    def step(cache, x):
        return jnp.stack([c.at[1].set(x) for c in cache]).swapaxes(1, 2)

    cache, x = fp8.quantize_cache(normal(0, (2, H, H, D)), None), normal(1, (H, D))
    expected = step(cache.dequantize(), x)
    assert_allclose(f64(run(step, cache, x)), expected, atol=0.1 * np.abs(expected).max())


def test_a_write_after_attention_is_listed():
    def accept(cache, x, chosen):
        y = jax.nn.dot_product_attention(x, cache, cache)
        return cache.at[:, 4:6].set(cache[:, chosen]), y

    cache, x, _ = arguments(False)
    (copy,) = fp8.explain(accept)(cache, x, POSITIONS).copies
    assert "test_cache_spellings.py" in copy.source and "old state" in copy.reason
    assert_array_equal(f64(run(accept, cache, x, POSITIONS)[0])[:, 4:6], f64(cache)[:, POSITIONS])
