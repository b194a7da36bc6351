"""`quantize_cache`, and the writes that `rewrite` makes in place."""

import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fp8 as fp8
from tests.support import (
    BF16,
    E3M4,
    E4M3FN,
    F32,
    FP8,
    bits,
    calls,
    f64,
    launches,
    normal,
    random_fp8,
)
from tests.support.caches import (
    CONTROL,
    MOVES,
    SHAPE,
    SIZE,
    STACKS,
    WRITES,
    B,
    D,
    H,
    L,
    S,
    assert_in_place,
    attend,
    in_scan,
    layers_carried,
    layers_rematerialized,
    layers_scanned,
    run,
    stacks_for,
    write,
)
from tests.support.optional import import_or_skip


def rounded(x, axis=-1):
    """What a cache holds of these vectors."""
    block = tuple(None if a == axis % x.ndim else 1 for a in range(x.ndim))
    return fp8.quantize(x, E3M4, block=block).dequantize()


def assert_writes(function, shape, new, *args, axis=-1):
    """The cache holds exactly what a wide one would, were the new vectors rounded first."""
    cache = fp8.quantize_cache(normal(0, shape), None, axis=axis)
    result = run(function, cache, new, *args)
    assert jax.tree.structure(result) == jax.tree.structure(cache)
    expected = jax.jit(function)(cache.dequantize(), rounded(new, axis), *args)
    np.testing.assert_array_equal(result.dequantize(), expected)
    return cache


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_each_floating_leaf_gets_a_scale_for_each_vector(dtype):
    tree = {
        "k": normal(0, SHAPE, BF16),
        "index": jnp.int32(3),
        "name": "x",
        "seen": np.ones(3, bool),
    }
    cache = fp8.quantize_cache(tree, None, dtype=dtype, axis=1)
    assert all(cache[name] is tree[name] for name in ("index", "name", "seen"))
    k = cache["k"]
    assert (k.shape, k.dtype, k.data.dtype, k.scale.shape) == (SHAPE, BF16, dtype, (B, 1, H, D))
    np.testing.assert_array_equal(
        f64(k), f64(fp8.quantize(tree["k"], dtype, block=(1, None, 1, 1)))
    )
    assert fp8.quantize_cache(cache, None, dtype=dtype, axis=1)["k"] is k
    abstract = fp8.quantize_cache(jax.ShapeDtypeStruct(SHAPE, BF16), None, dtype=dtype, axis=1)
    assert jax.tree.structure(abstract) == jax.tree.structure(k)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"cache\['t'\] has shape \(\), and so no vectors"):
        fp8.quantize_cache({"t": jnp.float32(1)}, None)
    with pytest.raises(TypeError, match="dtype must be one of"):
        fp8.quantize_cache(normal(0, SHAPE), None, dtype=jnp.int8)


