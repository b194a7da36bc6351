"""`quantize_cache` with a model's step: what it converts, and the offsets of the keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from tests.support import E3M4, E4M3FN, F32, calls, f64, normal
from tests.support import caches as plain
from tests.support.caches import SHAPE, SIZE, B, D, H, L, S, assert_in_place, run, write
from tests.support.optional import import_or_skip

BIAS = 30 * normal(9, (H, D))


def step(cache, q, k, v, position):
    keys, values = write(cache["k"], k, position), write(cache["v"], v, position)
    seen = jnp.arange(keys.shape[1]) <= position + jnp.arange(q.shape[1])[:, None]
    return jax.nn.dot_product_attention(q, keys, values, mask=seen), {"k": keys, "v": values}


def tokens(seed, count=1, bias=BIAS, batch=B):
    q, k, v = (normal([seed, i], (batch, count, *bias.shape)) for i in range(3))
    return q, k + bias, v


def empty(shape=SHAPE):
    return dict.fromkeys("kv", jax.ShapeDtypeStruct(shape, F32))


def made(seed=0, **options):
    cache = empty()
    return fp8.quantize_cache(cache, step, cache, *tokens(seed), 0, **options)


def zeros(cache):
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), cache)


def error(actual, expected):
    return np.linalg.norm(f64(actual) - f64(expected)) / np.linalg.norm(f64(expected))


def test_keys_get_an_offset_from_the_steps_own_key():
    cache = made()
    assert cache["k"].data.dtype == cache["v"].data.dtype == E3M4 and cache["v"].offset is None
    # Rounding the first run's keys is off by up to 2 in 60. The second run takes that out.
    assert_allclose(cache["k"].offset, tokens(0)[1], atol=0.05)
    assert (
        np.abs(f64(cache["k"])).max() < 2**-5 * np.abs(BIAS).max() + 0.2
        and not f64(cache["v"]).any()
    )
    assert made(dtype=E4M3FN)["k"].data.dtype == E4M3FN


def test_a_bias_that_queries_and_keys_share():
    bias, cache = np.zeros((2, 64), F32), empty((1, 64, 2, 64))
    bias[:, :4] = 30
    q, k, v = tokens(1, 64, bias, batch=1)
    # Scaled so that the bias leaves the scores' spread as it was.
    q = (q + bias) * np.float32(np.sqrt(64 / (64 + 4 * 900)))
    expected = step(zeros(cache), q, k, v, 0)[0]
    ours = fp8.quantize_cache(cache, step, cache, *tokens(0, 1, bias, batch=1), 0)
    assert error(run(step, ours, q, k, v, 0)[0], expected) < 0.03
    assert error(run(step, fp8.quantize_cache(zeros(cache), None), q, k, v, 0)[0], expected) > 0.1


def test_only_keys_and_values_are_converted():
    def hybrid(cache, q, k, v):
        y, new = step(cache, q + cache["times"][0], k, v, cache["index"])
        state = 0.997 * cache["state"] + jnp.einsum("bthk,bthv->bhkv", k, v)
        y += jnp.einsum("bthk,bhkv->bthv", q, state)
        scores = jnp.einsum("bthd,shd->bths", y, cache["decaying"]) + cache["mask"]
        rest = {"state": state, "decaying": 0.9 * cache["decaying"], "index": cache["index"] + 1}
        return jax.nn.softmax(scores), cache | new | rest

    others = {
        "state": jnp.ones((B, H, D, D)),
        "decaying": jnp.ones((3, H, D)),
        "times": jnp.array([1000.0, 1.0]),
        "mask": jnp.array([0, -np.inf, 0]),
        "index": jnp.int32(0),
        "unread": jnp.ones(SHAPE),
    }
    cache = zeros(empty()) | others
    result = fp8.quantize_cache(cache, hybrid, cache, *tokens(0))
    assert all(result[name] is others[name] for name in others)
    assert isinstance(result["k"], fp8.Fp8Array) and isinstance(result["v"], fp8.Fp8Array)


def test_keys_whose_zeros_are_counted_stay_wide():
    def counting(cache, *args):
        return step(cache, *args, (cache["k"][0, :, 0] != 0).any(-1).sum())

    cache = zeros(empty())
    result = fp8.quantize_cache(cache, counting, cache, *tokens(0))
    assert result["k"] is cache["k"] and isinstance(result["v"], fp8.Fp8Array)


def test_keys_that_are_only_read_are_centred_on_their_mean():
    def read(q, memory):
        return fp8.dot_product_attention(q, *memory)

    q, *memory = tokens(0, S)
    memory[0][:, 20:], memory[0][0, 19] = 0, np.nan
    keys, _ = fp8.quantize_cache(memory, read, q, memory)
    assert_allclose(keys.offset[:, 0], np.nanmean(memory[0][:, :20], 1), atol=0.02)


def test_transposed_keys_and_a_step_that_writes_one_sequence():
    def by_slot(cache, q, k, v, slot):
        keys, values = cache[0].at[slot, :, :, 0].set(k), cache[1].at[slot, :, 0].set(v)
        weights = jax.nn.softmax(jnp.einsum("hd,hds->hs", q, keys[slot]))
        return jnp.einsum("hs,hsd->hd", weights, values[slot])

    cache, new = [jnp.zeros((3, H, D, S)), jnp.zeros((3, H, S, D))], [x[0, 0] for x in tokens(0)]
    keys, values = fp8.quantize_cache(cache, by_slot, cache, *new, jnp.int32(1))
    assert (keys.scale.shape, values.scale.shape) == ((3, H, 1, S), (3, H, S, 1))
    assert_allclose(keys.offset[..., 0], np.stack([new[1]] * 3), atol=0.05)
    with pytest.raises(ValueError, match=r"vectors of cache\[0\] along axis 2, not 1"):
        fp8.quantize_cache(cache, by_slot, cache, *new, jnp.int32(1), axis=1)


def test_the_pages_of_a_pool_share_an_offset():
    def paged(pool, q, k, table):
        pool = pool.at[table[:, 0], 0].set(k[:, 0])
        keys = pool[table].reshape(B, -1, H, D)
        return jax.nn.dot_product_attention(q, keys, keys), pool

    pool, (q, k, _) = jnp.zeros((6, 4, H, D)), tokens(0)
    result = fp8.quantize_cache(pool, paged, pool, q, k, np.array([[4, 1], [2, 0]]))
    assert_allclose(result.offset, k.mean(0, keepdims=True), atol=0.05)


@pytest.mark.parametrize("layers", plain.STACKS)
def test_stacked_by_layer(layers):
    wide, x = zeros(plain.stacks_for(layers)), tokens(0)[1] / 8
    cache = fp8.quantize_cache(wide, layers, wide, x, 0)
    assert cache[0].offset.shape == (*wide[0].shape[:-3], 1, H, D)
    for position in 0, 1:
        (expected, wide), (actual, new) = layers(wide, x, position), run(layers, cache, x, position)
        assert jax.tree.structure(new) == jax.tree.structure(cache)
        assert_array_equal(new[0].offset, cache[0].offset)
        cache, x = new, tokens(1)[1] / 8
    assert error(f64(cache[0])[..., :2, :, :], wide[0][..., :2, :, :]) < 0.01
    assert error(actual, expected) < 0.03
    assert calls(fp8.rewrite(layers), cache, x, 2, target="attention") in (1, L)
    assert_in_place(layers, cache, x, 2, size=SIZE)


def filled(seed=0):
    """Its keys are thirty times their spread, and each sequence has an offset of its own."""
    return fp8.quantize_cache_like({"k": tokens(5, S)[1], "v": jnp.zeros(SHAPE)}, made(seed))["k"]


def assert_as_wide(function, cache, *args):
    """To within the rounding of the spread. A lost offset would cost thirty times that."""
    result = run(function, cache, *args)
    expected = f64(jax.jit(function)(cache.dequantize(), *args))
    assert result.offset.size <= B * H * D
    # Zeros lie a whole offset from it.
    bound = np.where(expected == 0, 2**-5 * np.abs(f64(cache.offset)).max(), 0.2)
    assert (np.abs(f64(result) - expected) <= bound).all()
    return result


@pytest.mark.parametrize("name", plain.WRITES)
def test_writes(name):
    shape, function, position = plain.WRITES[name]
    new = normal(1, shape) + (BIAS[1] if name == "one head" else BIAS)
    assert_array_equal(assert_as_wide(function, filled(), new, position).offset, filled().offset)
    assert_in_place(function, filled(), new, np.asarray(position), size=SIZE // 2)


@pytest.mark.parametrize("name", plain.MOVES)
def test_moves(name):
    assert_as_wide(plain.MOVES[name], filled(), tokens(1, 2)[1])


@pytest.mark.parametrize("name", plain.CONTROL)
def test_loops_and_branches(name):
    assert_as_wide(plain.CONTROL[name], filled(), tokens(1)[1])


MIXES = {
    "a prompt": lambda c, other: c.at[1, 2:9].set(other[0, :7]),
    "a whole sequence": lambda c, other: c.at[1].set(other[0]),
    "joined": lambda c, other: jnp.concatenate([c[:, :5], other[:, :7]], 1),
    "selected": lambda c, other: jnp.where(jnp.arange(S)[:, None, None] < 9, c, other),
    "a branch": lambda c, other: lax.cond(jnp.ones(2).sum() > 0, lambda: other, lambda: c),
    "a loop": lambda c, other: lax.fori_loop(0, 2, lambda i, c: other, c),
}


@pytest.mark.parametrize("name", MIXES)
@pytest.mark.parametrize("has_offset", [True, False])
def test_vectors_from_a_cache_with_another_offset(name, has_offset):
    cache, other = filled(0), filled(1)
    if not has_offset:
        other = fp8.quantize_cache(jnp.broadcast_to(cache.offset, SHAPE), None)
    result = run(MIXES[name], cache, other)
    assert_allclose(f64(result), MIXES[name](cache.dequantize(), other.dequantize()), atol=0.2)
    assert result.offset.shape == cache.offset.shape


def test_under_the_same_offset_a_prompt_moves_exactly():
    cache, other = made()["k"], filled()
    assert_array_equal(
        f64(run(lambda c, x: c.at[:, :7].set(x[:, :7]), cache, other))[:, :7], f64(other)[:, :7]
    )


def test_no_token_changes_anothers_rounding():
    cache, (q, k, v) = made(), tokens(1, 8)
    first = run(step, cache, q, k, v, 0)[0]
    k[:, 5:] *= 3
    assert_array_equal(run(step, cache, q, k, v, 0)[0][:, :5], first[:, :5])


def test_a_further_cache_needs_no_run():
    cache = made()
    larger = fp8.quantize_cache_like(empty((5, 100, H, D)), cache)
    assert jax.tree.structure(larger) == jax.tree.structure(cache) and larger["v"].shape[:2] == (
        5,
        100,
    )
    assert_array_equal(larger["k"].offset, np.stack([cache["k"].offset[0]] * 5))
    with pytest.raises(ValueError, match=r"cache\['k'\] has shape \(2, 24, 2, 8\), but like"):
        fp8.quantize_cache_like(empty((B, S, H, 8)), cache)


def test_donating_a_further_cache_leaves_the_first():
    first = made()
    further = fp8.quantize_cache_like(empty(), first)
    jax.jit(fp8.rewrite(step), donate_argnums=0)(further, *tokens(1), 0)
    assert further["k"].offset.is_deleted() and not first["k"].offset.is_deleted()


def test_the_wide_cache_is_never_allocated():
    def make(q, k, v):
        cache = empty((B, 4096, H, D))
        return fp8.quantize_cache(cache, step, cache, q, k, v, 0)

    analysis = jax.jit(make).lower(*tokens(0)).compile().memory_analysis()
    assert analysis.temp_size_in_bytes + analysis.output_size_in_bytes < 2 * B * 4096 * H * D * 4


def test_abstract_arguments_give_an_abstract_cache():
    cache, args = empty(), jax.eval_shape(lambda: tokens(0))
    planned = fp8.quantize_cache(cache, step, cache, *args, 0)
    assert jax.tree.flatten(planned) == jax.tree.flatten(jax.eval_shape(made))


def test_a_cache_made_inside_a_rewritten_function():
    def generate(example, prompt):
        wide = zeros(empty())
        return step(fp8.quantize_cache(wide, step, wide, *example, 0), *prompt, 0)[0]

    expected = run(step, made(), *tokens(1, 8), 0)[0]
    assert_allclose(run(generate, tokens(0), tokens(1, 8)), expected, atol=1e-3)


def test_vmap_over_the_batch():
    def one(cache, *args):
        cache, args = jax.tree.map(lambda x: x[None], (cache, args))
        return fp8.rewrite(step, strict=True)(cache, *args, 0)[0][0]

    assert_allclose(
        jax.vmap(one)(made(), *tokens(1, 4)), run(step, made(), *tokens(1, 4), 0)[0], atol=1e-5
    )


@pytest.mark.parametrize("spec", [P("x", None, "y"), P(None, "x")], ids=str)
def test_on_a_mesh(mesh, spec):
    def function(cache, q, k, v):
        keys = write(cache, k, 0) if spec[1] is None else cache
        whole = P(spec[0], *spec[2:]) if mesh.explicit_axes else None
        scores = jnp.einsum("bthd,bshd->bhts", q, keys)
        return jnp.einsum("bhts,bshd->bhtd", jax.nn.softmax(scores), keys, out_sharding=whole), keys

    rows = P(spec[0], None, *spec[2:])
    wide, new = jax.device_put(tokens(5, S)[1], spec), jax.device_put(tokens(0), rows)
    cache = fp8.quantize_cache(wide, function, wide, *new)
    assert cache.sharding.spec[: len(spec)] == spec[:]
    assert_allclose(cache.offset[:, 0], f64(wide).mean(1), atol=0.3)
    y, result = run(function, cache, *new)
    assert_allclose(y, function(wide, *new)[0], atol=0.3)
    assert_array_equal(result.offset, cache.offset)

    for check_vma in True, False:
        specs = {"in_specs": (spec, rows), "out_specs": spec, "check_vma": check_vma}
        assert_as_wide(jax.shard_map(lambda c, k: write(c, k, 3), **specs), cache, new[1])


def test_an_abstract_cache_keeps_its_sharding(mesh):
    sharding = jax.NamedSharding(mesh, P("x", None, "y"))
    cache = dict.fromkeys("kv", jax.ShapeDtypeStruct(SHAPE, F32, sharding=sharding))
    result = fp8.quantize_cache(cache, step, cache, *jax.device_put(tokens(0), sharding), 0)
    assert all(leaf.sharding.is_equivalent_to(sharding, 4) for leaf in jax.tree.leaves(result))
    assert_allclose(result["k"].offset, tokens(0)[1], atol=0.05)


def test_compare_rounds_each_leaf_around_its_offset():
    def model(params, *args):
        return step(*args)[0] @ params

    w, cache, args = normal(0, (D, D)), made(), (*tokens(1, S), 0)
    comparison = fp8.compare(model, w, w, cache, *args)
    expected = step(zeros(empty()), *args)[0] @ w
    for leaf in comparison.weights:
        alone = zeros(empty()) | {leaf.path[-1]: cache[leaf.path[-1]]}
        assert_allclose(leaf.error, error(run(model, w, alone, *args), expected), rtol=0.01)
    assert len(comparison.weights) == 2 and 0.01 < comparison.error < 0.04


def test_flaxs_decoding_cache():
    nn = import_or_skip("flax.linen")
    module, x = nn.MultiHeadDotProductAttention(2, decode=True), normal(0, (B, 6, 32))
    variables = module.init(jax.random.key(0), x)

    def decode(cache, x):
        y, changed = module.apply(variables | {"cache": cache}, x, mutable=["cache"])
        return y, changed["cache"]

    wide = variables["cache"]
    abstract = jax.eval_shape(lambda: wide)
    cache, ours = (
        fp8.quantize_cache(abstract, decode, abstract, x[:, 5:]),
        jax.jit(fp8.rewrite(decode, strict=True)),
    )
    assert cache["cache_index"] == 0 and cache["cached_key"].offset.shape == (B, 1, 2, 16)
    for i in range(4):
        (expected, wide), (actual, cache) = (
            decode(wide, x[:, i : i + 1]),
            ours(cache, x[:, i : i + 1]),
        )
        assert error(actual, expected) < 2**-5
    assert ours._cache_size() == 1


def test_bad_calls():
    cache = zeros(empty())
    for old in (
        lambda: fp8.quantize_cache(cache),
        lambda: fp8.quantize_cache(cache, jnp.float8_e5m2),
    ):
        with pytest.raises(
            TypeError, match=r"quantize_cache\(cache, step, params, tokens, cache, 0\)"
        ):
            old()
    with pytest.raises(ValueError, match="among the step's arguments once.* 0 times"):
        fp8.quantize_cache(cache, step, dict(cache), *tokens(0), 0)
    with pytest.raises(ValueError, match="no attention that reads"):
        fp8.quantize_cache(cache, lambda cache: cache["k"] + 1, cache)
    with pytest.raises(TypeError, match="None for the step"):
        fp8.quantize_cache(cache, None, cache)
