"""XLA's GPU compiler on a machine that has no GPU. `make test-gpu-compile` installs it.

Without a device XLA cannot time its candidates, so it leaves to Triton every dot that Triton takes.
`triton=False` shows what it would make of the same program with cuBLASLt.
"""

import functools
import math
import re
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

import jax_fp8 as fp8
from tests.support import BF16, E4M3FN, F32

MIB = 2**20
# Each small buffer, such as a scalar or a call's pair of results, takes a slot of 256 bytes.
SLOT = 256
CUBLAS_WORKSPACE = 4 * MIB + 2 * SLOT


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int


GPUS = {
    "A100": Gpu((8, 0), 108, 163),
    "L40S": Gpu((8, 9), 142, 99),
    "H100": Gpu((9, 0), 132, 227),
    "B200": Gpu((10, 0), 148, 227),
}


@functools.cache
def devices(name, count=1):
    """Described by XLA's GpuTargetConfigProto, in text."""
    (major, minor), multiprocessors, shared_kib = GPUS[name]
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    capability = f"{{major: {major} minor: {minor} feature_extension: {features}}}"
    facts = {
        "cuda_compute_capability": capability,
        "core_count": multiprocessors,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.75,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared_kib * 1024,
        "shared_memory_per_core": (shared_kib + 1) * 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "l2_cache_size": 50 * MIB,
        "memory_bandwidth": 3 * 10**12,
        "device_memory_size": 80 * 2**30,
    }
    info = " ".join(f"{key}: {value}" for key, value in facts.items())
    config = (
        f'platform_name: "CUDA" device_description_str: "{name}" gpu_device_info {{{info}}} '
        "runtime_version {major: 13} dnn_version_info {major: 9 minor: 12}"
    )
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=shape
    ).devices


class Product(NamedTuple):
    runner: str  # "dot" and "scaled-dot" are XLA's own kernels; the other is "cublas".
    operands: tuple[str, str]  # Each "fp8", "bf16", "f16" or "f32".
    line: str
    multiply_adds: int

    @property
    def sums_fast(self):
        """XLA's own FP8 dot always does. cuBLASLt does unless a precision or algorithm says not."""
        careful = re.search('"HIGHEST"|"ALG_DOT_ANY_F8_ANY_F8_F32"', self.line)
        return self.operands == ("fp8", "fp8") and not (self.runner == "cublas" and careful)


def _numbers(text):
    return [int(each) for each in re.findall(r"\d+", text)]


class Compiled:
    def __init__(self, executable):
        self.text = executable.as_text()
        self.temporary = executable.memory_analysis().temp_size_in_bytes
        arrays = re.findall(r"(%[\w.-]+) = \(?(\w+)\[([\d,]*)\]", self.text)
        types = {name: dtype for name, dtype, _ in arrays}
        shapes = {name: _numbers(shape) for name, _, shape in arrays}
        self.products = []
        for line in self.text.splitlines():
            found = re.search(r" (dot|scaled-dot|custom-call)\((%[\w.-]+), (%[\w.-]+)", line)
            if found and (found[1] != "custom-call" or "__cublas" in line):
                operands = tuple(re.sub("f8.*", "fp8", types[name]) for name in found.groups()[1:])
                runner = found[1].replace("custom-call", "cublas")
                summed = re.search(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]', line)[1]
                k = math.prod(shapes[found[2]][axis] for axis in _numbers(summed))
                result = shapes[re.search(r"%[\w.-]+", line)[0]]
                self.products.append(Product(runner, operands, line, k * math.prod(result)))
        self.types = {each for product in self.products for each in product.operands}

        # What a fusion keeps in registers is not in the entry computation.
        entry = self.text[self.text.index("\nENTRY") :]
        self._kernels = re.findall(r" = (.*?) (?:fusion|custom-call)\(", entry)
        self.kernels = len(self._kernels)

    def written(self, dtype):
        """The number of elements of each array of this HLO type that a kernel writes."""
        shapes = re.findall(rf"\b{dtype}\[([\d,]+)\]", " ".join(self._kernels))
        return [math.prod(_numbers(shape)) for shape in shapes]


def placed_on(gpu, tree):
    """What is there already keeps its layout."""
    there = jax.sharding.make_single_device_sharding(devices(gpu)[0])

    def place(x):
        is_there = getattr(x, "sharding", None) == there
        return x if is_there else jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there)

    return jax.tree.map(place, tree)


def compile_for(gpu, function, *args, triton=True, donated=()):
    lowered = jax.jit(function, donate_argnums=donated).lower(*placed_on(gpu, args))
    return Compiled(lowered.compile(compiler_options={"xla_gpu_enable_triton_gemm": triton}))


def wide(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, np.dtype(dtype))


def quantized(shape, block, dtype=E4M3FN, scale_dtype=F32):
    quantize = functools.partial(fp8.quantize, dtype=dtype, block=block, scale_dtype=scale_dtype)
    return jax.eval_shape(quantize, wide(*shape))
