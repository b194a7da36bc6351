"""The weight gradient of a grouped product."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from jax_fp8 import ffi
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.recipes import NAMED
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.row_groups import (
    GroupGemm,
    GroupGemmArgs,
    GroupQuantize,
    GroupQuantizeArgs,
)
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F32,
    assert_product,
    bits,
    calls,
    compiled,
    f64,
    normal,
    run_on_kernels,
)
from tests.support.meshes import collectives, put
from tests.support.recipes import ALL_FP8, by_spec
from tests.support.residuals import saved

ROWS, DEPTH, COLUMNS = 336, 72, 40
SIZES = np.int32([150, 0, 1, 33, 7, 131])
STARTS = np.cumsum([0, *SIZES])


def uneven(seed, columns, dtype=F32):
    """The groups differ by more than FP8's range, and the rows past them are NaN."""
    x = normal(seed, (ROWS, columns))
    x[: STARTS[-1]] *= np.repeat(10.0 ** np.array([-7, 0, 5, 0, 3, -3]), SIZES)[:, None]
    x[STARTS[-1] :] = np.nan
    return x.astype(dtype)


EXPERTS = normal(0, (len(SIZES), DEPTH, COLUMNS))


def weight_gradient(recipe, x, g, sizes=SIZES, experts=EXPERTS):
    product = functools.partial(fp8.ragged_dot, x, group_sizes=sizes, recipe=recipe)
    return jax.vjp(product, experts.astype(x.dtype))[1](g)[0]


def assert_each_expert_alone(gradient, name, x, g):
    recipe = NAMED[name]
    for result, start, end in zip(np.asarray(gradient), STARTS, STARTS[1:], strict=False):
        lhs, rhs = x[start:end].T, g[start:end].T
        if start == end:
            assert_array_equal(bits(result), 0)
            continue
        if not recipe.wide:
            lhs, rhs = by_spec(lhs, recipe.activation), by_spec(rhs, recipe.gradient)
        assert_product(result, "km,nm->kn", lhs, rhs)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("recipe", NAMED)
def test_each_expert_is_quantized_and_multiplied_alone(level, recipe, dtype):
    x, g = uneven(1, DEPTH, dtype), uneven(2, COLUMNS, dtype)
    gradient = functools.partial(weight_gradient, recipe)
    assert_each_expert_alone(run_on_kernels(jax.jit(gradient), x, g), recipe, x, g)
    assert calls(gradient, x, g) == 1 and " dot(" not in compiled(gradient, x, g)


@pytest.mark.parametrize("recipe", ALL_FP8)
def test_the_rows_are_saved_in_fp8(recipe):
    x = uneven(1, DEPTH, BF16)
    product = functools.partial(fp8.ragged_dot, x, group_sizes=SIZES, recipe=recipe)
    assert max(saved(product, EXPERTS.astype(BF16))) == x.size


@pytest.mark.parametrize(("given", "meant"), [((-3, 2, 1), (0, 2, 1)), ((4, 99, 1), (4, 2, 0))])
def test_sizes_out_of_range_are_clamped(given, meant):
    x, g = normal(1, (6, DEPTH)), normal(2, (6, COLUMNS))
    results = [weight_gradient("mxfp8", x, g, np.int32(s), EXPERTS[:3]) for s in (given, meant)]
    assert_array_equal(*results)


def test_nan_in_one_experts_rows_stays_in_its_gradient():
    x, g = uneven(1, DEPTH), uneven(2, COLUMNS)
    x[0, 0] = np.nan
    gradient = np.asarray(weight_gradient("tensorwise", x, g))
    assert np.isnan(gradient[0]).all() and np.isfinite(gradient[1:]).all()


BLOCKS = [(None, None), (None, 1), (32, 1), (128, 16), (5, 7)]


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("scale_dtype", [F32, E8M0], ids=str)
def test_the_kernels_agree_with_the_default_lowerings(level, block, scale_dtype):
    quantize, x = GroupQuantize(E4M3FN, scale_dtype, block), uneven(1, DEPTH, BF16)
    args = GroupQuantizeArgs(jnp.asarray(x), jnp.asarray(SIZES))
    for device in Device("cpu"), Device("cuda", 90):
        expected = jax.jit(functools.partial(quantize.default, device))(args)
        for actual, each in zip(run_on_kernels(quantize.bind, args), expected, strict=True):
            assert_array_equal(bits(actual), bits(each))

    operands = (quantize.apply(Operand.of(each), SIZES) for each in (x, uneven(2, COLUMNS, BF16)))
    gemm, args = GroupGemm(F32), GroupGemmArgs(*operands, jnp.asarray(SIZES))
    (actual,) = run_on_kernels(gemm.bind, args)
    # A GPU rounds each scaled operand to bf16, unless it can scale the sums.
    rounds = block[0] is not None and scale_dtype == F32
    for device, bound in (Device("cpu"), 1e-6), (Device("cuda", 90), 2**-8 if rounds else 1e-6):
        (expected,) = jax.jit(functools.partial(gemm.default, device))(args)
        for a, b in zip(f64(actual), f64(expected), strict=True):
            assert np.linalg.norm(a - b) <= bound * np.linalg.norm(b)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mxfp8"])
