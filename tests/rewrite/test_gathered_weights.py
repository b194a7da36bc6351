"""Weights that are sharded over the data axis cross between devices as FP8."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from numpy.testing import assert_allclose

import jax_fp8 as fp8
from jax_fp8._src.core.recipes import NAMED
from tests.support import (
    BF16,
    F32,
    assert_product,
    compiled,
    f64,
    normal,
    random_fp8,
    run_on_kernels,
)
from tests.support.residuals import saved

TOKENS, DEPTH, COLUMNS = 1024, 512, 512
SPECS = {"rows": P("data"), "columns": P(None, "data")}


def gathered_types(text, size):
    """The element type of each all-gather of at least this many elements."""
    found = re.findall(r"= (\w+)\[([\d,]+)\]\S* all-gather", text)
    return [dtype for dtype, shape in found if math.prod(map(int, shape.split(","))) >= size]


def mesh_for(way):
    kind = AxisType.Explicit if way in ("explicit", "reshard") else AxisType.Auto
    return jax.make_mesh((4,), ("data",), (kind,))


def layer_for(way, spec):
    """Each way in which models gather a weight. The master weight is f32."""

    def local(w, x):
        return x @ lax.all_gather(w, "data", axis=spec.index("data"), tiled=True).astype(BF16)

    return {
        "auto": lambda w, x: lax.with_sharding_constraint(x @ w.astype(BF16), P("data")),
        "constraint": lambda w, x: x @ lax.with_sharding_constraint(w, P()).astype(BF16),
        "explicit": lambda w, x: jnp.dot(x, w.astype(BF16), out_sharding=P("data")),
        "reshard": lambda w, x: x @ jax.reshard(w.astype(BF16), P()),
        "shard_map": jax.shard_map(local, in_specs=(spec, P("data")), out_specs=P("data")),
    }[way]


def step(layer, w, x, g):
    y, pull_back = jax.vjp(layer, w, x)
    return y, *pull_back(g)


def placed(spec, depth=DEPTH):
    w, x, g = normal(0, (depth, COLUMNS)), normal(1, (TOKENS, depth)), normal(2, (TOKENS, COLUMNS))
    return jax.device_put((w, x.astype(BF16), g.astype(BF16)), (spec, P("data"), P("data")))


@functools.cache
def on_one_device(recipe, depth):
    with jax.set_mesh(mesh_for("auto")):
        args = jax.device_get(placed(P(), depth))
    layer = fp8.autocast(lambda w, x: x @ w.astype(BF16), recipe, where=lambda _: True)
    return [f64(each) for each in jax.jit(functools.partial(step, layer))(*args)]


def check_step(way, spec, recipe, depth=DEPTH):
    """Returns the compiled program."""
    expected = on_one_device(recipe, depth)
    with jax.set_mesh(mesh_for(way)):
        layer = fp8.autocast(layer_for(way, spec), recipe, where=lambda _: True)
        args = placed(spec, depth)
        executable = jax.jit(functools.partial(step, layer)).lower(*args).compile()
        results = run_on_kernels(executable, *args)
    # Under shard_map each device scales its own tokens, and so may round them otherwise.
    own_scales = way == "shard_map" and recipe in ("tensorwise", "rowwise")
    bounds = [0, 0.12, 0] if recipe == "rowwise" else [0.06, 0.12, 0.12]
    for actual, each, bound in zip(results, expected, bounds, strict=True):
        error = np.linalg.norm(f64(actual) - each) / np.linalg.norm(each)
        assert error < 2**-7 + bound * own_scales
    return executable.as_text()


@pytest.mark.parametrize("recipe", NAMED)
@pytest.mark.parametrize("split", SPECS)
@pytest.mark.parametrize("way", ["auto", "constraint", "explicit", "reshard", "shard_map"])
def test_a_step_gathers_one_byte_a_weight(way, split, recipe):
    text = check_step(way, SPECS[split], recipe)
    # Once for each product that needs it, or once for both. The activations stay where they are.
    assert gathered_types(text, DEPTH * COLUMNS) in (["u8"], ["u8", "u8"])
    assert "all-to-all" not in text
    if way == "shard_map" and recipe in ("tensorwise", "blockwise"):
        assert gathered_types(text, DEPTH * COLUMNS) == ["u8"]


def test_all_gather_stays_wide_where_shards_cut_the_blocks():
    text = check_step("shard_map", P("data"), "blockwise", depth=256)
    assert gathered_types(text, 256 * COLUMNS) == ["f32"]


@pytest.mark.parametrize("way", ["auto", "constraint", "shard_map"])
def test_the_forward_pass_alone_gathers_once(way):
    with jax.set_mesh(mesh_for(way)):
        layer = fp8.autocast(layer_for(way, P("data")), where=lambda _: True)
        assert gathered_types(compiled(layer, *placed(P("data"))[:2]), DEPTH * COLUMNS) == ["u8"]


def test_remat_saves_no_gathered_weight():
    with jax.set_mesh(mesh_for("shard_map")):
        layer = fp8.autocast(jax.checkpoint(layer_for("shard_map", P("data"))), "blockwise")
        w, x, g = placed(P("data"))
        assert sorted(saved(layer, w, x)) == [x.nbytes, w.nbytes]
        text = compiled(functools.partial(step, layer), w, x, g)
    assert set(gathered_types(text, DEPTH * COLUMNS)) == {"u8"}


@pytest.mark.parametrize("block", [None, (None, 1), (1, None), (32, 32)], ids=str)
def test_a_frozen_fp8_weight_is_gathered_as_it_is(block):
    w, x = random_fp8(0, (64, 96), block), normal(1, (8, 64))

    @jax.shard_map(in_specs=P("data"), out_specs=P("data"))
    def layer(w, x):
        return x @ lax.all_gather(w, "data", tiled=True)

    with jax.set_mesh(mesh_for("shard_map")):
        rewritten = jax.jit(fp8.rewrite(layer, strict=True))
        assert_product(run_on_kernels(rewritten, w, x), "mk,kn->mn", x, w)
        assert gathered_types(compiled(rewritten, w, x), w.size) == ["u8"]
        gradient = jax.grad(lambda x: rewritten(w, x).astype(F32).sum())(x)
    assert_allclose(gradient, np.ones((8, 96)) @ f64(w).T, atol=1e-4)