@pytest.mark.parametrize("name", WRITES)
def test_a_write_quantizes_only_the_new_vectors_in_place(name):
    shape, function, position = WRITES[name]
    args = normal(1, shape), np.asarray(position)
    with launches() as seen:
        cache = assert_writes(function, SHAPE, *args)
    assert seen["write"] == 1
    assert_in_place(function, cache, *args, size=B * S * H * D // 2)


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("dtype", [E4M3FN, BF16], ids=str)
def test_bare_arrays_are_written_in_place(name, dtype):
    shape, write, position = WRITES[name]
    args = normal(0, SHAPE, dtype), normal(1, shape, dtype), np.asarray(position)

    def function(cache, new, position, weight):
        return write(jnp.asarray(cache), new, position), jnp.ones(4) @ weight

    weight = random_fp8(2, (4, 4))
    expected = jax.jit(write)(*args)
    np.testing.assert_array_equal(bits(run(function, *args, weight)[0]), bits(expected))
    assert_in_place(function, *args, weight, size=SIZE // 2)


@pytest.mark.parametrize("name", WRITES)
def test_the_lowering_without_a_kernel_writes_the_same(name, monkeypatch):
    monkeypatch.setattr(fp8.ffi.Request, "kernel", lambda self, platform: None)
    shape, function, position = WRITES[name]
    with launches() as seen:
        assert_writes(function, SHAPE, normal(1, shape), np.asarray(position))
    assert not seen["write"]


@pytest.mark.parametrize("dtype", [E4M3FN, BF16], ids=str)
def test_applying_a_function_is_no_write(dtype):
    def function(x, weight):
        return x.at[1].apply(jnp.negative), jnp.ones(4) @ weight

    x = normal(0, (3, 4), dtype)
    result, _ = run(function, x, random_fp8(2, (4, 4)))
    np.testing.assert_array_equal(f64(result), f64(x) * [[1], [-1], [1]])


def test_bf16_is_left_alone_without_fp8_dots():
    def function(cache, codes):
        return write(cache, cache[:, :1], 3), codes + 1

    text = jax.jit(fp8.rewrite(function)).lower(normal(0, SHAPE, BF16), normal(0, 3, E4M3FN))
    assert "jax_fp8_write" not in text.as_text()


def test_vectors_along_another_axis():
    def function(cache, new, position):
        return lax.dynamic_update_slice_in_dim(cache, new, position, 3)

    assert_writes(function, (B, H, D, S), normal(1, (B, H, D, 2)), 5, axis=-2)


@pytest.mark.parametrize("name", MOVES)
def test_it_stays_a_cache_through(name):
    assert_writes(MOVES[name], SHAPE, normal(1, (B, 2, H, D)))


@pytest.mark.parametrize("name", CONTROL)
def test_it_is_carried_through(name):
    new = normal(1, (B, 1, H, D))
    cache = assert_writes(CONTROL[name], SHAPE, new)
    if name not in ("cond", "nested"):  # XLA copies what a branch passes through.
        assert_in_place(CONTROL[name], cache, new, size=SIZE // 2)


@pytest.mark.parametrize("step", STACKS)
def test_stacked_by_layer(step):
    cache, x = fp8.quantize_cache(stacks_for(step), None), normal(2, (B, 1, H, D))
    with launches() as seen:
        y, new = jax.block_until_ready(run(step, cache, x, 9))
    assert seen["attention_stream"] == L
    assert jax.tree.structure(new) == jax.tree.structure(cache)
    # Each layer attends to just what the returned cache holds, and wrote its input there.
    keys, values = (c.dequantize() for c in new) if len(new) == 2 else np.moveaxis(new[0], 1, 0)
    for i in range(L):
        np.testing.assert_allclose(keys[i][:, 9:10], rounded(x), atol=1e-5)
        x = attend(x, keys[i], values[i], 9)
    np.testing.assert_allclose(y, x, atol=1e-5)
    for before, after in zip(cache, new, strict=True):
        np.testing.assert_array_equal(np.delete(before, 9, -3), np.delete(after, 9, -3))
    assert_in_place(step, cache, x, 9, size=SIZE)


@pytest.mark.parametrize("step", STACKS)
def test_stacks_in_bf16(step):
    def function(cache, x, weight):
        return step(cache, (x @ weight).astype(BF16), 9)

    cache = [c.astype(BF16) for c in stacks_for(step)]
    args = cache, normal(2, (B, 1, H, D)), random_fp8(3, (D, D))
    expected = jax.jit(function)(*args[:2], args[2].dequantize())
    for a, b in zip(*map(jax.tree.leaves, (run(function, *args), expected)), strict=True):
        np.testing.assert_allclose(f64(a), f64(b), rtol=2**-5, atol=2**-5)
    assert_in_place(function, *args, size=SIZE)


def test_a_bare_fp8_stack_that_is_scanned():
    def function(cache, x):
        def layer(x, keys):
            keys = write(keys, x.astype(E4M3FN), 9)
            return attend(x, keys.astype(F32), keys.astype(F32), 9), keys

        return lax.scan(layer, x, cache)

    args = normal(0, (L, *SHAPE), E4M3FN), normal(2, (B, 1, H, D))
    for a, b in zip(run(function, *args), jax.jit(function)(*args), strict=True):
        np.testing.assert_allclose(f64(a), f64(b), atol=1e-5)
    assert_in_place(function, *args, size=SIZE)
    assert calls(fp8.rewrite(function), *args, target="attention") == 1


def test_layers_that_a_scan_stacks_anew_are_never_widened():
    def function(cache, new):
        return lax.scan(lambda _, own: (None, jnp.concatenate([own, new], 1)), None, cache)[1]

    new = normal(1, (B, 1, H, D))
    cache = assert_writes(function, (40, *SHAPE), new)
    program = jax.jit(fp8.rewrite(function)).lower(cache, new).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1.5 * cache.size


def test_without_jit_the_argument_is_unchanged():
    cache, new = fp8.quantize_cache(normal(0, SHAPE), None), normal(1, (B, 1, H, D))
    before = f64(cache)
    result = fp8.rewrite(write)(cache, new, 3)
    np.testing.assert_array_equal(f64(cache), before)
    np.testing.assert_array_equal(result.dequantize()[:, 3:4], rounded(new))


@pytest.mark.parametrize("axis", [0, 2])
def test_vmap_around_rewrite(axis):
    def function(cache, new, position):
        by_example = fp8.rewrite(
            lambda c, x, p: lax.dynamic_update_slice_in_dim(c, x, p, axis // 2)
        )
        return jax.vmap(by_example, (axis, axis, 0), axis)(cache, new, position)

    cache, new = fp8.quantize_cache(normal(0, SHAPE), None), normal(1, (B, 1, H, D))
    result = jax.jit(function)(cache, new, np.array([3, 8]))
    assert jax.tree.structure(result) == jax.tree.structure(cache)
    expected = function(cache.dequantize(), rounded(new), np.array([3, 8]))
    np.testing.assert_array_equal(result.dequantize(), expected)


def test_a_cache_made_inside_the_function():
    def function(new):
        return in_scan(fp8.quantize_cache(jnp.zeros(SHAPE), None), new)

    new = normal(1, (B, 1, H, D))
    result = run(function, new)
    np.testing.assert_array_equal(result.dequantize(), in_scan(jnp.zeros(SHAPE), rounded(new)))


@pytest.mark.parametrize(
    "spec", [jax.P("x", None, "y"), jax.P("y", "x")], ids=["batch and head", "positions"]
)
@pytest.mark.parametrize("name", ["a slice", "vmapped slices", "a position for each"])
def test_sharded_writes(mesh, spec, name):
    shape, function, position = WRITES[name]
    wide, new, position = normal(0, SHAPE), normal(1, shape), np.asarray(position)
    position = np.asarray(11) if name == "a slice" else position
    expected = function(jnp.asarray(rounded(wide)), rounded(new), position)
    cache = fp8.quantize_cache(jax.device_put(wide, spec), None)
    if mesh.explicit_axes:
        function = jax.sharding.auto_axes(function, out_sharding=spec)
    step = jax.jit(fp8.rewrite(function, strict=True))
    result = step(cache, new, position)
    np.testing.assert_array_equal(result.dequantize(), expected)
    for before, after in zip(*map(jax.tree.leaves, (cache, result)), strict=True):
        assert after.sharding.is_equivalent_to(before.sharding, 4)
    text = step.lower(cache, new, position).compile().as_text()
    assert "jax_fp8_write" in text
    gathered = re.findall(r"\[([\d,]+)\]\S* all-gather", text)
    assert all(str(S) not in shape.split(",") for shape in gathered)


@pytest.mark.parametrize("step", [layers_carried, layers_scanned, layers_rematerialized])
@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
def test_a_sharded_step(mesh, step, manual):
    rows, stacks = jax.P("x", None, "y"), jax.P(None, "x", None, "y")
    wide, x = stacks_for(step), normal(2, (B, 1, H, D))
    expected = run(step, *jax.device_put((fp8.quantize_cache(wide, None), x), jax.P()), 9)
    cache, x = fp8.quantize_cache(jax.device_put(wide, stacks), None), jax.device_put(x, rows)
    if manual:
        step = jax.shard_map(step, in_specs=(stacks, rows, jax.P()), out_specs=(rows, stacks))
    compiled = (
        jax.jit(fp8.rewrite(step, strict=True), donate_argnums=0).lower(cache, x, 9).compile()
    )
    assert "all-gather" not in compiled.as_text()
    assert not re.search(r"f8e4m3fn\[[\d,]*24,[\d,]+\]\S* (copy|fusion)", compiled.as_text())
    shardings = [leaf.sharding for leaf in jax.tree.leaves(cache)]
    y, new = compiled(cache, x, 9)
    for a, b in zip(*map(jax.tree.leaves, ((y, new), expected)), strict=True):
        np.testing.assert_array_equal(f64(a), f64(b))
    for before, after in zip(shardings, jax.tree.leaves(new), strict=True):
        assert after.sharding.is_equivalent_to(before, 5)


WIDENINGS = {
    "arithmetic": lambda c, x: c + x,
    "an accumulating write": lambda c, x: c.at[:, :1].add(x),
    "one layer": lambda c, x: jnp.sin(c[1]),
    "a loop's accumulator": lambda c, x: lax.fori_loop(0, 3, lambda i, c: c + x, c),
    "one branch": lambda c, x: lax.cond(x.sum() > 0, lambda: c + x, lambda: c),
    "a function applied": lambda c, x: c.at[:, 1].apply(jnp.negative),
    "padding with ones": lambda c, x: jnp.pad(
        c, ((0, 1), (0, 0), (0, 0), (0, 0)), constant_values=0.3
    ),
    "merged vectors": lambda c, x: c.reshape(B, S, H * D),
}


@pytest.mark.parametrize("name", WIDENINGS)
def test_a_use_that_widens_the_cache_is_right_and_loud(name):
    function = WIDENINGS[name]
    args = fp8.quantize_cache(normal(0, SHAPE), None), normal(1, (B, 1, H, D))
    expected = function(args[0].dequantize(), args[1])
    np.testing.assert_allclose(jax.jit(fp8.rewrite(function))(*args), expected, atol=1e-6)
    report = fp8.explain(function)(*args)
    assert "test_cache.py" in report.widenings[0].source
    assert "widens all of" in repr(report) and "widens all of" in report._repr_html_()
    with pytest.raises(fp8.RewriteError, match=r"test_cache\.py.* widens a whole cache"):
        run(function, *args)


def test_a_few_positions_may_be_widened():
    cache = fp8.quantize_cache(normal(0, SHAPE), None)
    result = run(lambda c, p: jnp.sin(c[1][p]), cache, 3)
    np.testing.assert_allclose(result, np.sin(f64(cache)[1, 3]), atol=1e-6)


@pytest.mark.parametrize("name", ["a slice", "one position"])
def test_an_ordinary_array_is_widened_and_explain_says_what_to_do(name):
    shape, function, position = WRITES[name]
    args = random_fp8(0, SHAPE, (1, 1, 1, None)), normal(1, shape), position
    expected = function(args[0].dequantize(), *args[1:])
    np.testing.assert_array_equal(run(function, *args), expected)
    assert "quantize_cache" in fp8.explain(function)(*args).widenings[0].reason


@pytest.mark.parametrize("join", [False, True], ids=["written", "joined"])
def test_attention_on_a_widened_ordinary_array_fails_strict(join):
    def function(keys, x):
        keys = jnp.concatenate([keys[:, 1:], x], 1) if join else write(keys, x, 2)
        return attend(x, keys, keys, 5)

    args = random_fp8(0, SHAPE, (1, 1, 1, None)), normal(1, (B, 1, H, D))
    assert "quantize_cache" in fp8.explain(function)(*args).dots[0].reason
    with pytest.raises(fp8.RewriteError, match="quantize_cache"):
        run(function, *args)


@pytest.mark.parametrize(
    "function", [functools.partial(write, position=2), MOVES["in front"], in_scan]
)
def test_a_write_has_no_derivative_but_the_rest_does(function):
    def loss(x, cache, stop):
        keys = function(cache, stop(x))[:, :S]
        return attend(x, keys, keys, 5).sum()

    x, cache = normal(1, (B, 1, H, D)), fp8.quantize_cache(normal(0, SHAPE), None)
    with pytest.raises(TypeError, match="write to an FP8 cache cannot be differentiated"):
        jax.grad(fp8.rewrite(loss))(x, cache, lambda x: x)
    expected = jax.grad(loss)(x, cache.dequantize(), lambda x: rounded(lax.stop_gradient(x)))
    actual = jax.grad(fp8.rewrite(loss))(x, cache, lax.stop_gradient)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def through_a_file(cache, path):
    fp8.save(path / "cache.safetensors", {"k": cache})
    return fp8.load(path / "cache.safetensors")["k"]


def through_flax(cache, path):
    serialization = import_or_skip("flax.serialization")
    return serialization.from_bytes(cache, serialization.to_bytes(cache))


@pytest.mark.parametrize(
    "there_and_back",
    [
        lambda cache, path: pickle.loads(pickle.dumps(cache)),
        through_a_file,
        through_flax,
        lambda cache, path: fp8.stack([cache, cache])[1],
        lambda cache, path: fp8.concatenate([cache[:1], cache[1:]]),
        lambda cache, path: jax.tree.map(lambda leaf: leaf[None][0], cache),
    ],
)
def test_it_is_still_a_cache_after(there_and_back, tmp_path):
    cache = fp8.quantize_cache(normal(0, SHAPE), None)
    result = there_and_back(cache, tmp_path)
    assert jax.tree.structure(result) == jax.tree.structure(cache)
    np.testing.assert_array_equal(f64(result), f64(cache))


def test_flaxs_decoding_cache():
    nn = import_or_skip("flax.linen")
    module, tokens = nn.MultiHeadDotProductAttention(2, decode=True), normal(0, (B, 6, 32))
    variables = module.init(jax.random.key(0), tokens)

    def step(cache, x):
        given = {"params": variables["params"], "cache": cache}
        y, changed = module.apply(given, x, mutable=["cache"])
        return y, changed["cache"]

    wide, cache = variables["cache"], fp8.quantize_cache(variables["cache"], None)
    ours = jax.jit(fp8.rewrite(step, strict=True))
    for i in range(4):
        expected, wide = step(wide, tokens[:, i : i + 1])
        actual, cache = ours(cache, tokens[:, i : i + 1])
        assert np.linalg.norm(actual - expected) < 2**-4 * np.linalg.norm(expected)
    assert ours._cache_size() == 1 and cache["cached_key"].dtype == F32


def test_an_nnx_module_keeps_its_cache():
    nnx = import_or_skip("flax.nnx")

    class Memory(nnx.Module):
        def __init__(self):
            self.keys = nnx.Cache(fp8.quantize_cache(jnp.zeros(SHAPE), None))

        def __call__(self, new, position):
            self.keys.set_value(write(self.keys.get_value(), new, position))

    module, new = Memory(), normal(1, (B, 1, H, D))
    fp8.rewrite(Memory.__call__, strict=True)(module, new, 3)
    np.testing.assert_array_equal(module.keys.get_value().dequantize()[:, 3:4], rounded(new))


@pytest.mark.parametrize("kind", ["cache", "bf16", "bare FP8"])
def test_an_export_writes_and_attends_on_the_kernels(kind):
    def step(cache, x, weight):
        cache = write(cache, (x @ weight).astype(cache.dtype), 3)
        return attend(x, cache.astype(F32), cache.astype(F32), 3), cache

    wide = normal(0, SHAPE)
    cache = {"cache": fp8.quantize_cache(wide, None), "bf16": wide.astype(BF16)}.get(kind)
    cache = wide.astype(E4M3FN) if cache is None else cache
    args = cache, normal(1, (B, 1, H, D)), random_fp8(2, (D, D))
    allowed = list(map(jax.export.DisabledSafetyCheck.custom_call, fp8.ffi.TARGETS))
    function = jax.jit(fp8.rewrite(step, strict=True))
    saved = jax.export.export(function, disabled_checks=allowed)(*args).serialize()
    exported = jax.export.deserialize(saved)
    assert all(name in exported.mlir_module() for name in (fp8.ffi.ATTENTION, fp8.ffi.WRITE))
    actual, expected = exported.call(*args), function(*args)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-5)
    np.testing.assert_array_equal(f64(actual[1]), f64(expected[1]))
