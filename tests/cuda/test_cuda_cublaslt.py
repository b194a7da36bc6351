"""Products on cuBLASLt: on a stand-in that enforces its rules, or under `make test-gpu` on it."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from jax_fp8._native import cuda as backend
from jax_fp8._src.native import cuda
from jax_fp8._src.primitives.device import Device
from tests.support.cuda_cases import (
    BF16,
    E4M3,
    E4M3UZ,
    E5M2,
    E8M0,
    F16,
    F32,
    Case,
    f64,
    gemm_case,
    operand,
    product,
)

pytestmark = pytest.mark.on_gpu

ON_GPU = os.environ.get("JAX_FP8_TEST_GPU") == "1"
on_the_model = pytest.mark.skipif(ON_GPU, reason="it changes the model")
ROWS, TILES, BLOCKS = (1, 0), (1, 128), (128, 128)
PROMOTED = {"precision": "HIGHEST"}


@pytest.fixture
def library(run, monkeypatch):
    """Runs a case as a lowering would."""
    if backend.device()[1] != 90:
        pytest.skip("these scales need a Hopper GPU")
    monkeypatch.setenv("JAX_FP8_CUDA", "cublaslt")

    def run_pinned(case, kernel="cublaslt"):
        result, _ = run(Case(case.request.pinned(), case.operands), kernel)
        return result

    return run_pinned


def sides(m, n, k, lhs, rhs):
    return operand("mk", (m, k), *lhs), operand("nk", (n, k), *rhs)


SMALL = sides(36, 16, 256, [E4M3, TILES], [E4M3, BLOCKS])
# name: the scales as the library gets them, then M, N, K, each side, and other arguments.
EXACT = {
    "whole blocks": ("tiles by blocks", 128, 256, 512, [E4M3, TILES], [E4M3, BLOCKS], {}),
    "five steps": ("tiles by blocks", 44, 400, 640, [E5M2, TILES], [E4M3, BLOCKS], {}),
    "a partial step": ("tiles by blocks", 132, 144, 272, [E4M3, TILES], [E5M2, BLOCKS], {}),
    "blocks on the left": ("blocks by tiles", 260, 48, 384, [E4M3, BLOCKS], [E4M3, TILES], {}),
    "tiles on both sides": ("tiles by tiles", 36, 48, 384, [E4M3, TILES], [E4M3, TILES], {}),
    "blocks on both sides": ("tiles by blocks", 200, 160, 256, [E4M3, BLOCKS], [E4M3, BLOCKS], {}),
    "other scale dtypes": (
        "tiles by tiles",
        *(40, 32, 512, [E4M3, (3, 256), E8M0], [E4M3, (5, 0), BF16], {}),
    ),
    "one side unscaled": ("tiles by blocks", 40, 144, 256, [E4M3, TILES], [E4M3], {}),
    "rows": ("rows by rows", 52, 80, 208, [E5M2, ROWS], [E4M3, ROWS], PROMOTED),
    "rows by one scale": ("rows by rows", 52, 80, 208, [E4M3, ROWS], [E4M3, (0, 0)], PROMOTED),
}


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("name", EXACT)
def test_small_integers_are_exact(library, name, dtype):
    scales, *sizes, others = EXACT[name]
    lhs, rhs = sides(*sizes)
    result = library(gemm_case(lhs, rhs, results=[dtype], **others), f"cublaslt {scales}")
    np.testing.assert_array_equal(f64(result), f64(product(lhs, rhs).astype(dtype)), strict=True)


@pytest.mark.parametrize("block", [ROWS, TILES])
def test_small_terms_survive_a_large_one(library, block):
    lhs, rhs = sides(36, 16, 8192, [E4M3, block], [E4M3, block])
    for side in lhs, rhs:
        side.data[:], side.scale[:] = np.array([256] + [0] * 127 + [0.5] * 8064, E4M3), 1
    np.testing.assert_array_equal(library(gemm_case(lhs, rhs, **PROMOTED)), 67552)


def test_a_nan_stays_in_its_row_and_column(library):
    lhs, rhs = sides(40, 144, 272, [E4M3, TILES], [E4M3, TILES])
    lhs.data[3, 271], rhs.scale[130, 0] = np.nan, np.nan
    np.testing.assert_array_equal(library(gemm_case(lhs, rhs)), product(lhs, rhs))


@pytest.mark.parametrize(
    ("sizes", "others", "reason"),
    [
        ((64, 64, 256, [E5M2, TILES], [E5M2, TILES]), {}, "both operands are e5m2"),
        ((64, 64, 256, [E4M3UZ, TILES], [E4M3, TILES]), {}, "neither e4m3fn nor e5m2"),
        ((64, 64, 256, [E4M3, (1, 32)], [E4M3, TILES]), {}, "not a multiple of 128"),
        ((32, 64, 256, [E4M3, TILES], [E4M3, TILES]), {}, "too few rows"),
        ((66, 64, 256, [E4M3, TILES], [E4M3, TILES]), {}, "multiple of 4"),
        ((64, 72, 256, [E4M3, TILES], [E4M3, TILES]), {}, "N or K of 16"),
        ((64, 64, 256, [E4M3, ROWS], [E4M3, ROWS]), {}, "need not be promoted"),
        ((64, 64, 256, [E4M3, (0, 0)], [E4M3]), PROMOTED, "one scale"),
        ((64, 64, 256, [E4M3, TILES], [E4M3]), {"epilogue": "neg acc; out v0"}, "epilogue"),
        ((64, 64, 256, [E4M3, TILES], [E4M3]), {"precision": "F32_F32_F32"}, "true f32 sums"),
    ],
)
def test_a_declined_call_has_a_reason(sizes, others, reason):
    request = gemm_case(*sides(*sizes), **others).request
    assert reason in backend.plan(request.describe(), "cublaslt", 90, 132)["declined"]


def test_a_call_must_bring_a_workspace_that_is_large_enough(library, run):
    case = gemm_case(*SMALL)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no CUDA kernel takes this call"):
        run(case, "cublaslt")
    request = case.request.pinned()
    short = request._replace(results=(request.results[0], jax.ShapeDtypeStruct((999,), np.uint8)))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"must have \d+ bytes, not 999"):
        run(Case(short, case.operands), "cublaslt")


@on_the_model
def test_it_joins_graphs_and_has_a_handle_for_each_device(library, model):
    for model.controls.device in (0, 1, 0):
        np.testing.assert_array_equal(library(gemm_case(*SMALL)), product(*SMALL))
    assert model.controls.graph_replays == 3


@on_the_model
@pytest.mark.parametrize(
    ("find", "replacement"), [("ceil_div(kSteps, 4) * 4", "kSteps"), ("128 * step", "0")]
)
def test_a_wrong_layout_shows(library, model, find, replacement):
    model.plant_fault(find, replacement)
    lhs, rhs = sides(*EXACT["five steps"][1:-1])
    assert not np.array_equal(library(gemm_case(lhs, rhs)), product(lhs, rhs))


@on_the_model
def test_what_the_library_declines_goes_to_the_next_family(model, monkeypatch):
    monkeypatch.delenv("JAX_FP8_CUDA")
    shapes = "FP8 by FP8, block scales, 33 to 1024 rows, small"
    model.restart(winners=[f"cublaslt: {shapes}", f"wgmma: {shapes}"])
    assert gemm_case(*SMALL).request.kernel("cuda").startswith("cublaslt")
    model.controls.cublas_declines = True
    assert gemm_case(*SMALL).request.kernel("cuda").startswith("wgmma")


@on_the_model
def test_an_old_library_is_named(model, monkeypatch):
    monkeypatch.setenv("JAX_FP8_CUDA", "cublaslt")
    model.controls.cublas_version = 12_08_04
    assert not cuda.has_cublaslt()
    with pytest.raises(RuntimeError, match=r"cuBLASLt 12\.8 is too old: 12\.9 is needed"):
        gemm_case(*SMALL).request.kernel("cuda")


@pytest.fixture
def as_hopper(library, monkeypatch):
    """Runs a user's function, and gives its result and the kernels that it launched."""
    if not ON_GPU:
        ffi_call = jax.ffi.ffi_call
        monkeypatch.setattr(Device, "of", lambda *_: Device.nvidia(90))
        monkeypatch.setattr(
            jax.ffi, "ffi_call", lambda name, *args, **kw: ffi_call(f"model_{name}", *args, **kw)
        )

    def run(function, *args):
        before = backend.launches()
        result = jax.device_get(jax.jit(function)(*args))
        return result, {name for name, n in backend.launches().items() if n != before.get(name)}

    jax.clear_caches()
    yield run
    jax.clear_caches()


