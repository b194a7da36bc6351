"""Arrays on a mesh, and what crosses between its devices."""

import re
from collections import Counter

import jax
import numpy as np
from jax import P
from jax.sharding import NamedSharding

import jax_fp8 as fp8
from tests.support import (
    compiled,
)


def put(x, *spec):
    """An Fp8Array's scale is split like its data where it can be."""

    def place(leaf):
        mesh = jax.sharding.get_mesh()
        sizes = [np.prod([mesh.shape[a] for a in np.ravel(axes or [])]) for axes in spec]
        fitting = [
            a if n % size == 0 else None
            for a, n, size in zip(spec, leaf.shape, sizes, strict=False)
        ]
        return jax.device_put(leaf, NamedSharding(mesh, P(*fitting)))

    return jax.tree.map(place, x)


def collectives(function, *args):
    text = compiled(function, *args)
    assert "jax_fp8_" in text
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return Counter(re.findall(rf" ({kinds})(?:-start)?\(", text))


OUR_TARGETS = [jax.export.DisabledSafetyCheck.custom_call(name) for name in fp8.ffi.TARGETS]
