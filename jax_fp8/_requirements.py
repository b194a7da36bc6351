"""Imported first, so that an unusable installation gets its cause and not a stray ImportError."""

import importlib.util
import pkgutil
import sys
from importlib.machinery import PathFinder

import jax
import jaxlib.version

_OLDEST = (0, 10, 2)

if min(jax.__version_info__, jaxlib.version.__version_info__) < _OLDEST:
    raise ImportError(
        f"jax_fp8 needs jax and jaxlib {'.'.join(map(str, _OLDEST))} or later; "
        f"found jax {jax.__version__} and jaxlib {jaxlib.version.__version__}"
    )


def _use_installed_copy() -> None:
    """Python prefers the current folder, so a clone would hide what `pip install .` built."""
    for folder in pkgutil.extend_path(list[str](), "jax_fp8"):
        if PathFinder.find_spec("jax_fp8._native", [folder]):
            # All modules come from there, since they must agree with its kernels.
            sys.modules["jax_fp8"].__path__[:] = [folder]  # type: ignore[index]
            return
    raise ImportError(
        "jax_fp8 was imported from a source tree that has not been built. Install it with "
        "`pip install .`"
    )


if importlib.util.find_spec("jax_fp8._native") is None:
    _use_installed_copy()
