import jax
import pytest
from hypothesis import HealthCheck, settings
from jax.sharding import AxisType

from jax_fp8 import _native
from tests.support import ON_GPU

pytest_plugins = ["tests.support.lowerings"]

OWN_ENVIRONMENT = ("peers", "gpu_compile", "gpu_headers", "demo", "frameworks", "install")

jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    if ON_GPU and jax.default_backend() != "gpu":
        pytest.exit("JAX_FP8_TEST_GPU=1, but JAX found no GPU", returncode=1)
    if not ON_GPU:
        jax.config.update("jax_platforms", "cpu")


def pytest_collection_modifyitems(config, items):
    """A suite that needs an environment of its own runs only if `-m` names it."""
    unasked = {name for name in OWN_ENVIRONMENT if name not in config.option.markexpr}
    left_out = {item for item in items if unasked & {mark.name for mark in item.iter_markers()}}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _levels():
    """Every level that this machine has, and in the slow tier, models of the others."""
    if ON_GPU:
        return ["mma", "wgmma"]
    usable = [name for name, runs_here in _native.cpu_levels() if runs_here]
    real = [name for name in usable if not name.endswith("-model")]
    models = [name for name in usable if name.removesuffix("-model") not in real]
    return real + [pytest.param(name, marks=pytest.mark.slow) for name in models]


@pytest.fixture(params=_levels())
def level(request, monkeypatch):
    if ON_GPU:
        monkeypatch.setenv("JAX_FP8_CUDA", request.param)
        jax.clear_caches()
        yield request.param
        return
    before = _native.cpu_level()
    _native.select_cpu_level(request.param)
    assert _native.cpu_level() == request.param, "the level failed its self-check"
    yield request.param
    _native.select_cpu_level(before)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (request.param,) * 2)
    with jax.set_mesh(mesh):
        yield mesh
