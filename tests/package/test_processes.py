"""What needs a process of its own: imports, the environment, caches, hosts and memory."""

import os
import re
import shutil
import socket
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import jax_fp8 as fp8
from jax_fp8 import _native
from tests.support import run_python

PRELUDE = "import sys, jax, jax.numpy as jnp, numpy as np, jax_fp8 as fp8\n"


def test_self_check():
    report = run_python("-m", "jax_fp8").stdout
    line = next(x for x in report.splitlines() if x.startswith(f"  {_native.cpu_level()}:"))
    products = "stream_nk", "stream_kn", "staged_nk", "staged_kn", "blocked_f32"
    for kernel in *products, "reduce", "quantize", "dequantize":
        assert f" {kernel} ok" in line
    assert "GPU: " in report and "XLA's lowering" not in line


def test_self_check_fails_on_a_wrong_result():
    broken = (
        PRELUDE + "fp8.max = fp8.min; import runpy; runpy.run_module('jax_fp8', {}, '__main__')"
    )
    process = run_python("-c", broken, check=False)
    assert process.returncode == 1 and "reduce FAILED" in process.stdout


def test_the_report_without_a_cpu_backend():
    """With the CPU standing in for the one platform that JAX was told to use."""
    code = """
jax.default_backend(); jax.config.update('jax_platforms', 'cuda'); del jax.devices
import runpy; runpy.run_module('jax_fp8', {}, '__main__')
"""
    report = run_python("-c", PRELUDE + code).stdout
    assert "not checked, since JAX_PLATFORMS is cuda" in report and "GPU: " in report


def test_the_report_when_jax_cannot_start():
    process = run_python("-m", "jax_fp8", check=False, JAX_PLATFORMS="absent")
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert "JAX FAILED to start with JAX_PLATFORMS=absent" in process.stdout


def test_an_unbuilt_clone_does_not_hide_the_installed_package(tmp_path):
    package, clone, site = Path(fp8.__file__).parent, tmp_path / "clone", tmp_path / "site"
    shutil.copytree(package, clone / "jax_fp8", ignore=shutil.ignore_patterns("*.so"))
    shutil.copytree(package, site / "jax_fp8")
    # An editable install keeps the extension apart from the sources.
    shutil.copy(_native.__file__, site / "jax_fp8")
    # Without `site`, no editable install gets to redirect the imports.
    code = "-S", "-c", "import jax_fp8 as fp8; print(fp8.load.__code__.co_filename)"
    libraries = sysconfig.get_path("purelib")
    process = run_python("-B", *code, cwd=clone, PYTHONPATH=f"{site}{os.pathsep}{libraries}")
    assert Path(process.stdout.strip()).is_relative_to(site)


def test_import_is_silent_and_starts_no_backend():
    process = run_python(
        "-c", PRELUDE + "fp8.ffi.register(); jax.config.update('jax_num_cpu_devices', 3)"
    )
    assert process.stdout + process.stderr == ""


def test_the_environment_picks_the_level():
    code = PRELUDE + "x = np.ones((2, 2), 'float8_e5m2'); print(fp8.explain(jnp.dot)(x, x))"
    assert "kernel: portable " in run_python("-c", code, JAX_FP8_CPU_ISA="portable").stdout


USABLE = [name for name, usable in _native.cpu_levels() if usable]
BEST = [name for name in USABLE if not name.endswith("-model")][-1]
if BEST == "avx512" and "GenuineIntel" in Path("/proc/cpuinfo").read_text():
    BEST = "avx512f"


def test_the_default_level_is_the_best_that_the_machine_has():
    process = run_python("-c", PRELUDE + "print(fp8._native.cpu_level())", JAX_FP8_CPU_ISA="")
    assert (process.stdout.strip(), process.stderr) == (BEST, "")


TWO_PRODUCTS = """
for rows in 3, 40:
    x, w = np.ones((rows, 64), 'bfloat16'), np.full((64, 48), -2.0**-9, 'float8_e4m3fn')
    assert (fp8.dot(x, w) == -1 / 8).all()
print(fp8._native.cpu_level())
"""


@pytest.mark.slow
@pytest.mark.skipif("amx-model" not in USABLE, reason="built without the software models")
@pytest.mark.parametrize(
    ("fault", "failing", "chosen"),
    [
        ("", [], "amx-model"),
        ("stale-tile", ["amx-model"], "avx512-model"),
        ("table-entry", ["amx-model", "avx512-model"], "avx512f-model"),
        ("half-subnormals", ["amx-model", "avx512-model", "avx512f-model"], BEST),
    ],
)
def test_a_level_that_fails_its_self_check_is_dropped_with_one_warning(fault, failing, chosen):
    again = "fp8._native.select_cpu_level('amx-model')"
    process = run_python(
        "-c", PRELUDE + again + TWO_PRODUCTS, JAX_FP8_CPU_ISA="amx-model", JAX_FP8_MODEL_FAULT=fault
    )
    assert process.stdout.strip() == chosen
    failure = r"\(jax_fp8_gemm of .* is .*, not .*\)"
    warning = rf"level '(.*)' failed its self-check {failure}.*Please report"
    assert re.findall(warning, process.stderr) == failing


