"""Finding weights by tracing."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jax_fp8 as fp8
from tests.support import BF16, E8M0, bits, normal

X = normal(0, (2, 8))

# The function, the weight's shape, and the scale's shape.
USES = {
    "right": (lambda w, x: x @ w, (8, 6), (1, 6)),
    "left": (lambda w, x: w @ x.T, (6, 8), (6, 1)),
    "transposed and cast": (lambda w, x: x.astype(BF16) @ w.T.astype(BF16), (6, 8), (6, 1)),
    "two axes": (lambda w, x: jnp.tensordot(x.reshape(2, 2, 4), w), (2, 4, 6), (1, 1, 6)),
    "reshaped": (lambda w, x: x @ w.reshape(8, 6), (8, 2, 3), (1, 2, 3)),
    "jit and remat": (jax.jit(jax.checkpoint(lambda w, x: x @ w)), (8, 6), (1, 6)),
    "scanned": (lambda w, x: lax.scan(lambda x, w: (x @ w, None), x, w)[0], (3, 8, 8), (3, 1, 8)),
    "indexed": (lambda w, x: x @ w[0] @ w[1], (2, 8, 8), (2, 1, 8)),
    "unstacked": (lambda w, x: x @ jnp.unstack(w)[1], (2, 8, 8), (2, 1, 8)),
    "stacked": (lambda w, x: x @ jnp.stack([w, w], 1)[:, 0], (8, 6), (1, 6)),
    "concatenated": (lambda w, x: x @ jnp.concatenate([w, w], 1), (8, 6), (1, 6)),
    "gathered experts": (
        lambda w, x: jnp.einsum("bk,bkn->bn", x, w[jnp.array([2, 0])]),
        (3, 8, 6),
        (3, 1, 6),
    ),
    "while": (
        lambda w, x: lax.while_loop(lambda x: x[0, 0] > 99, lambda x: x @ w, x),
        (8, 8),
        (1, 8),
    ),
    "our dot": (lambda w, x: fp8.dot(x, w), (8, 6), (1, 6)),
}


@pytest.mark.parametrize("name", USES)
def test_scales_follow_the_contraction(name):
    function, shape, scale_shape = USES[name]
    w = normal(1, shape)
    q = fp8.quantize_params(function, w, X)
    assert q.scale.shape == scale_shape
    assert_array_equal(bits(q.data), bits(fp8.quantize(w, block=q.block).data))
    assert {dot.fused for dot in fp8.explain(function)(q, X).dots} == {True}


PARAMS = {
    "table": normal(1, (10, 8), BF16),
    "mlp": {"kernel": normal(2, (8, 8), BF16), "bias": normal(3, (8,), BF16)},
    "positions": normal(4, (2, 8), BF16),
    "name": "tiny",
}


def tied(params, tokens, *, scale=1):
    x = params["table"][tokens] + params["positions"]
    return (x @ params["mlp"]["kernel"] + params["mlp"]["bias"]) @ params["table"].T * scale


def quantized_paths(params):
    pairs = jax.tree.leaves_with_path(params, is_leaf=lambda x: isinstance(x, fp8.Fp8Array))
    return [path[-1].key for path, leaf in pairs if isinstance(leaf, fp8.Fp8Array)]


def test_only_weights_change_and_a_tied_table_stays_wide():
    result = fp8.quantize_params(tied, PARAMS, jnp.array([1, 2]), scale=2)
    assert quantized_paths(result) == ["kernel"]
    assert result["mlp"]["kernel"].dtype == BF16
    assert result["table"] is PARAMS["table"] and result["name"] == "tiny"
    again = fp8.quantize_params(tied, result, jnp.array([1, 2]))
    assert again["mlp"]["kernel"] is result["mlp"]["kernel"]


LOOKUPS = {
    "one token": lambda table, token: table[token],
    "in a loop": lambda table, token: lax.map(lambda i: table[i], token[None]),
    "scaled first": lambda table, token: (table * 5)[token[None]],
    "cast under remat": lambda table, token: jax.checkpoint(jnp.float32)(table)[token[None]],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_any_lookup_keeps_a_tied_table_wide(name):
    def model(table, token):
        return LOOKUPS[name](table, token) @ table.T

    table, token = PARAMS["table"], jnp.int32(3)
    assert fp8.quantize_params(model, table, token) is table
    chosen = fp8.quantize_params(model, table, token, where=lambda leaf: "gather" in leaf.uses)
    assert chosen.scale.shape == (10, 1)


def test_where_decides():
    seen = {}

    def where(candidate):
        seen[candidate.path] = candidate.shape, candidate.uses
        return "gather" in candidate.uses

    assert quantized_paths(fp8.quantize_params(tied, PARAMS, jnp.array([1, 2]), where=where)) == [
        "table"
    ]
    assert seen == {"mlp/kernel": ((8, 8), {"dot"}), "table": ((10, 8), {"dot", "gather"})}


def test_recipe():
    x, w = normal(0, (1, 70)), normal(1, (70, 5))
    q = fp8.quantize_params(lambda w, x: x @ w, w, x, recipe="mxfp8")
    assert (q.block, q.scale.dtype) == ((32, 1), E8M0)
