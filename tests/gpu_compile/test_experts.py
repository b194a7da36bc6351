"""What XLA's GPU compiler makes of grouped products."""

import functools
import re

import jax
import pytest
from jax import lax

import jax_fp8 as fp8
from tests.support import BF16, F32
from tests.support.gpu_compiler import GPUS, MIB, Compiled, compile_for, devices, quantized, wide

pytestmark = pytest.mark.gpu_compile

COUNT, K, N = EXPERTS = 64, 2048, 1408
SIZES = wide(COUNT, dtype="int32")
ROWS, TILES, COLUMNS, BLOCKS = (1, None), (1, 128), (1, None, 1), (1, 128, 128)


def rows_of(count, kind):
    return wide(count, K, dtype=kind) if kind in (BF16, F32) else quantized((count, K), kind)


def gradient(product, side):
    def of_one_side(x, w, sizes, cotangent):
        return jax.vjp(lambda x, w: product(x, w, sizes), x, w)[1](cotangent)[side]

    return of_one_side


@functools.cache
def stock_temporary(gpu, rows, side=None):
    """Of `lax.ragged_dot` in bf16, which copies the rows once for each expert."""
    args = wide(rows, K), wide(*EXPERTS), SIZES
    if side is None:
        return compile_for(gpu, lax.ragged_dot, *args).temporary
    return compile_for(gpu, gradient(lax.ragged_dot, side), *args, wide(rows, N)).temporary


def check_many_rows(compiled, rows, stock, types):
    """Shapes are static, so this holds for any group sizes."""
    assert compiled.types == types and len(compiled.products) >= 2
    assert 1 <= sum(each.multiply_adds for each in compiled.products) / (rows * K * N) <= 2.5
    assert compiled.temporary <= stock / 2


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(
    ("lhs", "block"), [(BF16, COLUMNS), (ROWS, COLUMNS), (TILES, BLOCKS)], ids=str
)
def test_many_rows_cost_their_tokens(gpu, lhs, block):
    compiled = compile_for(
        gpu, fp8.ragged_dot, rows_of(8192, lhs), quantized(EXPERTS, block), SIZES
    )
    types = {"fp8" if lhs == ROWS and gpu != "A100" else "bf16"}
    check_many_rows(compiled, 8192, stock_temporary(gpu, 8192), types)


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize(("rows", "lhs"), [(4096, ROWS), (5003, ROWS), (65536, ROWS), (8192, F32)])
def test_any_number_of_many_rows(rows, lhs, triton):
    args = rows_of(rows, lhs), quantized(EXPERTS, COLUMNS), SIZES
    compiled = compile_for("H100", fp8.ragged_dot, *args, triton=triton)
    types = {"f32" if lhs is F32 else "fp8"}
    check_many_rows(compiled, rows, stock_temporary("H100", rows), types)


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize(("recipe", "types"), [("rowwise", {"fp8"}), ("blockwise", {"bf16"})])
@pytest.mark.parametrize("side", [0, 1], ids=["of the rows", "of the weights"])
def test_both_gradients_cost_their_tokens(side, recipe, types, triton):
    rows, step = 8192, gradient(functools.partial(fp8.ragged_dot, recipe=recipe), side)
    args = wide(rows, K), wide(*EXPERTS), SIZES, wide(rows, N)
    compiled = compile_for("H100", step, *args, triton=triton)
    assert not any(each.sums_fast for each in compiled.products)
    if side == 1:
        # A loop takes one later tile a step, and there are fewer of those than the rows can fill.
        later = min(compiled.products, key=lambda each: each.multiply_adds)
        compiled.products += [later] * ((rows - 1) // (later.multiply_adds // (K * N)) - 1)
    check_many_rows(compiled, rows, stock_temporary("H100", rows, side), types)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("block", [COLUMNS, BLOCKS], ids=str)
@pytest.mark.parametrize("rows", [8, 63])
def test_few_rows_read_only_their_experts(gpu, block, rows):
    compiled = compile_for(gpu, fp8.ragged_dot, wide(rows, K), quantized(EXPERTS, block), SIZES)
    assert not compiled.products and compiled.temporary < K * N
    # No step makes anything of all the experts' size, in registers either. A bitcast is a view.
    of_all = re.findall(
        rf"= \w+\[{COUNT},(?:{K},{N}|{N},{K}|{K * N})\]\S* ([\w-]+)\(", compiled.text
    )
    assert "parameter" in of_all and set(of_all) <= {"parameter", "bitcast", "bitcast-convert"}
    assert re.search(rf"\[{rows},(1,)?{K},{N}\]\S* gather\(", compiled.text)


def test_two_gpus_keep_their_own_rows():
    mesh = jax.sharding.Mesh(devices("H100", 2), ("rows",))

    def placed(tree, *spec):
        return jax.tree.map(
            lambda x: x.update(sharding=jax.NamedSharding(mesh, jax.P(*spec))), tree
        )

    args = placed(rows_of(8192, ROWS), "rows"), placed(quantized(EXPERTS, COLUMNS)), placed(SIZES)
    compiled = Compiled(jax.jit(fp8.ragged_dot).lower(*args).compile())
    assert not re.search("all-gather|all-reduce|all-to-all", compiled.text)
    check_many_rows(compiled, 4096, 1024 * MIB, {"fp8"})
