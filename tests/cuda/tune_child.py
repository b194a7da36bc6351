"""`tune`'s child process on the model: `python -m tests.cuda.tune_child LIBRARY FAULT`."""

import functools
import resource
import sys

import jax

from jax_fp8._src.cuda_tuning import child
from jax_fp8._src.native import cuda
from jax_fp8._src.primitives.device import Device
from tests.support.device_model import Model

# More than any of the tests' kernels takes, unless it is made slow.
XLA_TICKS = 2_000_000

# Each is in `mma` alone. The race spoils only the fifth launch.
START = "  if (tile.row == tile.row_end) return;"
FINISH = "output.finish(args, tile, tile.row + row"
FAULTS = {
    "none": ("", ""),
    "wrong": ("lower[j], upper[j + 1]", "upper[j + 1], lower[j]"),
    "race": (FINISH, f"static int n; sums.values[0] += at == 0 && ++n == 5 ? 999 : 0; {FINISH}"),
    "hang": (START, "for (;;) continue;"),
    "crash": (START, "__builtin_trap();"),
    "error": ("lesser(r, row_end - count)", "r"),
    "slow": (START, "for (int i = 0; i < 100000; ++i) sync_warp();"),
}


def model_seconds(model, run):
    """By the model's own clock, on which every run of XLA's takes the same time."""
    before = model.controls.ticks
    jax.block_until_ready(run())
    return (model.controls.ticks - before or XLA_TICKS) * 1e-9


def main(library, fault):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    jax.config.update("jax_platforms", "cpu")
    model = Model(library)
    model.plant_fault(*FAULTS[fault])
    cuda.configure(library, model.find, model.find)
    ffi_call = jax.ffi.ffi_call

    def routed(target, *args, **options):
        """A call for CUDA names its family. Whole steps run on the CPU's kernels."""

        def call(*operands, **attributes):
            name = f"model_{target}" if "family" in attributes else target
            return ffi_call(name, *args, **options)(*operands, **attributes)

        return call

    jax.ffi.ffi_call = routed
    child.gpu = lambda: Device.nvidia(80)
    child.seconds = functools.partial(model_seconds, model)
    child.REPEATS, child.COPIES, child.ROUNDS = 6, 1, 1
    child.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