@pytest.mark.parametrize("split", [("x", None), (None, "y"), (("x", "y"), None)], ids=str)
def test_on_a_mesh(mesh, split, recipe):
    x, g = uneven(1, DEPTH), uneven(2, COLUMNS)
    spec = NAMED[recipe]
    quantizers = [
        GroupQuantize(each.dtype, each.scale_dtype, (each.block or (None, None))[::-1])
        for each in (spec.activation, spec.gradient)
    ]

    def gradient(*arrays):
        lhs, rhs = (
            op.apply(Operand.of(a), SIZES) for op, a in zip(quantizers, arrays, strict=True)
        )
        return GroupGemm(F32).bind(GroupGemmArgs(lhs, rhs, SIZES))[0]

    args = put(x, *split), put(g, split[0])
    assert_each_expert_alone(run_on_kernels(jax.jit(gradient), *args), recipe, x, g)
    if split[0]:
        assert set(collectives(gradient, *args)) == {"all-reduce"}


def test_a_step_on_sharded_tokens(mesh):
    if mesh.explicit_axes:
        step = jax.shard_map(
            lambda x, g, w: weight_gradient("rowwise", x, g, SIZES, w),
            in_specs=jax.P(),
            out_specs=jax.P(),
        )
        args = put(uneven(1, DEPTH)), put(uneven(2, COLUMNS)), put(EXPERTS)
    else:
        step = functools.partial(weight_gradient, "rowwise")
        args = put(uneven(1, DEPTH), "x"), put(uneven(2, COLUMNS), "x")
    gradient = run_on_kernels(jax.jit(step), *args)
    assert_each_expert_alone(gradient, "rowwise", *map(np.asarray, args[:2]))


def test_vmap_over_sizes_and_rows():
    xs, g = normal(1, (2, ROWS, DEPTH)), normal(2, (ROWS, COLUMNS))
    sizes = np.stack([SIZES, SIZES[::-1]])
    gradient = functools.partial(weight_gradient, "blockwise")
    mapped = jax.vmap(gradient, (0, None, 0))(xs, g, sizes)
    assert_array_equal(mapped, [gradient(x, g, each) for x, each in zip(xs, sizes, strict=True)])


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_second_order(recipe):
    x = normal(1, (ROWS, DEPTH))

    def dense(x, w, sizes):
        """JAX has no second derivative of its own grouped product."""
        member = np.repeat(np.eye(len(sizes) + 1, len(sizes)), [*sizes, ROWS - sum(sizes)], 0)
        return jnp.einsum("mg,mk,gkn->mn", member.astype(F32), x, w)

    def penalty(product, x, w):
        gradients = jax.grad(lambda x, w: jnp.square(product(x, w, SIZES)).sum(), (0, 1))(x, w)
        return sum(jnp.square(each).mean() for each in gradients)

    ours, stock = (
        jax.jit(jax.grad(functools.partial(penalty, product), (0, 1)))(x, EXPERTS)
        for product in (functools.partial(fp8.ragged_dot, recipe=recipe), dense)
    )
    for a, b in zip(ours, stock, strict=True):
        assert np.linalg.norm(a - b) < 0.1 * np.linalg.norm(b)


def test_fp8_rows_are_used_as_they_are():
    x, g = fp8.quantize(normal(1, (ROWS, DEPTH)), block=(1, None)), normal(2, (ROWS, COLUMNS))
    ours, stock = (
        jax.vjp(lambda w, f=f, x=x: f(x, w, SIZES), EXPERTS)[1](g)[0]
        for f, x in ((fp8.ragged_dot, x), (lax.ragged_dot, x.dequantize()))
    )
    assert_allclose(ours, stock, atol=1e-4)


@pytest.mark.parametrize("order", ["grad of autocast", "autocast of grad"])
def test_autocast_runs_all_three_products_on_the_kernels(order):
    def loss(w, x):
        return jnp.sin(lax.ragged_dot(x, w, SIZES) / 8).sum()

    cast, gradient = functools.partial(fp8.autocast, where=lambda _: True), jax.grad(loss, (0, 1))
    ours = jax.grad(cast(loss), (0, 1)) if order == "grad of autocast" else cast(gradient)
    x = normal(1, (ROWS, DEPTH))
    assert calls(ours, EXPERTS, x) == 3 and " dot(" not in compiled(ours, EXPERTS, x)
    assert [dot.fused for dot in fp8.explain(ours)(EXPERTS, x).dots].count(True) == 3
    for a, b in zip(ours(EXPERTS, x), gradient(EXPERTS, x), strict=True):
        assert np.linalg.norm(a - b) < 0.08 * np.linalg.norm(b)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lhs_block": [32, 1]}, "has 6 rows, but 336 rows in 6 groups .* need 16"),
        ({"lhs_block": None}, "with a block of two sizes"),
        ({"lhs_contracting": [1]}, "two matrices that contract their rows"),
    ],
)
def test_a_direct_call_is_checked(change, message):
    lists = {"lhs_contracting": [0], "rhs_contracting": [0], "lhs_block": [0, 1], **change}
    attributes = {name: ffi.int_array(value) for name, value in lists.items() if value}
    call = jax.ffi.ffi_call(ffi.GEMM, jax.ShapeDtypeStruct(EXPERTS.shape, F32))
    args = normal(0, (ROWS, DEPTH), E4M3FN), normal(1, (6, DEPTH)), normal(2, (ROWS, COLUMNS))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        roles = "lhs lhs_scale rhs group_sizes"
        call(*args, SIZES, version=1, operands=roles, **attributes).block_until_ready()
