"""Choosing, caching and launching kernels, and what happens when one of them fails."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from jax_fp8._native import cuda as backend
from jax_fp8._src.native import cuda
from tests.support import run_python
from tests.support.cuda_cases import (
    BF16,
    E4M3,
    F32,
    Case,
    gemm_case,
    operand,
    product,
    quantize_case,
    reduce_case,
)
from tests.support.device_model import COMPILER

LHS, RHS = operand("mk", (2, 32), E4M3, (0, 0)), operand("nk", (8, 32), E4M3, (1, 0))
SMALL = gemm_case(LHS, RHS)
SMALL_CLASS = "mma: FP8 by FP8, row scales, 2 to 32 rows, small"
LARGE = gemm_case(operand("mk", (256, 32), E4M3, (1, 0)), RHS)


def check_small(model):
    np.testing.assert_array_equal(model.run(SMALL, "mma")[0], product(LHS, RHS))


@pytest.mark.slow
def test_importing_is_silent_and_opens_neither_library():
    script = (
        "import sys, jax_fp8\n"
        "assert 'cuda.pathfinder' not in sys.modules\n"
        "assert sys.platform != 'linux' or 'libnvrtc' not in open('/proc/self/maps').read()"
    )
    environment = {**os.environ, "JAX_FP8_CUDA": "wgmma"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_auto_uses_a_family_only_in_the_classes_that_it_won(model, monkeypatch):
    monkeypatch.delenv("JAX_FP8_CUDA")
    assert SMALL.request.kernel("cuda") is None
    assert model.controls.compiles == 0
    with pytest.raises(jax.errors.JaxRuntimeError, match="no CUDA kernel.*JAX_FP8_CUDA=auto"):
        check_small(model)

    model.restart(winners=[SMALL_CLASS])
    check_small(model)
    assert LARGE.request.kernel("cuda") is None
    # The preferred family lost, and the next one won.
    model.restart(winners=[SMALL_CLASS, "mma: FP8 by FP8, row scales, 33 to 1024 rows, small"])
    assert LARGE.request.kernel("cuda").startswith("mma")
    monkeypatch.setenv("JAX_FP8_CUDA", "off")
    assert SMALL.request.kernel("cuda") is None


def test_the_choice_limits_the_families(model, monkeypatch):
    assert LARGE.request.kernel("cuda").startswith("wgmma")
    model.run(LARGE, "wgmma")
    monkeypatch.setenv("JAX_FP8_CUDA", "mma")
    model.run(LARGE, "mma")
    monkeypatch.setenv("JAX_FP8_CUDA", "fast")
    with pytest.raises(
        ValueError, match="must be auto, off, cublaslt, cudnn, mma or wgmma, not 'fast'"
    ):
        LARGE.request.kernel("cuda")


def test_a_call_keeps_its_family_whatever_the_environment_says(model, monkeypatch):
    monkeypatch.setenv("JAX_FP8_CUDA", "mma")
    request = LARGE.request.pinned()
    for choice in "off", "wgmma", "nonsense":
        monkeypatch.setenv("JAX_FP8_CUDA", choice)
        model.run(Case(request, LARGE.operands), "mma")
    unknown = request._replace(attributes={**request.attributes, "family": "fast"})
    with pytest.raises(jax.errors.JaxRuntimeError, match="unknown family 'fast'"):
        model.run(Case(unknown, LARGE.operands), "mma")


def without_driver(model, monkeypatch):
    model.restart(winners=[SMALL_CLASS], driver="libabsent.so")


def without_nvrtc(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    model.restart(winners=[SMALL_CLASS], find_nvrtc=cuda._find_nvrtc)


def with_old_driver(model, monkeypatch):
    model.controls.driver_version = 12040


def with_broken_compiler(model, monkeypatch):
    model.plant_fault("KERNEL(jax_fp8_mma", "#error the compiler is broken")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (without_driver, "cannot load the CUDA driver.*libabsent"),
        (without_nvrtc, r"NVRTC was not found; install jax_fp8\[cuda\]"),
        (with_old_driver, "driver is too old: it supports CUDA 12"),
        (with_broken_compiler, "(?s)could not compile.*the compiler is broken"),
    ],
)
def test_a_named_family_raises_and_auto_warns_once(model, monkeypatch, damage, cause):
    model.restart(winners=[SMALL_CLASS])
    damage(model, monkeypatch)
    with pytest.raises(RuntimeError, match=cause):
        SMALL.request.kernel("cuda")
    with pytest.raises(jax.errors.JaxRuntimeError, match=cause):
        check_small(model)

    monkeypatch.setenv("JAX_FP8_CUDA", "auto")
    monkeypatch.setattr(cuda, "_warned", False)
    with pytest.warns(UserWarning, match=cause):
        assert SMALL.request.kernel("cuda") is None
    with warnings.catch_warnings(action="error"):
        assert SMALL.request.kernel("cuda") is None


@pytest.mark.parametrize(
    ("choice", "architecture", "needs"), [("wgmma", 100, "9.0"), ("mma", 75, "8.0 or later")]
)
def test_a_named_family_needs_its_gpu(model, monkeypatch, choice, architecture, needs):
    monkeypatch.setenv("JAX_FP8_CUDA", choice)
    model.controls.architecture = architecture
    with pytest.raises(RuntimeError, match=f"{choice} kernels need compute capability {needs}"):
        SMALL.request.kernel("cuda")


def test_an_invalid_call_is_an_error(model):
    case = gemm_case(LHS, operand("nk", (8, 16), E4M3))
    with pytest.raises(jax.errors.JaxRuntimeError, match="jax_fp8_gemm: contracting axes differ"):
        model.run(case, "mma")


def test_status(model):
    libraries = "driver for CUDA 13.0; NVRTC 13.0; cuBLASLt 13.1"
    assert cuda.status() == f"Model, sm_90, {libraries}; JAX_FP8_CUDA=wgmma"
    without_driver(model, None)
    assert cuda.status().startswith("no GPU (cannot load the CUDA driver")


def test_a_kernel_compiles_once_and_loads_once_a_device(model):
    assert SMALL.request.kernel("cuda") == "mma 8x16 split 1"
    for model.controls.device in (0, 1, 0, 1):
        check_small(model)
    assert (model.controls.compiles, model.controls.module_loads) == (1, 2)
    assert backend.launches() == {"mma 8x16 split 1": 4}


@pytest.mark.parametrize(("kernel", "rows"), [("mma", (17, 23, 31)), ("wgmma", (130, 201, 255))])
def test_one_compile_serves_many_numbers_of_rows(model, kernel, rows):
    for m in rows:
        lhs = operand("mk", (m, 32), E4M3, (1, 0))
        np.testing.assert_array_equal(model.run(gemm_case(lhs, RHS), kernel)[0], product(lhs, RHS))
    assert model.controls.compiles == 1


def test_so_it_does_for_quantizing_and_reducing_rows(model):
    for m in 5, 18, 301:
        x = np.tile(np.arange(1, m + 1, dtype=F32)[:, None], 256)
        _, scale = model.run(quantize_case(x, E4M3, (1, 128)), "quantize")
        np.testing.assert_allclose(scale * 448, x[:, :2], rtol=2.0**-22)
        (largest,) = model.run(reduce_case(x.astype(BF16), "max", (1, 0)), "reduce")
        np.testing.assert_array_equal(largest, x[:, :1].astype(BF16))
    assert model.controls.compiles == 2


def test_only_the_first_initialize_stage_calls_the_driver(model):
    for _ in range(5):
        check_small(model)
    assert model.controls.context_calls == 1 + 5  # Each launch makes one.


@pytest.mark.slow
def test_the_nvrtc_that_jax_loaded_is_used(model, tmp_path):
    """As with jax[cuda12], though the tests' own NVRTC 13 is there to be found."""
    loaded = tmp_path / "libnvrtc.so.12"
    source = 'extern "C" int nvrtcVersion(int* a, int* b) { return *a = 12, *b = 9, 0; }'
    command = [
        COMPILER,
        "-shared",
        "-fPIC",
        f"-Wl,-soname,{loaded.name}",
        "-xc++",
        "-",
        "-o",
        loaded,
    ]
    subprocess.run(command, input=source, text=True, check=True)
    script = (
        f"import ctypes, jax_fp8; ctypes.CDLL({str(loaded)!r})\n"
        "from jax_fp8._src.native import cuda\n"
        f"cuda.configure({model.path!r}); print(cuda.status())"
    )
    assert "NVRTC 12.9" in run_python("-c", script).stdout


