import os
import sys

import jax
import numpy as np
import pytest

from jax_fp8._native import cuda as backend
from jax_fp8._src.native import cuda
from tests.support.device_model import Model, build


@pytest.fixture(scope="session")
def built_model(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the model needs Linux's fibers and linker")
    return Model(build(tmp_path_factory.mktemp("model")))


@pytest.fixture
def model(built_model, monkeypatch):
    """A modelled Hopper GPU of four SMs, with every family selected."""
    monkeypatch.setenv("JAX_FP8_CUDA", "wgmma")
    built_model.reset()
    yield built_model
    cuda.configure()


@pytest.fixture
def run(request, monkeypatch):
    """Runs a case on the model, or on the real GPU under `make test-gpu`."""
    if os.environ.get("JAX_FP8_TEST_GPU") != "1":
        return request.getfixturevalue("model").run
    hopper = backend.device()[1] == 90
    monkeypatch.setenv("JAX_FP8_CUDA", "wgmma" if hopper else "mma")

    def on_gpu(case, kernel):
        # Tile sizes follow the number of SMs, so only the family is known here.
        family = kernel.partition(" ")[0]
        if family == "wgmma" and not hopper:
            pytest.skip("wgmma needs a Hopper GPU")
        assert case.request.kernel("cuda").startswith(kernel if family == "cublaslt" else family)
        call = jax.ffi.ffi_call(case.request.target, case.request.results)
        operands = jax.device_put(case.operands, jax.devices("cuda")[0])
        return [np.asarray(each) for each in call(*operands, **case.request.attributes)]

    return on_gpu
