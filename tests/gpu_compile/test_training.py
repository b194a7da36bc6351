"""Training steps of Llama-8B's sizes, compiled for an H100."""

import math
import re
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

import jax_fp8 as fp8
from benchmarks import training_estimates
from benchmarks.gpu_estimates import Program
from benchmarks.llama_blocks import HIDDEN, WIDTH
from tests.support import F32
from tests.support.gpu_compiler import Compiled, compile_for, devices, wide

pytestmark = pytest.mark.gpu_compile

TOKENS = 8192


def compiled(case, name):
    function, args = training_estimates.CASES[case]()[name]
    return compile_for("H100", function, *args, triton=False)


def test_saving_fp8_takes_a_third_off_the_memory_of_three_blocks():
    stock, ours = (compiled("Three blocks", name) for name in ("bf16", '"rowwise", save="fp8"'))
    assert ours.types == {"fp8"} and 1.5 * ours.temporary <= stock.temporary


def test_the_loop_over_microbatches_neither_quantizes_nor_transposes_a_weight():
    program = Program(compiled("Four microbatches, under remat", "and `rewrite`").text)
    (loop,) = (op for op in program.computations["entry"].values() if op.kind == "while")
    kernels = [
        op for op in program.computations[loop.callee("body")].values() if op.kind == "fusion"
    ]
    large = [dtype for op in kernels for dtype, x in op.results if math.prod(x) == WIDTH * HIDDEN]
    assert large == ["bf16"] * 3  # Each gradient is scaled and added to its sum in one pass.


def test_lora_makes_no_wide_copy_of_its_base():
    step = compiled("LoRA", '"rowwise", on an FP8 base')
    large = [each for each in step.products if each.multiply_adds >= TOKENS * WIDTH * 1024]
    assert len(large) >= 12 and {each.operands for each in large} == {("fp8", "fp8")}
    assert WIDTH * HIDDEN not in step.written("bf16") + step.written("f32")


def test_the_estimate_of_one_product_and_one_pass():
    def function(x, w):
        return jnp.sin(lax.optimization_barrier(x @ w))

    text = compile_for(
        "H100", function, wide(TOKENS, WIDTH), wide(WIDTH, HIDDEN), triton=False
    ).text
    totals, moved = Program(text).totals(), 2 * 2 * TOKENS * HIDDEN
    assert (totals["wide products"], totals["bytes"]) == (1, moved)
    assert totals["seconds"] == pytest.approx(2 * TOKENS * WIDTH * HIDDEN / 765e12 + moved / 3e12)


def large_collectives(loss, mesh, specs):
    """By kind, the bytes that those of more than scales put out."""
    shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH), (TOKENS, WIDTH)
    placed = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    args = [wide(*shape).update(sharding=x) for shape, x in zip(shapes, placed, strict=True)]
    step = jax.jit(jax.grad(loss, (0, 1, 2, 3)), out_shardings=placed)
    text, found = Compiled(step.lower(*args).compile()).text, Counter()
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    for ops in Program(text).computations.values():
        for op in ops.values():
            if kind := re.fullmatch(rf"({kinds})(-done)?", op.kind):
                large = op._replace(results=[x for x in op.results if math.prod(x[1]) > 2**20])
                found[kind[1]] += large.bytes
    return +found


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
@pytest.mark.parametrize("tokens", [P(), P("model")], ids=["tensor", "tensor and sequence"])
@pytest.mark.parametrize(
    "kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str
)
def test_tensor_parallelism_has_the_collectives_of_bf16(kind, tokens, recipe):
    mesh = jax.sharding.Mesh(devices("H100", 4), ("model",), (kind,))
    place = jax.reshard if mesh.explicit_axes else lax.with_sharding_constraint
    whole, split = (jax.NamedSharding(mesh, spec) for spec in (P(), tokens))

    def loss(gate, up, down, x):
        x = place(x, whole)
        hidden = jax.nn.silu(x @ gate) * (x @ up)
        y = jnp.dot(hidden, down, out_sharding=split if mesh.explicit_axes else None)
        return jnp.square(place(y, split).astype(F32)).sum()

    specs = P(None, "model"), P(None, "model"), P("model"), tokens
    stock, ours = (large_collectives(f, mesh, specs) for f in (loss, fp8.autocast(loss, recipe)))
    assert ("reduce-scatter" in stock) == (tokens != P())
    assert ours.keys() == stock.keys() and all(ours[kind] <= stock[kind] for kind in stock)