@pytest.mark.slow
def test_the_disk_cache_outlives_the_process(model, tmp_path):
    def compiles_after_restart():
        model.controls.compiles = 0
        model.restart(cache=tmp_path / "cache")
        check_small(model)
        return model.controls.compiles

    assert [compiles_after_restart(), compiles_after_restart()] == [1, 0]
    (file,) = (tmp_path / "cache").iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:-100], whole[:-1] + bytes([whole[-1] ^ 1]), b"x" + whole[1:]):
        file.write_bytes(damaged)
        assert [compiles_after_restart(), compiles_after_restart()] == [1, 0]
    assert list((tmp_path / "cache").iterdir()) == [file]


@pytest.mark.slow
def test_a_full_disk_cache_loses_the_kernel_that_was_used_longest_ago(model, tmp_path):
    def compiles(columns, cache_bytes=2**30):
        model.controls.compiles = 0
        model.restart(cache=tmp_path, cache_bytes=cache_bytes)
        gemm_case(LHS, operand("nk", (columns, 32), E4M3, (1, 0))).request.kernel("cuda")
        return model.controls.compiles

    assert [compiles(3), compiles(5), compiles(3)] == [1, 1, 0]
    room = sum(each.stat().st_size for each in tmp_path.iterdir()) * 5 // 4
    (tmp_path / "notes.txt").write_bytes(bytes(2 * room))
    assert [compiles(n, room) for n in (7, 3, 7, 5)] == [1, 0, 0, 1]
    assert (tmp_path / "notes.txt").exists()


