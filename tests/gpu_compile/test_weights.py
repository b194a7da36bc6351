"""No program that is compiled for an H100 copies or widens a prepacked [K, N] weight."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jax_fp8 as fp8
from tests.support.gpu_compiler import Compiled, devices, wide

pytestmark = pytest.mark.gpu_compile

WIDTH, LAYERS, ROWS = 8192, 4, 64
# Whether the activations are FP8 too, and whether XLA may use Triton in place of cuBLASLt.
RUNNERS = {"weight only": (False, True), "Triton": (True, True), "cuBLASLt": (True, False)}
with_each_runner = pytest.mark.parametrize("runner", RUNNERS)


def one_gpu():
    return jax.sharding.make_single_device_sharding(devices("H100")[0])


def layer(w, x):
    return x @ w


def layers(stack, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]


def arguments(function, shape, of_weight=None, of_rows=None, **options):
    of_weight, of_rows = of_weight or one_gpu(), of_rows or one_gpu()
    w, x = wide(*shape).update(sharding=of_weight), wide(ROWS, WIDTH).update(sharding=of_rows)
    return fp8.quantize_params(function, w, x, where=lambda _: True, **options), x


def in_fp8(function, runner):
    both = RUNNERS[runner][0]
    return fp8.autocast(function, where=lambda _: True) if both else fp8.rewrite(function)


def compile_with(runner, jitted, *args):
    options = {"xla_gpu_enable_triton_gemm": RUNNERS[runner][1]}
    return Compiled(jitted.lower(*args).compile(compiler_options=options))


def assert_no_copy(compiled, runner, size=WIDTH * WIDTH):
    assert compiled.types == {"fp8" if RUNNERS[runner][0] else "bf16"}
    assert compiled.temporary < size / 2


@with_each_runner
def test_under_jit(runner):
    args = arguments(layer, (WIDTH, WIDTH))
    assert_no_copy(compile_with(runner, jax.jit(in_fp8(layer, runner)), *args), runner)


def test_cublas_copies_a_weight_that_is_not_prepacked():
    args = arguments(layer, (WIDTH, WIDTH), prepack=False)
    compiled = compile_with("cuBLASLt", jax.jit(in_fp8(layer, "cuBLASLt")), *args)
    assert compiled.temporary >= WIDTH * WIDTH


@with_each_runner
def test_under_scan(runner):
    """XLA takes each layer out of any stack. The stack itself must stay where it lies."""
    args = arguments(layers, (LAYERS, WIDTH, WIDTH))
    compiled = compile_with(runner, jax.jit(in_fp8(layers, runner)), *args)
    assert_no_copy(compiled, runner, LAYERS * WIDTH * WIDTH)


@with_each_runner
def test_under_scan_without_rewrite(runner):
    recipe = "rowwise" if RUNNERS[runner][0] else None

    def own(stack, x):
        return lax.scan(lambda x, w: (jnp.tanh(fp8.dot(x, w, recipe=recipe)), None), x, stack)[0]

    compiled = compile_with(runner, jax.jit(own), *arguments(layers, (LAYERS, WIDTH, WIDTH)))
    assert_no_copy(compiled, runner, LAYERS * WIDTH * WIDTH)


@with_each_runner
def test_a_stack_in_a_python_loop(runner):
    def unrolled(stack, x):
        for i in range(LAYERS):
            x = jnp.tanh(x @ stack[i])
        return x

    args = arguments(unrolled, (LAYERS, WIDTH, WIDTH))
    compiled = compile_with(runner, jax.jit(in_fp8(unrolled, runner)), *args)
    assert_no_copy(compiled, runner, LAYERS * WIDTH * WIDTH)


@with_each_runner
def test_in_a_loop(runner):
    def steps(w, x):
        return lax.fori_loop(0, 5, lambda _, x: jnp.tanh(x @ w), x)

    args = arguments(steps, (WIDTH, WIDTH))
    assert_no_copy(compile_with(runner, jax.jit(in_fp8(steps, runner)), *args), runner)


@with_each_runner
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_under_scan_on_a_mesh(runner, kind):
    mesh = jax.sharding.Mesh(devices("H100", 2), ("x",), axis_types=(kind,))
    split, whole = jax.NamedSharding(mesh, P(None, None, "x")), jax.NamedSharding(mesh, P())

    def gathering(stack, x):
        gather = jax.reshard if mesh.explicit_axes else lax.with_sharding_constraint
        return lax.scan(lambda x, w: (gather(jnp.tanh(x @ w), whole), None), x, stack)[0]

    args = arguments(gathering, (LAYERS, WIDTH, WIDTH), split, whole)
    compiled = compile_with(runner, jax.jit(in_fp8(gathering, runner)), *args)
    assert_no_copy(compiled, runner, LAYERS * WIDTH * WIDTH / 2)


@with_each_runner
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=str)
def test_on_a_mesh(runner, spec):
    mesh = jax.sharding.Mesh(devices("H100", 2), ("x",))
    split, whole = jax.NamedSharding(mesh, spec), jax.NamedSharding(mesh, P())
    w, x = arguments(layer, (WIDTH, WIDTH), split, whole)
    step = jax.jit(in_fp8(layer, runner), in_shardings=(fp8.shardings(w, split), whole))
    assert_no_copy(compile_with(runner, step, w, x), runner, WIDTH * WIDTH / 2)


@with_each_runner
def test_a_donated_weight_comes_back_where_it_lay(runner):
    w, x = arguments(layer, (WIDTH, WIDTH))
    step = jax.jit(
        in_fp8(lambda w, x: (w, x @ w), runner),
        donate_argnums=0,
        out_shardings=(fp8.shardings(w, one_gpu()), one_gpu()),
    )
    compiled = compile_with(runner, step, w, x)
    assert_no_copy(compiled, runner)
    assert not re.search(rf"u8\[{WIDTH},{WIDTH}\]\S* (copy|transpose)\(", compiled.text)
