"""Keys and values that are gathered through a page table are read where they lie."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import softmax
from numpy.testing import assert_allclose

import jax_fp8 as fp8
from tests.support import BF16, E4M3FN, calls, dequantized, large_ops, launches, normal, random_fp8
from tests.support.caches import assert_in_place

POOL, PAGE, B, H, G, D = 40, 16, 2, 2, 3, 8
TABLE = np.int32([[7, 0, 39, 3, 3, 21], [12, 5, 30, 1, 8, 2]])
LENGTHS = np.int32([90, 35])


def attend(q, keys, values, lengths):
    """On [batch, position, head, depth]."""
    scores = jnp.einsum("bhgd,bshd->bhgs", q, keys) / 3
    visible = jnp.arange(keys.shape[1]) < lengths[:, None, None, None]
    return jnp.einsum("bhgs,bshd->bhgd", softmax(jnp.where(visible, scores, -1e30)), values)


def merged(x):
    return x.reshape(B, -1, H, D)


def slots(table):
    return (table[..., None] * PAGE + jnp.arange(PAGE)).reshape(B, -1)


USUAL = POOL, PAGE, H, D
# The pool's shape, and how it is read.
READS = {
    "indexed": (USUAL, lambda x, t: merged(x[t])),
    "taken": (USUAL, lambda x, t: merged(jnp.take(x, t, axis=0))),
    "a flat table": (USUAL, lambda x, t: merged(x[t.ravel()])),
    "under vmap": (USUAL, lambda x, t: jax.vmap(lambda t: x[t].reshape(-1, H, D))(t)),
    "pages of 256": ((POOL, 256, H, D), lambda x, t: merged(x[t])),
    "heads in a page": ((POOL, H, PAGE, D), lambda x, t: merged(x[t].swapaxes(2, 3))),
    "heads first": ((H, POOL, PAGE, D), lambda x, t: merged(jnp.moveaxis(x[:, t], 0, 3))),
    "transposed": ((POOL, H, D, PAGE), lambda x, t: merged(jnp.moveaxis(x[t], 4, 2))),
    "flat slots": ((POOL * PAGE, H, D), lambda x, t: x[slots(t)]),
    "a layer, then pages": ((3, *USUAL), lambda x, t: merged(x[1][t])),
    "a layer and pages": ((3, *USUAL), lambda x, t: merged(x[1, t])),
}


def step(read, q, keys, values, table, lengths):
    return attend(q, read(keys, table), read(values, table), lengths)


def pools(shape=USUAL, has_offset=False):
    axis = -2 if shape[-1] != D else -1
    wide = [normal(seed, shape) for seed in (1, 2)]
    if not has_offset:
        return fp8.quantize_cache(wide, None, axis=axis)
    offset = 20 * normal(3, [n if n in (3, H, D) else 1 for n in shape])
    block = [None if n == D else 1 for n in shape]
    return [fp8.quantize(x + offset, block=block, offset=offset) for x in wide]


def check(function, *args, tolerance=2e-5):
    expected = jax.jit(function)(*dequantized(args))
    with launches() as seen:
        actual = jax.block_until_ready(jax.jit(fp8.rewrite(function, strict=True))(*args))
    assert seen["attention_stream"] + seen["attention_blocked"] == 1
    assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("has_offset", [False, True])
def test_every_usual_order_of_axes(name, has_offset):
    shape, read = READS[name]
    function = functools.partial(step, read)
    args = normal(0, (B, H, G, D)), *pools(shape, has_offset), TABLE, LENGTHS
    check(function, *args, tolerance=2e-4 if has_offset else 2e-5)
    text = jax.jit(fp8.rewrite(function)).lower(*args).as_text()
    assert "key_pages" in text and "gather" not in text
    assert not fp8.explain(function)(*args).copies


MODES = {
    "clamped": lambda x, t: merged(x[t]),
    "zeros": lambda x, t: merged(x.at[t].get(mode="fill", fill_value=0)),
    "NaN": lambda x, t: merged(jnp.take(x, t, axis=0)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("has_offset", [False, True])
@pytest.mark.parametrize("has_kernel", [True, False])
def test_entries_out_of_range_read_as_jaxs_gather_does(mode, has_offset, has_kernel, monkeypatch):
    table = TABLE.copy()
    table[0, 1:5] = POOL, -1, -POOL - 1, 2**31 - 1
    function = functools.partial(step, MODES[mode])
    args = normal(0, (B, H, G, D)) / 8, *pools(has_offset=has_offset), table, LENGTHS
    if not has_kernel:
        monkeypatch.setattr(fp8.ffi.Request, "kernel", lambda self, platform: None)
    expected = jax.jit(function)(*dequantized(args))
    assert np.isnan(expected[0]).all() == (mode == "NaN") and np.isfinite(expected[1]).all()
    rewritten = jax.jit(fp8.rewrite(function))
    assert ("key_pages" in rewritten.lower(*args).as_text()) == has_kernel
    assert_allclose(rewritten(*args), expected, atol=2e-4)


def test_entries_past_a_sequences_end_are_not_read():
    table, function = TABLE.copy(), functools.partial(step, MODES["NaN"])
    table[1, 3:] = POOL
    q, both = normal(0, (B, H, G, D)), pools()
    expected = function(q, *dequantized(both), TABLE, LENGTHS)
    assert_allclose(fp8.rewrite(function)(q, *both, table, LENGTHS), expected, atol=2e-5)


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize(
    "block", [(None,) * 4, (1, None, 1, None), (2, 4, None, 4), "wide"], ids=str
)
def test_any_scales(block, has_kernel, monkeypatch):
    def function(q, w, *rest):
        return step(MODES["clamped"], q @ w, *rest)

    both = [
        normal(seed, USUAL, BF16) if block == "wide" else random_fp8(seed, USUAL, block)
        for seed in (1, 2)
    ]
    args = normal(0, (B, H, G, D)), random_fp8(3, (D, D)), *both, TABLE, LENGTHS
    if not has_kernel:
        monkeypatch.setattr(fp8.ffi.Request, "kernel", lambda self, platform: None)
    rewritten = jax.jit(fp8.rewrite(function))
    assert ("key_pages" in rewritten.lower(*args).as_text()) == has_kernel
    assert_allclose(rewritten(*args), function(*dequantized(args)), atol=1e-4)


def test_a_prefill_and_a_table_that_a_batch_shares():
    def function(q, keys, values, table):
        keys, values = (x[table].reshape(-1, H, D) for x in (keys, values))
        one = functools.partial(jax.nn.dot_product_attention, is_causal=True)
        return jax.vmap(one, (0, None, None))(q, keys, values)

    args = normal(0, (3, 70, H * G, D)), *pools(), TABLE[0]
    check(function, *args)
    assert not large_ops(fp8.rewrite(function), *args, size=H * 70 * 96)


@pytest.mark.parametrize("axes", [(0, None, None, 0, None), (None, 0, 0, None, None)], ids=str)
def test_vmap_and_gradients_around_rewrite(axes):
    function = functools.partial(step, MODES["clamped"])
    args = normal(0, (B, H, G, D)), *pools(), TABLE, LENGTHS
    args = [
        x if axis is None else jax.tree.map(lambda y: jnp.stack([y, y[::-1]]), x)
        for x, axis in zip(args, axes, strict=True)
    ]

    def loss(function, *args):
        return jnp.sin(jax.vmap(function, axes)(*args)).sum()

    rewritten = functools.partial(loss, fp8.rewrite(function))
    expected = jax.value_and_grad(functools.partial(loss, function))(*dequantized(args))
    assert_allclose(jax.jit(rewritten)(*args), expected[0], atol=1e-4)
    assert_allclose(jax.grad(rewritten)(*args), expected[1], atol=1e-4)


def test_heads_on_a_mesh(mesh):
    function = functools.partial(step, MODES["clamped"])
    q, both = normal(0, (B, H, G, D)), fp8.quantize_cache(dequantized(pools()), None, dtype=E4M3FN)
    expected = function(q, *dequantized(both), TABLE, LENGTHS)
    both = jax.device_put(both, fp8.shardings(both, jax.P(None, None, "x")))
    args = jax.device_put(q, jax.P(None, "x")), *both, TABLE, LENGTHS
    text = jax.jit(fp8.rewrite(function)).lower(*args).compile().as_text()
    assert "key_pages" in text and "all-gather" not in text
    assert calls(fp8.rewrite(function), *args, target="attention") == 1
    assert_allclose(jax.jit(fp8.rewrite(function))(*args), expected, atol=2e-5)


def test_each_layer_of_a_stack_of_pools_has_its_own_offset():
    def layers(cache, q, new, table):
        for i in range(3):
            cache = [x.at[i, table[:, 0], 0].set(new[i] + q[:, :, 0] / 1000) for x in cache]
            q = attend(q, *(merged(x[i, table]) for x in cache), LENGTHS)
        return cache, q

    wide = [jax.ShapeDtypeStruct((3, *USUAL), jnp.float32)] * 2
    means = 30 * normal(1, (3, 1, H, D))
    args = normal(0, (B, H, G, D)), means + normal(2, (3, B, H, D)) / 8, TABLE
    cache = fp8.quantize_cache(wide, layers, wide, *args)
    assert_allclose(cache[0].offset[:, 0], means, atol=0.5)
    assert_in_place(layers, cache, *args, size=cache[0].size // 3)
    assert not fp8.explain(layers)(cache, *args).copies
