"""What a forward pass saves for the backward one."""

import jax


def saved(function, *args):
    """The bytes of each residual."""
    pull_back = jax.eval_shape(lambda *args: jax.vjp(function, *args)[1], *args)
    return [each.size * each.dtype.itemsize for each in jax.tree.leaves(pull_back)]
