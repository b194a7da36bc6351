"""The public functions reach the kernels when they are lowered for CUDA, and only then."""

import jax
import numpy as np
import pytest

import jax_fp8 as fp8
from jax_fp8 import ffi
from jax_fp8._src.native import cuda
from tests.support.cuda_cases import BF16, E4M3, F32, operand

X = operand("mk", (64, 256), BF16).data
SIZES = np.array([40, 0, 7], np.int32)


def weight(shape, block):
    made = operand("gkn"[-len(shape) :], shape, E4M3, block)
    return fp8.Fp8Array(made.data, made.scale, block)


def blockwise_layer(x, w):
    return fp8.dot(x, fp8.prepack(w, 0), recipe="blockwise")


CALLS = {
    "weight-only": (fp8.dot, (X, weight((256, 24), (256, 1))), {"mma"}),
    "blockwise": (blockwise_layer, (X, weight((256, 128), (128, 128))), {"quantize", "wgmma"}),
    "epilogue": (
        fp8.rewrite(lambda x, w, bias: jax.nn.relu(x @ w + bias), strict=True),
        (X.astype(F32), weight((256, 24), (256, 24)), np.arange(24, dtype=F32)),
        {"mma"},
    ),
    "experts": (fp8.ragged_dot, (X, weight((3, 256, 8), (1, 128, 8)), SIZES), {"mma"}),
    "reduction": (lambda x: fp8.absmax(x, 0), (X.astype(E4M3),), {"reduce"}),
}


@pytest.fixture(autouse=True)
def fresh_lowerings():
    """JAX does not know that a lowering depends on JAX_FP8_CUDA."""
    jax.clear_caches()
    yield
    jax.clear_caches()


def lowered_for_cuda(function, args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", CALLS)
def test_a_named_family_lowers_to_its_kernels(model, monkeypatch, name):
    function, args, families = CALLS[name]
    kernel_for, chosen = cuda.kernel_for, []

    def recorded(request):
        chosen.append(kernel_for(request))
        return chosen[-1]

    monkeypatch.setattr(cuda, "kernel_for", recorded)
    text = lowered_for_cuda(function, args)
    assert {each.split()[0] for each in chosen} == families
    assert text.count("custom_call @jax_fp8_") == len(families)


@pytest.mark.parametrize("name", CALLS)
def test_off_leaves_everything_to_xla(monkeypatch, name):
    monkeypatch.setenv("JAX_FP8_CUDA", "off")
    text = lowered_for_cuda(*CALLS[name][:2])
    assert not any(f"@{target}" in text for target in ffi.TARGETS)
