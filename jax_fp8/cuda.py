"""The CUDA backend: its handlers, and whether one of its kernels will serve a call.

Planning, compiling and launching happen in `_native.cuda`, which opens the driver and NVRTC only
when a kernel is wanted.
"""

import contextlib
import ctypes
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import jax

from jax_fp8 import verdict
from jax_fp8._native import cuda as _backend
from jax_fp8.request import Request

_warned = False


@functools.cache
def register() -> None:
    """Registers the targets for CUDA. JAX holds them until its CUDA plugin starts."""
    configure()
    for target, stages in _backend.handlers().items():
        jax.ffi.register_ffi_target(target, stages, platform="CUDA")


def configure(driver: str = "libcuda.so.1", find_nvrtc: Callable[[], str] | None = None) -> None:
    """Points the backend at these libraries, and forgets what it holds in memory."""
    saved_verdict.cache_clear()
    _backend.configure(driver, find_nvrtc or _find_nvrtc, _cache_folder(), _winners)


def kernel_for(request: Request) -> str | None:
    """The name of the kernel that serves `request`, or None if XLA's lowering should.

    This compiles the kernel. If that or the GPU fails, a family named in `JAX_FP8_CUDA` raises
    RuntimeError, and `auto` warns once.
    """
    global _warned
    try:
        name, _ = _backend.prepare(request.describe())
    except RuntimeError as error:
        choice = _backend.choice()
        if choice != "auto":
            raise RuntimeError(f"JAX_FP8_CUDA={choice} cannot run: {error}") from None
        if not _warned:
            _warned = True
            warnings.warn(f"jax_fp8 is using XLA's lowering on the GPU: {error}", stacklevel=2)
        return None
    return name


def status() -> str:
    """One line on the GPU, NVRTC, and what `JAX_FP8_CUDA` selects."""
    try:
        name, architecture, driver = _backend.device()
    except RuntimeError as error:
        return f"no GPU ({error})"
    try:
        nvrtc = f"NVRTC {_dotted(_backend.nvrtc_version())}"
    except RuntimeError as error:
        nvrtc = str(error)
    gpu = f"{name}, sm_{architecture}, driver for CUDA {_dotted(driver)}"
    return f"{gpu}; {nvrtc}; JAX_FP8_CUDA={_backend.choice()}"


def machine() -> verdict.Machine:
    """Raises RuntimeError with the cause if no verdict could hold here."""
    models = {f"{name}, {count} SMs" for name, _, count in _backend.devices()}
    if len(models) != 1:
        raise RuntimeError(
            f"a verdict is for one model of GPU, and this process sees {sorted(models)}; "
            "choose with CUDA_VISIBLE_DEVICES"
        )
    driver = f"{_backend.driver_release()} for CUDA {_dotted(_backend.device()[2])}"
    nvrtc = _dotted(_backend.nvrtc_version())
    return verdict.Machine(models.pop(), driver, nvrtc, _backend.source_digest())


def verdict_folder() -> Path | None:
    """None if JAX_FP8_CUDA_CACHE turns the disk off."""
    return Path(_cache_folder(), "verdicts") if _cache_folder() else None


@functools.cache
def saved_verdict() -> verdict.Verdict | str:
    """This machine's verdict, or why there is none. A process reads it once."""
    folder = verdict_folder()
    try:
        # With no verdict for any machine, neither library need be opened.
        if folder is None or not folder.is_dir():
            return "this GPU has no verdict"
        return verdict.load(folder, machine())
    except (verdict.NoVerdict, RuntimeError, OSError) as error:
        return str(error)


def __getattr__(name: str) -> dict[str, bool]:
    """The deprecated table of the families that `auto` may use, read from the verdict."""
    if name != "PASSED_ON_HARDWARE":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    warnings.warn(
        f"{name} is deprecated, and setting its flags has no effect; "
        "run `python -m jax_fp8 tune`, or name a family in JAX_FP8_CUDA",
        FutureWarning,
        stacklevel=2,
    )
    used = {shape_class.partition(":")[0] for shape_class in _winners()}
    return {family: family in used for family in ("wgmma", "mma", "reduce", "quantize")}


def _winners() -> set[str]:
    saved = saved_verdict()
    return set() if isinstance(saved, str) else saved.winners


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("JAX_FP8_CUDA_CACHE", os.path.join(home, "jax_fp8", "cuda"))


def _find_nvrtc() -> str:
    """The one that JAX's plugin loaded, which suits its CUDA; or else a toolkit's."""
    # Where both are installed the plugin loads both, and every driver runs the older one's code.
    for name in ("libnvrtc.so.12", "libnvrtc.so.13"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(name, os.RTLD_NOLOAD)
            return name
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise RuntimeError(
            "NVRTC is missing; it comes with jax[cuda12] and with jax[cuda13], "
            f"and the cuda-pathfinder package finds a toolkit's ({cause})"
        ) from None
