"""The only reasons for which a test may lack a library. Any other failure to import is an error."""

import importlib
import importlib.util

import jax
import pytest

# The `peers` extra has these.
MAY_BE_ABSENT = ("torch", "transformers", "compressed_tensors", "modelopt")
# These import nothing on a later jax than this. `make test-libraries` runs their tests on it.
TRAIL_JAX, THEIR_NEWEST_JAX = ("flax.nnx", "qwix"), (0, 12, 1)


def import_or_skip(name):
    __tracebackhide__ = True
    for package in set(name.split(".")) & set(MAY_BE_ABSENT):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed", allow_module_level=True)
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if name in TRAIL_JAX and jax.__version_info__ > THEIR_NEWEST_JAX:
            pytest.skip(f"{name} does not import on this jax: {error}", allow_module_level=True)
        raise
