"""What XLA's GPU compiler makes of whole steps."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_fp8 as fp8
from examples import llama_model
from tests.support import BF16, F32
from tests.support.gpu_compiler import (
    GPUS,
    MIB,
    SLOT,
    Compiled,
    compile_for,
    devices,
    quantized,
    wide,
)

pytestmark = pytest.mark.gpu_compile

TOKENS, WIDTH, HIDDEN = 8192, 4096, 14336


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("triton", [True, False])
def test_a_rewritten_flax_model_is_no_worse(gpu, triton):
    dense = functools.partial(nn.Dense, dtype=BF16, dot_general_cls=nn.fp8_ops.Fp8DotGeneral)
    model, x = nn.Sequential([dense(HIDDEN), nn.gelu, dense(WIDTH)]), wide(TOKENS, WIDTH)
    params = jax.eval_shape(model.init, jax.random.key(0), x)
    stock, ours = (
        compile_for(gpu, apply, params, x, triton=triton)
        for apply in (model.apply, fp8.rewrite(model.apply, strict=True))
    )
    assert len(ours.products) == 2 and ours.types == {"bf16" if gpu == "A100" else "fp8"}
    assert ours.temporary <= stock.temporary + 8 * SLOT  # Scales and their reciprocals.
    if gpu != "A100" and not triton:
        assert '"BIAS_GELU"' in ours.products[0].line and '"BIAS"' in ours.products[1].line
        assert TOKENS * HIDDEN not in ours.written("bf16")  # The first product writes FP8.


def loss(w, x):
    return jnp.tanh(x @ w).astype(F32).sum()


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
def test_a_training_step(gpu, recipe):
    w, x = wide(WIDTH, WIDTH), wide(TOKENS, WIDTH)
    compiled = compile_for(gpu, jax.grad(fp8.autocast(loss, recipe), (0, 1)), w, x)
    in_fp8 = gpu != "A100" if recipe == "rowwise" else (gpu, recipe) == ("B200", "mxfp8")
    assert len(compiled.products) == 3 and compiled.types == {"fp8" if in_fp8 else "bf16"}
    if recipe == "rowwise":
        assert [each.sums_fast for each in compiled.products].count(True) == in_fp8
    assert max(compiled.written("f32"), default=0) < w.size
    # The layer's result, and bf16 copies of one product's operands.
    assert compiled.temporary <= 3 * 2 * x.size + 8 * MIB


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_each_dense_layer_holds_its_activations_in_fp8(recipe):
    def chain(weights, x):
        return (functools.reduce(jnp.matmul, weights, x).astype(F32) ** 2).mean()

    step, w, x = jax.grad(fp8.autocast(chain, recipe)), wide(512, 512), wide(16384, 512)
    shallow, deep = (compile_for("H100", step, [w] * layers, x).temporary for layers in (4, 12))
    assert (deep - shallow) / 8 <= 0.6 * 2 * x.size


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
def test_a_step_on_two_gpus_gathers_nothing(recipe):
    mesh = jax.sharding.Mesh(devices("B200", 2), ("data",))
    w = wide(WIDTH, WIDTH).update(sharding=jax.NamedSharding(mesh, jax.P()))
    x = wide(TOKENS, WIDTH).update(sharding=jax.NamedSharding(mesh, jax.P("data")))
    step = jax.jit(jax.grad(fp8.autocast(loss, recipe), (0, 1)))
    compiled = Compiled(step.lower(w, x).compile())
    assert compiled.types == {"fp8" if recipe == "rowwise" else "bf16"}
    assert "all-gather" not in compiled.text and "all-to-all" not in compiled.text


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_sharded_weights_are_gathered_in_fp8(recipe):
    mesh = jax.sharding.Mesh(devices("H100", 4), ("data",))
    rows = jax.NamedSharding(mesh, jax.P("data"))
    w, x = wide(WIDTH, WIDTH).update(sharding=rows), wide(TOKENS, WIDTH).update(sharding=rows)

    def sharded_loss(w, x):
        return jnp.tanh(lax.with_sharding_constraint(x @ w, rows)).astype(F32).sum()

    step = jax.jit(jax.grad(fp8.autocast(sharded_loss, recipe), (0, 1)), out_shardings=rows)
    text = step.lower(w, x).compile().as_text()
    gathers = re.findall(r" = (.*?) all-gather(?:-done)?\(", text)
    types = set(re.findall(rf"(\w+)\[{WIDTH},{WIDTH}(?:,1)?\]", " ".join(gathers)))
    assert types and types <= {"u8", "f8e4m3fn"}


def llama_params(block):
    """Two layers of Llama 3 8B, with its embedding."""
    linears = {"self_attn.q": WIDTH, "self_attn.k": 1024, "self_attn.v": 1024, "self_attn.o": WIDTH}
    linears |= {"mlp.gate": HIDDEN, "mlp.up": HIDDEN, "mlp.down": WIDTH}
    params = {"model.embed_tokens.weight": wide(128256, WIDTH), "model.norm.weight": wide(WIDTH)}
    for layer in ("model.layers.0", "model.layers.1"):
        for name, rows in linears.items():
            shape = rows, HIDDEN if name == "mlp.down" else WIDTH
            params[f"{layer}.{name}_proj.weight"] = quantized(shape, block)
        for name in ("input_layernorm", "post_attention_layernorm"):
            params[f"{layer}.{name}.weight"] = wide(WIDTH)
    return params


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("block", [(1, None), (128, 128)], ids=["rows", "blocks"])
def test_llamas_decoding_step_widens_no_weight(gpu, block):
    config = llama_model.Config(2, 8, 128, 1e-5, (1.0,) * 64, "model.embed_tokens")
    step = fp8.rewrite(functools.partial(llama_model.forward, config), strict=True)
    cache = jax.eval_shape(lambda: llama_model.empty_cache(config, 256, BF16))
    tokens, start = wide(1, dtype="int32"), wide(dtype="int32")
    compiled = compile_for(gpu, step, llama_params(block), tokens, start, cache)
    smallest_weight = 1024 * WIDTH
    assert max(compiled.written("bf16") + compiled.written("f32")) < smallest_weight
    assert compiled.temporary < 2 * smallest_weight


def decoding_step(spelling):
    def step(cache, q, new, position):
        if spelling == "a slice":
            k, v = (lax.dynamic_update_slice_in_dim(c, new, position[0], 1) for c in cache)
        else:
            k, v = (c.at[jnp.arange(len(c)), position].set(new[:, 0]) for c in cache)
        visible = jnp.arange(k.shape[1]) <= position[:, None, None, None]
        return jax.nn.dot_product_attention(q, k, v, mask=visible), [k, v]

    return fp8.rewrite(step, strict=True)


@pytest.mark.parametrize(("dtype", "triton"), [(BF16, True), (BF16, False), (F32, False)], ids=str)
@pytest.mark.parametrize("heads", [8, 32, 56], ids=["plain", "groups of 4", "groups of 7"])
@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("spelling", ["a slice", "a position for each"])
def test_a_decoding_step_holds_no_copy_of_the_cache(dtype, triton, heads, batch, spelling):
    slots = 8192
    cache = fp8.quantize_cache(
        [wide(batch, slots, 8, 128, dtype=dtype)] * 2, None, dtype=jnp.float8_e4m3fn
    )
    q, new = (wide(batch, 1, n, 128, dtype=dtype) for n in (heads, 8))
    args = cache, q, new, wide(batch, dtype="int32")
    compiled = compile_for("H100", decoding_step(spelling), *args, donated=0, triton=triton)
    assert max(compiled.written("bf16") + compiled.written("f32")) < cache[0].size / 8
    assert compiled.temporary < 0.5 * cache[0].size


def test_a_paged_step_copies_only_its_pages_and_widens_none():
    def step(pools, q, table, length):
        k, v = (pool[table].reshape(4, -1, 8, 128) for pool in pools)
        return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=length)

    pools = fp8.quantize_cache([wide(4096, 16, 8, 128)] * 2, None, dtype=jnp.float8_e4m3fn)
    args = pools, wide(4, 1, 32, 128), wide(4, 128, dtype="int32"), wide(4, dtype="int32")
    compiled, taken = compile_for("H100", fp8.rewrite(step, strict=True), *args), pools[0].size / 8
    assert max(compiled.written("bf16") + compiled.written("f32")) < taken / 2
    assert compiled.temporary < 3 * taken


def by_hand(q, k, v):
    scores = jnp.einsum("bthd,bshd->bhts", q, k) / jnp.sqrt(jnp.asarray(q.shape[-1], q.dtype))
    visible = jnp.tril(jnp.ones(scores.shape[-2:], bool))
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(jnp.where(visible, scores, -1e9)), v)


def with_f32_softmax(q, k, v):
    scores = jnp.einsum("bthd,bshd->bhts", q, k).astype(F32) * 0.1
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores).astype(v.dtype), v)


ATTENTIONS = {
    "by hand": by_hand,
    "with an f32 softmax": with_f32_softmax,
    "JAX's": functools.partial(jax.nn.dot_product_attention, is_causal=True),
    "Flax's": nn.dot_product_attention,
}


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, BF16) for name in ATTENTIONS), ("by hand", F32)], ids=str
)
def test_attention_on_wide_keys_takes_no_more_memory_than_as_written(name, dtype, triton):
    def layer(q, k, v, x, w):
        return ATTENTIONS[name](q, k, v), x @ w

    vectors, x = [wide(1, 4096, 32, 128, dtype=dtype)] * 3, wide(64, 128)
    args = *vectors, x, quantized((128, 128), (None, 1))
    assert sum("softmax" in dot.epilogue for dot in fp8.explain(layer)(*args).dots) == 1
    ours = compile_for("H100", fp8.rewrite(layer), *args, triton=triton)
    stock = compile_for("H100", layer, *vectors, x, wide(128, 128), triton=triton)
    assert ours.temporary <= stock.temporary
