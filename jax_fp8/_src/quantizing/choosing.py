"""Which of the weights that were found get quantized: by default, or as `where` says."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax_fp8._src.quantizing.weights import Weight


@dataclass(frozen=True)
class Candidate:
    """What `quantize_params`' `where` is told about a leaf.

    `uses` has "dot" if the leaf is the operand of one, "gather" if its rows are looked up, and
    "other" if it is read in any other way.
    """

    path: str
    shape: tuple[int, ...]
    uses: frozenset[str]
    # Why the default leaves it wide. Empty if that quantizes it.
    reason: str = ""

    @property
    def default(self) -> bool:
        """Whether it would be quantized with no `where`."""
        return not self.reason


def choose(weights: Sequence[Weight], where: Callable[[Candidate], bool] | None) -> list[Weight]:
    if where is None:
        return [weight for weight in weights if not weight.reason]
    if not callable(where):
        raise TypeError(f"where must be a function of a Candidate; got {where!r}")
    return [w for w in weights if where(Candidate(w.path, w.shape, w.uses, w.reason))]
