"""How wide operands are quantized."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from jax.typing import DTypeLike

from jax_fp8._src.core import formats
from jax_fp8._src.core.blocks import Block, other_axes


def checked_block(block: Sequence[int | None]) -> Block:
    try:
        sizes = tuple(None if size is None else operator.index(size) for size in block)
    except TypeError:
        raise TypeError(
            f"block must be a tuple with an int or None an axis; got {block!r}"
        ) from None
    if any(size is not None and size < 1 for size in sizes):
        raise ValueError(f"block sizes must be positive, or None for a whole axis; got {sizes}")
    return sizes


@dataclass(frozen=True)
class Spec:
    """One operand's format. `block` is (kept axes, contracted axes); None is one scale."""

    dtype: DTypeLike = formats.E4M3FN
    block: tuple[int | None, int | None] | None = None
    scale_dtype: DTypeLike = formats.F32

    def __post_init__(self) -> None:
        set_field = object.__setattr__
        set_field(self, "dtype", formats.checked(self.dtype, formats.FP8, "dtype"))
        set_field(
            self, "scale_dtype", formats.checked(self.scale_dtype, formats.SCALES, "scale_dtype")
        )
        if self.block is not None:
            set_field(self, "block", checked_block(self.block))
            if len(self.block) != 2:
                raise ValueError(f"a Spec's block is (kept, contracted); got {self.block}")

    def block_for(
        self, ndim: int, contracting: Sequence[int], separate: Sequence[int] = ()
    ) -> Block:
        """An entry an axis. A size applies to the last axis of its kind; None to all of them.

        No block spans the `separate` axes, which hold independent arrays, unless they contract.
        """
        block: list[int | None] = [1] * ndim
        kept = other_axes(ndim, (*contracting, *separate))
        for axes, size in zip((kept, sorted(contracting)), self.block or (None, None), strict=True):
            for axis in axes if size is None else axes[-1:]:
                block[axis] = size
        return tuple(block)


# For the two operands of a product. None leaves one as it is.
Specs = tuple[Spec | None, Spec | None]
PRODUCTS = ("forward", "input_gradient", "weight_gradient")
_ONLY_FOR_WEIGHTS = (
    "its range is too narrow for activations and gradients, and no GPU multiplies it. Use "
    '"rowwise" here. For inference, give quantize_params recipe="e3m4" or a Spec'
)


@dataclass(frozen=True)
class Recipe:
    """The formats of a product's two operands, and of the gradient in its backward products.

    `wide` names the products whose operands are not quantized, of "forward", "input_gradient"
    and "weight_gradient".
    """

    activation: Spec
    weight: Spec
    gradient: Spec
    wide: Collection[str] = ()

    def __post_init__(self) -> None:
        for name in ("activation", "weight", "gradient"):
            if not isinstance(spec := getattr(self, name), Spec):
                raise TypeError(f"a Recipe's {name} must be a Spec; got {spec!r}")
            if spec.dtype == formats.E3M4:
                raise ValueError(f"a Recipe's {name} cannot be e3m4: {_ONLY_FOR_WEIGHTS}")
        names = [self.wide] if isinstance(self.wide, str) else self.wide
        if not isinstance(names, Collection) or any(name not in PRODUCTS for name in names):
            raise ValueError(f"a Recipe's wide must list some of {PRODUCTS}; got {self.wide!r}")
        object.__setattr__(self, "wide", tuple(name for name in PRODUCTS if name in names))

    def specs(self, product: str) -> Specs:
        """Of the activation or the gradient, and then of what that multiplies."""
        if product in self.wide:
            return None, None
        return {
            "forward": (self.activation, self.weight),
            "input_gradient": (self.gradient, self.weight),
            "weight_gradient": (self.gradient, self.activation),
        }[product]


_ROWS = Spec(block=(1, None))
_TILES = Spec(block=(1, 128))
_MX = Spec(block=(1, 32), scale_dtype=formats.E8M0)
NAMED = {
    "tensorwise": Recipe(Spec(), Spec(), Spec(formats.E5M2)),
    "rowwise": Recipe(_ROWS, _ROWS, _ROWS),
    "blockwise": Recipe(_TILES, Spec(block=(128, 128)), _TILES),
    "mxfp8": Recipe(_MX, _MX, _MX),
    "rowwise_wide_wgrad": Recipe(_ROWS, _ROWS, _ROWS, wide=("weight_gradient",)),
}


def resolve(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str) and recipe in NAMED:
        return NAMED[recipe]
    if recipe == "e3m4":
        raise ValueError(f'"e3m4" is only for quantize_params: {_ONLY_FOR_WEIGHTS}')
    raise ValueError(f"unknown recipe {recipe!r}; pass a Recipe or one of {', '.join(NAMED)}")


def weight_spec(recipe: Recipe | Spec | str) -> Spec:
    """For weights that are quantized once, and never trained."""
    if isinstance(recipe, Spec):
        return recipe
    return Spec(formats.E3M4, (1, None)) if recipe == "e3m4" else resolve(recipe).weight
