"""The one table of what each primitive does. A primitive that is not here has no traits."""

import enum

from jax_fp8._src.core.primitive_moves import MOVEMENTS


class Trait(enum.Flag):
    # Each element of the result is an element of an input, at most cast, or is padding.
    MOVES = enum.auto()
    # A move that leaves each element where it is.
    IDLE = enum.auto()
    # A move of which the result needs no memory beside its input's.
    VIEWS = enum.auto()
    # A move that takes a part of an array.
    INDEXES = enum.auto()
    # It turns an array that is one number throughout into another such array.
    KEEPS_CONSTANT = enum.auto()
    # The result is zero if the first input is.
    KEEPS_ZERO = enum.auto()
    # It multiplies each element by something, which may be a sign or a mask.
    SCALES = enum.auto()
    ADDS = enum.auto()
    # The rewriter can apply it to FP8 codes and their scales, with nothing widened.
    FOLDS = enum.auto()
    # An elementwise step that a product's epilogue can take.
    EPILOGUE = enum.auto()
    # No backward pass applies such a function to a gradient.
    TRANSCENDENTAL = enum.auto()
    EXPONENTIAL = enum.auto()
    # It compares by size.
    ORDERS = enum.auto()
    # It takes away the axes in its parameter `axes`.
    REDUCES = enum.auto()
    # It ranks the elements along an axis.
    CHOOSES = enum.auto()
    # It replaces a part of its first input.
    WRITES = enum.auto()
    # It replaces or updates a part of its first input.
    UPDATES = enum.auto()
    DOT = enum.auto()
    # A dot, a convolution or attention.
    PRODUCT = enum.auto()
    # A call with a derivative rule of its own.
    CUSTOM_DERIVATIVE = enum.auto()


_MOVE = Trait.MOVES | Trait.KEEPS_ZERO
_ROWS = {
    " ".join(MOVEMENTS): Trait.MOVES | Trait.FOLDS,
    "all_gather pad": Trait.MOVES | Trait.FOLDS,
    "device_put optimization_barrier reduce_precision tile": Trait.MOVES,
    "copy name stop_gradient pvary": _MOVE | Trait.IDLE | Trait.KEEPS_CONSTANT,
    "sharding_constraint": _MOVE | Trait.IDLE,
    "convert_element_type": _MOVE | Trait.VIEWS | Trait.KEEPS_CONSTANT | Trait.EPILOGUE,
    "broadcast_in_dim": _MOVE | Trait.KEEPS_CONSTANT,
    "transpose reshape squeeze slice": _MOVE | Trait.VIEWS,
    "gather slice dynamic_slice": Trait.INDEXES,
    "mul div neg select_n": Trait.SCALES | Trait.FOLDS | Trait.EPILOGUE,
    "neg": Trait.KEEPS_CONSTANT | Trait.KEEPS_ZERO,
    "add add_any sub": Trait.ADDS | Trait.EPILOGUE,
    "exp expm1 exp2 log log1p tanh logistic erf erfc": Trait.TRANSCENDENTAL | Trait.EPILOGUE,
    "exp exp2": Trait.EXPONENTIAL,
    "lt le gt ge": Trait.ORDERS | Trait.EPILOGUE,
    "max min clamp abs pow integer_pow square sqrt rsqrt": Trait.EPILOGUE,
    "eq ne and or xor not is_finite copy stop_gradient": Trait.EPILOGUE,
    "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or": Trait.REDUCES,
    "argmax argmin": Trait.REDUCES | Trait.CHOOSES,
    "top_k approx_top_k sort": Trait.CHOOSES,
    "dynamic_update_slice scatter": Trait.WRITES | Trait.UPDATES,
    "scatter-add": Trait.ADDS | Trait.UPDATES,
    "scatter-sub scatter-mul scatter-min scatter-max": Trait.UPDATES,
    "dot_general ragged_dot_general scaled_dot scaled_matmul_wrapper": Trait.DOT | Trait.PRODUCT,
    "fp8_dot fp8_gemm": Trait.DOT | Trait.PRODUCT,
    "conv_general_dilated fp8_attention fp8_paged_attention": Trait.PRODUCT,
    "custom_jvp_call custom_vjp_call call_hi_primitive": Trait.CUSTOM_DERIVATIVE,
}


def having(traits: Trait) -> frozenset[str]:
    """The names of the primitives that have any of these."""
    return frozenset(name for names, row in _ROWS.items() if row & traits for name in names.split())


MOVES = having(Trait.MOVES)
FOLDS = having(Trait.FOLDS)
WRITES = having(Trait.WRITES)
ALL_DOTS = having(Trait.DOT)
PRODUCTS = having(Trait.PRODUCT)
CUSTOM_DERIVATIVES = having(Trait.CUSTOM_DERIVATIVE)
CONVOLUTION = "conv_general_dilated"
SCALED_DOTS = ("scaled_dot", "scaled_matmul_wrapper")