def test_each_architecture_has_its_own_cache_entry(model, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_FP8_CUDA", "mma")
    for model.controls.architecture in (80, 89):
        model.restart(cache=tmp_path)
        check_small(model)
    assert model.controls.compiles == len(list(tmp_path.iterdir())) == 2


def test_an_unwritable_cache_costs_only_a_compile(model, tmp_path):
    (tmp_path / "file").touch()
    model.restart(cache=tmp_path / "file" / "cache")
    check_small(model)
    assert model.controls.compiles == 1


def test_products_join_graphs_and_read_scales_on_the_device(model):
    for factor in (0.5, 1, 2):
        lhs = operand("mk", (2, 32), E4M3, (0, 0))
        lhs.scale *= factor
        (result,) = model.run(gemm_case(lhs, RHS), "mma")
        np.testing.assert_array_equal(result, factor * product(LHS, RHS))
    assert (model.controls.graph_replays, model.controls.compiles) == (3, 1)


def test_a_reduction_with_scratch_memory_stays_out_of_graphs(model):
    (total,) = model.run(reduce_case(np.ones(40000, BF16), "sum", (0,)), "reduce two-pass")
    assert (total, model.controls.graph_replays) == (F32(40000), 0)


@pytest.mark.slow
def test_threads_may_race_for_a_new_kernel(model):
    call = model.jit(SMALL.request)
    operands = jax.device_put(SMALL.operands, jax.devices("cpu")[0])

    def work(_):
        return SMALL.request.kernel("cuda"), np.asarray(call(*operands)[0])

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(work, range(32)))
    for _, result in outcomes:
        np.testing.assert_array_equal(result, product(LHS, RHS))
    assert backend.launches() == {outcomes[0][0]: 32}
