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
from typing import Any

import jax

from jax_fp8._native import cuda as _backend
from jax_fp8._src.native import verdict

TARGETS = frozenset(_backend.handlers())

_CACHE_BYTES = 256 << 20

_warned = False


@functools.cache
def register() -> None:
    """Registers the targets for CUDA. JAX holds them until its CUDA plugin starts."""
    configure()
    for target, stages in _backend.handlers().items():
        jax.ffi.register_ffi_target(target, stages, platform="CUDA")


def configure(
    driver: str = "libcuda.so.1",
    find_nvrtc: Callable[[], str] | None = None,
    find_cublas: Callable[[], str] | None = None,
) -> None:
    """Points the backend at these libraries, and forgets what it holds in memory."""
    saved_verdict.cache_clear()
    finders = find_nvrtc or _find_nvrtc, find_cublas or _find_cublas
    _backend.configure(driver, *finders, _cache_folder(), _CACHE_BYTES, winners)


def serves(capability: int | None) -> bool:
    """Whether a program for such a GPU may use kernels. What `auto` knows holds for this one."""
    if _backend.choice() != "auto":
        return True
    try:
        return capability is not None and capability == _backend.devices()[_ordinal()][1]
    except (RuntimeError, IndexError):
        return False


def uses(shape_class: str) -> bool:
    """For a family that JAX calls itself."""
    choice = _backend.choice()
    return shape_class in winners() if choice == "auto" else shape_class.startswith(f"{choice}:")


def kernel_for(call: tuple[Any, ...]) -> str | None:
    """The name of the kernel that serves a described `Request`, or None if XLA's lowering should.

    This compiles the kernel. If that or the GPU fails, a family named in `JAX_FP8_CUDA` raises
    RuntimeError, and `auto` warns once.
    """
    global _warned
    try:
        prepared = _backend.prepare(call, _ordinal())
    except RuntimeError as error:
        choice = _backend.choice()
        if choice != "auto":
            raise RuntimeError(f"JAX_FP8_CUDA={choice} cannot run: {error}") from None
        if not _warned:
            _warned = True
            warnings.warn(f"jax_fp8 is using XLA's lowering on the GPU: {error}", stacklevel=2)
        return None
    return prepared and prepared[0]


def family_for(call: tuple[Any, ...]) -> tuple[str, int]:
    """For a call that has a kernel: that kernel's family, and the bytes of its workspace."""
    name, workspace_bytes = _backend.prepare(call, _ordinal())
    return name.partition(" ")[0], workspace_bytes


def has_cublaslt() -> bool:
    """Whether JAX's plugin has loaded one that is new enough."""
    try:
        return _backend.cublas_version() > 0
    except RuntimeError:
        return False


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
    cublas = f"cuBLASLt {_dotted(_backend.cublas_version())}; " if has_cublaslt() else ""
    gpu = f"{name}, sm_{architecture}, driver for CUDA {_dotted(driver)}"
    return f"{gpu}; {nvrtc}; {cublas}JAX_FP8_CUDA={_backend.choice()}"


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
    cublas = _dotted(_backend.cublas_version()) if has_cublaslt() else "absent"
    return verdict.Machine(models.pop(), driver, nvrtc, _backend.source_digest(), cublas)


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


def winners() -> set[str]:
    """The classes of shapes in which `auto` uses a kernel."""
    saved = saved_verdict()
    return set() if isinstance(saved, str) else saved.winners


def _ordinal() -> int:
    """Of this process's first GPU. A call on another would start a context there."""
    try:
        return jax.local_devices(backend="cuda")[0].local_hardware_id or 0
    except RuntimeError:
        return 0


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("JAX_FP8_CUDA_CACHE", os.path.join(home, "jax_fp8", "cuda"))


def _find_cublas() -> str:
    """Only the plugin's own, which suits its CUDA and holds no further memory."""
    for name in "libcublasLt.so.13", "libcublasLt.so.12":
        with contextlib.suppress(OSError):
            ctypes.CDLL(name, os.RTLD_NOLOAD)
            return name
    raise RuntimeError("cuBLASLt is missing: JAX's CUDA plugin has not loaded it")


def _find_nvrtc() -> str:
    """The one that JAX's plugin has loaded, or else a package's or a toolkit's."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise RuntimeError(
            f"NVRTC was not found; install jax_fp8[cuda], or jax_fp8[cuda12] ({cause})"
        ) from None