@pytest.mark.parametrize(
    "name", ["avx3", *(name for name, usable in _native.cpu_levels() if not usable)]
)
def test_a_level_that_cannot_run_is_an_error(name):
    cause = "unknown" if name == "avx3" else "this machine lacks the"
    error = run_python("-c", PRELUDE, check=False, JAX_FP8_CPU_ISA=name).stderr
    assert f"JAX_FP8_CPU_ISA: {cause} CPU level '{name}'; it can run portable" in error


def test_an_old_jax_is_named():
    old = "jax.__version__, jax.__version_info__ = '0.9.1.dev7', (0, 9, 1)"
    code = f"import jax; {old}; import jax_fp8"
    error = run_python("-c", code, check=False).stderr
    assert "needs jax and jaxlib 0.10.2 or later; found jax 0.9.1.dev7" in error


MANY_PRODUCTS = """
import hashlib
rng = np.random.default_rng(0)
ws = [fp8.quantize(rng.standard_normal((700, 900), 'f'), block=(128, 128)) for _ in range(16)]
xs = [rng.standard_normal((m, 700), 'f') for m in (1, 3, 20, 300) * 4]
run = jax.jit(lambda xs, ws: [(fp8.dot(x, w), fp8.sum(w.data)) for x, w in zip(xs, ws)])
print(hashlib.sha256(b''.join(map(bytes, map(np.array, jax.tree.leaves(run(xs, ws)))))).hexdigest())
assert sum(fp8._native.cpu_launches().values()) == 48
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot limit the cores")
def test_one_core_and_all_give_the_same_bits_without_a_hang():
    one_core = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    digests = {run_python("-c", first + PRELUDE + MANY_PRODUCTS).stdout for first in ("", one_core)}
    assert len(digests) == 1


FLAT_MEMORY = """
import psutil
w = fp8.quantize(jnp.ones((512, 512)))
step = jax.jit(lambda x, w: fp8.max(fp8.quantize(fp8.rewrite(lambda w: jnp.tanh(x @ w))(w))))
xs = [jnp.ones((m, 512)) for m in (1, 20)]
def resident_after(calls):
    for i in range(calls):
        step(xs[i % 2], w).block_until_ready()
    return psutil.Process().memory_info().rss
before = resident_after(2000)
print(resident_after(10_000) - before)
"""


def test_ten_thousand_calls_leave_memory_flat():
    assert int(run_python("-c", PRELUDE + FLAT_MEMORY).stdout) < 1 << 20


CACHED = """
jax.config.update('jax_num_cpu_devices', 2)
jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)
jax.config.update('jax_remove_custom_partitioning_ptr_from_cache_key', True)
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith('cache_hits')))
x = np.ones((2, 2), 'float8_e4m3fn')
mesh = jax.make_mesh((2,), ('x',), (jax.sharding.AxisType.Auto,))
for rows in x, jax.device_put(x, jax.NamedSharding(mesh, jax.P('x'))):
    for bias in 1, 5:
        layer = fp8.rewrite(lambda a, b: jnp.dot(a, b, preferred_element_type='float32') + bias)
        print(np.asarray(jax.jit(layer)(rows, x))[0, 0], end=' ')
print(sum(hits) >= 2)
"""


def test_epilogues_never_share_a_compilation_cache_entry(tmp_path):
    for hit in False, True:
        process = run_python("-c", PRELUDE + CACHED, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
        assert process.stdout.strip() == f"3.0 7.0 3.0 7.0 {hit}"


HOST = """
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), initialization_timeout=120,
                           coordinator_bind_address=sys.argv[1])
a, b = np.array([[[1, 2], [3, 4]], [[1, 0.5], [-1, 2]]], 'float8_e4m3fn')
mesh = jax.make_mesh((2,), ('k',), (jax.sharding.AxisType.Auto,))
def spread(x, *spec):
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
layer = fp8.rewrite(lambda a, b: (a.astype('f') * 0.5) @ (b.astype('f') * 4) + np.float32([8, 16]))
result = jax.jit(layer)(spread(a, None, 'k'), spread(b, 'k')).addressable_data(0).tolist()
print(result, sum(fp8._native.cpu_launches().values()))
jax.distributed.shutdown()
"""


def test_two_processes_share_a_product():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def host(rank):
        return run_python("-c", PRELUDE + HOST, address, rank, no_proxy="127.0.0.1").stdout

    with ThreadPoolExecutor(2) as pool:
        for output in pool.map(host, (0, 1)):
            assert output.strip().endswith("[[6.0, 25.0], [6.0, 35.0]] 1")
