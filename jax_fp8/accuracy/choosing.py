"""Which of the weights that were found get quantized: by default, or as `where` says."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from jax_fp8.accuracy.running import has_values
from jax_fp8.accuracy.weights import Weight


@dataclass(frozen=True)
class Candidate:
    """What `quantize_params`' `where` is told about a leaf.

    `uses` has "dot" if the leaf is the operand of one, "gather" if its rows are looked up, and
    "other" if it is read in any other way.
    """

    path: str
    shape: tuple[int, ...]
    uses: frozenset[str]
    _reason: str = field(default="", repr=False)
    # Shared by one call's candidates: those whose default `where` has asked for.
    _asked: set[str] = field(default_factory=set, repr=False, compare=False)

    @property
    def reason(self) -> str:
        """Why the default leaves it wide. Empty if that quantizes it."""
        self._asked.add(self.path)
        return self._reason

    @property
    def default(self) -> bool:
        """Whether it would be quantized with no `where`."""
        return not self.reason


def choose(weights: Sequence[Weight], where: Callable[[Candidate], bool] | None) -> list[Weight]:
    if where is None:
        return [weight for weight in weights if not weight.reason]
    asked: set[str] = set()
    chosen = [w for w in weights if where(Candidate(w.path, w.shape, w.uses, w.reason, asked))]
    protected = [weight for weight in chosen if weight.reason]
    # It turns some down and takes others, so it was likely written only to take fewer.
    if not asked and 0 < len(protected) < len(chosen) < len(weights):
        warnings.warn(
            f"`where` also quantizes {protected[0].path}, which the default leaves wide: "
            f"{protected[0].reason}. To narrow the default, write `lambda c: c.default and ...`; "
            "to add to it, `lambda c: c.default or ...`.",
            stacklevel=3,
        )
    return chosen


def warn_of_copied_tables(chosen: Sequence[Weight], weights: Sequence[Weight]) -> None:
    """Some checkpoints store a tied head as a second copy of its table."""
    tables = [weight for weight in weights if "gather" in weight.uses]
    for head in (weight for weight in chosen if "gather" not in weight.uses):
        if table := next((each for each in tables if _is_copy(head, each)), None):
            warnings.warn(
                f"{head.path} is a copy of the table {table.path}, and rounding a tied head can "
                "cost more accuracy than all of the layers do. Pass calibration=, or leave it wide "
                f"with where=lambda c: c.default and c.path != {head.path!r}.",
                stacklevel=3,
            )


def _is_copy(head: Weight, table: Weight) -> bool:
    a, b = head.value, table.value
    if not has_values((a, b)) or a.shape not in (b.shape, b.shape[::-1]):
        return False
    if not all(getattr(x, "is_fully_addressable", True) for x in (a, b)):
        return False
    a, b = np.asarray(a), np.asarray(b)
    # The first rows tell most pairs apart. Equal rows are a placeholder, such as ones.
    matches = (np.array_equal(a[:1], x[:1]) and np.array_equal(a, x) for x in (b, b.T))
    return any(matches) and not np.array_equal(a[:1], a[-1:])
