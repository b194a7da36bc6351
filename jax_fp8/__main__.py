"""`python -m jax_fp8`: versions, the CPU level, the GPU's state, and a check of each kernel.

`python -m jax_fp8 tune` proves the CUDA kernels on this machine's GPU.
"""

import argparse
import functools
import importlib.metadata
import platform
import sys
from collections import Counter
from collections.abc import Callable, Sequence

import jax
import numpy as np

import jax_fp8 as fp8
from jax_fp8 import _native
from jax_fp8._src.core.formats import BF16, E4M3FN, E5M2, F32
from jax_fp8._src.cuda_tuning import advice, command
from jax_fp8._src.native import cuda


def _integers(dtype: np.dtype, *shape: int) -> np.ndarray:
    """Small enough that every kernel must give exact results."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def _product(rows: int, dtype: np.dtype, layout: str, weight: np.dtype = E4M3FN) -> bool:
    x, codes = _integers(dtype, rows, 272), _integers(weight, 272, 80)
    w = fp8.Fp8Array(codes.T, 0.5).T if layout == "nk" else fp8.Fp8Array(codes, 0.5)
    result = fp8.dot(x, w, preferred_element_type=F32)
    return np.array_equal(result, x.astype(F32) @ codes.astype(F32) / 2)


def _reductions() -> bool:
    x = _integers(E4M3FN, 70, 300)
    return all(
        np.array_equal(ours(x, axis).astype(F32), theirs(x.astype(F32), axis))
        for ours, theirs in ((fp8.max, np.max), (fp8.min, np.min), (fp8.sum, np.sum))
        for axis in (0, 1)
    )


def _round_trip() -> bool:
    x = _integers(BF16, 70, 300)
    return np.array_equal(fp8.quantize(x, scale=0.25).dequantize(), x)


def _attention(rows: int) -> bool:
    query = _integers(F32, rows, 2, 40) / 4
    cache = fp8.quantize_cache(_integers(F32, 300, 1, 40), None)
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(query, *[cache.dequantize()] * 2)
        return np.allclose(fp8.dot_product_attention(query, cache, cache), expected, atol=1e-4)


_CHECKS: tuple[Callable[[], bool], ...] = (
    functools.partial(_product, 1, BF16, "nk"),
    functools.partial(_product, 1, BF16, "kn"),
    # f32 by e5m2 stays in f32 at every level.
    functools.partial(_product, 9, F32, "nk", E5M2),
    functools.partial(_product, 5, F32, "kn", E5M2),
    functools.partial(_product, 100, F32, "nk", E5M2),
    functools.partial(_product, 100, E4M3FN, "nk"),
    _reductions,
    _round_trip,
    functools.partial(_attention, 1),
    functools.partial(_attention, 30),
)


def _self_check(label: str, launches: Callable[[], dict[str, int]]) -> bool:
    """Prints the kernels that each check launched, and whether they were right."""
    passed: dict[str, bool] = {}
    for check in _CHECKS:
        before = Counter(launches())
        right = check()
        for kernel in Counter(launches()) - before or ["XLA's lowering"]:
            passed[kernel] = passed.get(kernel, True) and right
    results = (f"{kernel} {'ok' if right else 'FAILED'}" for kernel, right in passed.items())
    print(f"  {label}: {', '.join(results)}")
    return all(passed.values())


def _check_cpu_level(level: str) -> bool:
    _native.select_cpu_level(level)
    if _native.cpu_level() != level:
        print(f"  {level}: FAILED its self-check")
        return False
    return _self_check(level, _native.cpu_launches)


def _platforms() -> str:
    return jax.config.values["jax_platforms"] or ""


def _check_cpu() -> list[bool]:
    chosen = _native.cpu_level()
    print(f"CPU: {platform.machine()}, level {chosen}")
    platforms = _platforms()
    if platforms and "cpu" not in platforms.split(","):
        print(f"  not checked, since JAX_PLATFORMS is {platforms}")
        return []
    with jax.default_device(jax.devices("cpu")[0]):
        passed = [
            _check_cpu_level(level)
            for level, usable in _native.cpu_levels()
            if level == chosen or (usable and not level.endswith("-model"))
        ]
        _native.select_cpu_level(chosen)
    return passed


def _report() -> int:
    packages = (f"{n} {importlib.metadata.version(n)}" for n in ("jax_fp8", "jax", "jaxlib"))
    print(f"{', '.join(packages)}, Python {platform.python_version()}")
    try:
        backend = jax.default_backend()
    except (AssertionError, RuntimeError) as error:  # JAX asserts if no platform has a device.
        print(f"GPU: {cuda.status()}")
        print(f"JAX FAILED to start with JAX_PLATFORMS={_platforms()}: {error!r}")
        return 1
    passed = _check_cpu()
    print(f"GPU: {cuda.status()}")
    if hint := advice.on_machine():
        print(f"  {hint}")
    if backend == "gpu":
        passed.append(_self_check("cuda", _native.cuda.launches))
    return 0 if all(passed) else 1


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"must be positive and at most a day; got {text}")
    return float(text)


def _device_number(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"GPUs are numbered from 0; got {text}")
    return int(text)


def main(argv: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser("python -m jax_fp8", description="Checks this installation.")
    tune = parser.add_subparsers(dest="command").add_parser(
        "tune", help="check and time the CUDA kernels, and enable those that are right and faster"
    )
    tune.add_argument(
        "--time-limit",
        type=_seconds,
        default=command.TIME_LIMIT,
        metavar="SECONDS",
        help="after which a trial counts as hung (default: %(default)g)",
    )
    tune.add_argument(
        "--device",
        type=_device_number,
        default=0,
        metavar="N",
        help="which of the visible GPUs to use (default: the first)",
    )
    options = parser.parse_args(argv)
    if options.command:
        return command.tune(time_limit=options.time_limit, device=options.device)
    return _report()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