def array(axes, shape, block):
    made = operand(axes, shape, E4M3, block)
    return fp8.Fp8Array(made.data, made.scale, block), made.value()


@pytest.mark.parametrize("block", [(1, 1, 128), (1, 16, 128)])
def test_any_rows_layout_and_epilogue_reach_it(as_hopper, block):
    """Three sequences of 13, a weight as Flax holds it, and a stack that a loop walks."""
    (x, x_value), (w, w_value) = (
        array("bmk", (3, 13, 256), block),
        array("gkn", (2, 256, 144), (1, *BLOCKS)),
    )
    bias = np.arange(144, dtype=F32)

    def layers(x, stack):
        return jax.lax.map(lambda w: jax.nn.relu(x @ w + bias), stack)

    result, kernels = as_hopper(fp8.rewrite(layers, strict=True), x, w)
    assert kernels == {"cublaslt tiles by blocks"}
    np.testing.assert_array_equal(result, np.maximum(x_value @ w_value[:, None] + bias, 0))


def test_all_three_products_of_the_blockwise_recipe_reach_it(as_hopper):
    """With 448 in each block every scale is 1, and every sum of zeros and ones is exact."""
    rng = np.random.default_rng(0)
    x, w, cotangent = (rng.integers(0, 2, (256, 256)).astype(F32) * 448 for _ in range(3))

    def products(x, w, cotangent):
        y, pull_back = jax.vjp(lambda x, w: fp8.dot(x, w, recipe="blockwise"), x, w)
        return jnp.stack([y, *pull_back(cotangent)])

    result, kernels = as_hopper(products, x, w, cotangent)
    assert kernels == {"cublaslt tiles by blocks", "cublaslt tiles by tiles"}
    np.testing.assert_allclose(result, [x @ w, cotangent @ w.T, x.T @ cotangent], rtol=2.0**-20)
