"""What a lowering knows of the device that will run it."""

import os
import re
from dataclasses import dataclass

import jax
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint
from jax.interpreters import mlir

from jax_fp8._src.core.jax_internals import backend_devices

GPUS = ("cuda", "rocm")
ACCELERATORS = (*GPUS, "tpu")

# NVIDIA's compute capabilities, times ten.
ADA, HOPPER, BLACKWELL = 89, 90, 100

# On these XLA hands a ragged dot in bf16 to hipBLASLt.
_CHIPS_WITH_GROUPED_BF16 = ("gfx942",)
# Without it, JAX itself spells a ragged dot as a dense one.
_RAGGED_INSTRUCTION = "jax_ragged_dot_use_ragged_dot_instruction"

_TRITON_OFF = re.compile(r"--xla_gpu_enable_triton_gemm=(false|0)", re.IGNORECASE)


@dataclass(frozen=True)
class Device:
    """Without a `capability` the lowering must suit every device of the platform."""

    platform: str | None
    capability: int | None = None
    # Whether the program runs on this device alone.
    is_alone: bool = False
    # XLA cannot compile `lax.scaled_dot` in a program for several devices, or without Triton.
    takes_scaled_dot: bool = False
    # `jax.export` refuses a layout constraint, and XLA gathers a sharded array to meet one.
    takes_layouts: bool = False
    # ROCm's name for the chip, such as gfx942.
    chip: str | None = None

    @classmethod
    def of(cls, platform: str | None, context: mlir.LoweringRuleContext) -> "Device":
        module = context.module_context
        if module.lowering_parameters.for_export:
            return cls(platform)
        if platform not in GPUS:
            return cls(platform, takes_layouts=True)
        axes = module.axis_context
        count = axes.mesh.size if isinstance(axes, mlir.SPMDAxisContext) else axes.num_devices
        # A lowering is not told which of them it will run on, so it suits a generation only if all
        # are of it. A CPU has none, and a program can be lowered for CUDA there.
        devices = backend_devices(module, platform)
        generations = {getattr(each, "compute_capability", "") for each in devices}
        generation = generations.pop() if len(generations) == 1 else ""
        if platform == "rocm":
            return cls(platform, takes_layouts=True, chip=generation.partition(":")[0] or None)
        major, _, minor = generation.partition(".")
        if not major.isdigit():
            return cls(platform, takes_layouts=True)
        return cls.nvidia(10 * int(major) + int(minor), count)

    @classmethod
    def nvidia(cls, capability: int, count: int = 1) -> "Device":
        """One of the `count` GPUs that a program runs on."""
        has_triton = not _TRITON_OFF.search(os.environ.get("XLA_FLAGS", ""))
        alone = count == 1
        return cls(
            "cuda", capability, alone, takes_scaled_dot=alone and has_triton, takes_layouts=True
        )

    @property
    def is_accelerator(self) -> bool:
        return self.platform in ACCELERATORS

    @property
    def is_gpu(self) -> bool:
        return self.platform in GPUS

    @property
    def multiplies_every_expert(self) -> bool:
        """Whether `lax.ragged_dot` is known to be a product of every row with every expert."""
        if not self.is_accelerator:
            return False
        if self.platform == "cuda" or not jax.config.values[_RAGGED_INSTRUCTION]:
            return True
        return self.chip not in (None, *_CHIPS_WITH_GROUPED_BF16)

    def row_major(self, x: Array) -> Array:
        """The array, which a GPU's compiler must keep in this layout if it can be told to."""
        if not (self.is_gpu and self.takes_layouts):
            return x
        return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))

    def at_least(self, capability: int) -> bool:
        """Whether it is known to be an NVIDIA GPU of this generation or a later one."""
        return self.capability is not None and self.capability >= capability

    def before(self, capability: int) -> bool:
        """Whether it is known to be an NVIDIA GPU of an earlier generation."""
        return self.capability is not None and self.capability < capability
