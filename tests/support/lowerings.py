"""Runs a device's default lowering: on the CPU, or under `make test-gpu` on a GPU of its kind."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import jax_fp8 as fp8
from jax_fp8._src.core.formats import E5M2
from jax_fp8._src.primitives.contraction import Contraction
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.xla_product import XlaProduct
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F32,
    ON_GPU,
    assert_within,
    f64,
    launches,
    normal,
    random_fp8,
    rounding,
)

DEVICES = {
    "CPU": Device("cpu"),
    "A100": Device.nvidia(80),
    "L40S": Device.nvidia(89),
    "H100": Device.nvidia(90),
    "B200": Device.nvidia(100),
    "any GPU": Device("cuda"),
    "ROCm": Device("rocm"),
    "MI250": Device("rocm", chip="gfx90a"),
    "MI300": Device("rocm", chip="gfx942"),
    "TPU": Device("tpu"),
}
SPELLINGS = ("_scaled_after", "_partial_sums", "_dequantized", "_scaled_dot")
ROWS, TILES, BLOCKS, MX = (1, None), (1, 128), (128, 128), (1, 32)


def is_at_hand(device):
    """One GPU cannot run another's spelling, and may abort on it."""
    capability = getattr(jax.devices()[0], "compute_capability", "")
    return capability.replace(".", "") == str(DEVICES[device].capability)


@pytest.fixture
def run_as():
    """Gives a function's result under a device's lowering, and the spellings of its products."""
    used, plain, place = [], Contraction.plain, None

    def recorded(name, spelling, *args):
        used.append(name[1:])
        return spelling(*args)

    def without_fp8_algorithm(self, *args, **kwargs):
        if place.platform == "cpu" and self.precision == lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32:
            self = self.replace(precision=lax.Precision.HIGHEST)  # XLA's CPU backend refuses it.
        return plain(self, *args, **kwargs)

    def lowered(device, function, args):
        """Only this program sees the patches. A new function misses JAX's caches."""
        with pytest.MonkeyPatch.context() as patch:
            for name in SPELLINGS:
                wrapper = functools.partial(recorded, name, getattr(XlaProduct, name))
                patch.setattr(XlaProduct, name, lambda *args, f=wrapper: f(*args))
            patch.setattr(Contraction, "plain", without_fp8_algorithm)
            patch.setattr(fp8.ffi.Request, "kernel", lambda *_: None)
            patch.setattr(Device, "of", lambda *_: DEVICES[device])
            return jax.jit(lambda *args: function(*args)).lower(*args).compile()

    def run(device, function, *args):
        nonlocal place
        used.clear()
        place = jax.devices(None if is_at_hand(device) else "cpu")[0]
        with jax.default_device(place):
            program = lowered(device, function, args)
            with launches() as seen:
                result = jax.device_get(program(*args))
        assert not seen
        return result, " ".join(used) or "reference"

    with jax.default_device(jax.devices("cpu")[0]):
        yield run


def make(seed, shape, kind):
    """`kind` is a wide dtype, or a block and then optionally the format and the scale's dtype."""
    if isinstance(kind, np.dtype):
        return normal(seed, shape, kind)
    block, dtype, scale_dtype = (*kind, *(E4M3FN, F32)[len(kind) - 1 :])
    return random_fp8(seed, shape, block, dtype, scale_dtype, BF16, signed=scale_dtype != E8M0)


def mx(*block):
    return block, E5M2, E8M0


def magnitude(x):
    return np.abs(f64(x))


def check(result, exact, size, k, roundings, on_fp8_cores=False):
    """Each term may meet `roundings` to bf16. Both sides sum K terms and scale them in f32.

    But Hopper's FP8 tensor cores keep 14 bits of a sum.
    """
    in_sums = 2 * (k + 6) * 2.0**-24 + (k * 2.0**-14 if on_fp8_cores and ON_GPU else 0)
    bound = (in_sums + (1 + rounding(BF16)) ** roundings - 1) * size
    assert_within(result, f64(exact), bound + rounding(result.dtype) * (magnitude(exact) + bound))
