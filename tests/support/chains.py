"""Random chains of scales, shape changes, a dot and an epilogue."""

import math

import numpy as np

from tests.support import FP8


class Chain:
    """Makes the same random choices for NumPy in float64 as for JAX in f32.

    Values are small integers times powers of two, so f32 is exact until the last step.
    """

    def __init__(self, seed, xp, wide):
        self.rng, self.xp, self.wide = np.random.default_rng(seed), xp, wide

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def factor(self, shape, values=(-1, 0.5, 1, 2)):
        """A broadcast or a repeat of something smaller."""
        blocks = [self.pick([1, 2, 3, n, n]) for n in shape]
        grid = self.xp.asarray(
            self.rng.choice(values, [-(-n // b) for n, b in zip(shape, blocks, strict=True)]),
            self.wide,
        )
        for axis, (n, b) in enumerate(zip(shape, blocks, strict=True)):
            if grid.shape[axis] > 1:
                grid = self.xp.repeat(grid, b, axis)[(slice(None),) * axis + (slice(n),)]
        return grid

    def reshaped(self, x):
        sizes, left = [], x.size
        for _ in range(self.rng.integers(1, 4)):
            sizes.append(self.pick([d for d in range(1, left + 1) if left % d == 0]))
            left //= sizes[-1]
        return x.reshape(*sizes, left)

    def move(self, x):
        xp, axis = self.xp, int(self.rng.integers(x.ndim))
        before = (slice(None),) * axis
        return self.pick(
            [
                lambda: x * self.factor(x.shape),
                lambda: x / self.factor(x.shape),
                lambda: -x,
                lambda: self.reshaped(x),
                lambda: x.transpose(*self.rng.permutation(x.ndim).tolist()),
                lambda: x[
                    (
                        *before,
                        slice(int(self.rng.integers(x.shape[axis])), None, self.pick([1, 1, 2])),
                    )
                ],
                lambda: xp.flip(x, axis),
                lambda: xp.concatenate([x, x * 2], axis),
                lambda: xp.pad(x, [(1, 2) if i == axis else (0, 0) for i in range(x.ndim)]),
                lambda: xp.where(self.factor(x.shape) > 0, x, 0),
                lambda: xp.take(x, self.rng.integers(x.shape[axis], size=4), axis),
            ]
        )()

    def step(self, y):
        xp = self.xp
        return self.pick(
            [
                lambda: y + self.factor(y.shape),
                lambda: self.factor(y.shape) - y,
                lambda: y * self.factor(y.shape),
                lambda: xp.maximum(y, self.factor(y.shape)),
                lambda: xp.where(y > 1, y, -2 * y),
                lambda: y + xp.abs(y),
                lambda: self.reshaped(y),
                lambda: y.transpose(*self.rng.permutation(y.ndim).tolist()),
                lambda: y.sum(0, keepdims=True),
                lambda: y - y.max(),
            ]
        )()

    def codes(self, shape):
        return self.xp.asarray(self.rng.integers(-2, 3, shape).astype(self.pick(FP8))).astype(
            self.wide
        )

    def run(self):
        lhs = self.codes([self.pick([2, 4, 6]) for _ in range(3)])
        for _ in range(self.rng.integers(5)):
            lhs = self.move(lhs)
        names = "abcd"[: lhs.ndim]
        roles = [self.pick(["batch", "free", "sum"]) for _ in names]
        shared = [i for i in self.rng.permutation(lhs.ndim) if roles[i] != "free"]
        shape = [*(lhs.shape[i] for i in shared), 6]
        rhs = self.codes(math.prod(shape)).reshape(shape) * self.factor(shape)
        kept = "".join(name for name, role in zip(names, roles, strict=True) if role != "sum")
        y = self.xp.einsum(f"{names},{''.join(names[i] for i in shared)}z->{kept}z", lhs, rhs)
        for _ in range(self.rng.integers(6)):
            y = self.step(y)
        return y, self.xp.tanh(y / 8)
