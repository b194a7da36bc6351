"""The calls that stand for each class of shapes, and their data.

Checked data is chosen so that every sum is exact, on any tensor cores and in any order. A right
kernel then equals the reference, and no tolerance can hide a race.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core.blocks import Block, Shape, grid_shape
from jax_fp8._src.core.formats import BF16, E4M3FN, E5M2, E8M0, F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.cuda_tuning.attention_trial import ManyRows
from jax_fp8._src.cuda_tuning.trial import Case, Data, Trial
from jax_fp8._src.native.epilogue import PRODUCT, Epilogue, Result
from jax_fp8._src.primitives.contraction import Contraction
from jax_fp8._src.primitives.gemm import Gemm, GemmArgs
from jax_fp8._src.primitives.quantize import Quantize
from jax_fp8._src.primitives.reduce import Reduce, ReduceArgs


def _draw(rng: np.random.Generator, values: np.ndarray, shape: Shape) -> np.ndarray:
    """By table, which is quick enough for whole weights."""
    return np.resize(values, 256)[rng.integers(0, 256, shape, np.uint8)]


def _values(rng: np.random.Generator, data: Data, dtype: np.dtype) -> np.ndarray:
    if data == "integers":
        return np.arange(-2, 3).astype(dtype)
    if data == "normal" or dtype.itemsize > 1:
        return rng.standard_normal(256).astype(dtype)
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    return codes[np.isfinite(codes.astype(F32))]


def _operand(shape: Shape, dtype: np.dtype, block: Block | None, scale_dtype: np.dtype) -> Operand:
    operand = Operand.of(jax.ShapeDtypeStruct(shape, dtype))
    if block is None:
        return operand
    scale = jax.ShapeDtypeStruct(grid_shape(shape, block), scale_dtype)
    return operand.replace(scale=scale, block=block)


_BIAS_AND_RELU = Epilogue(
    (Result("v1", F32), Result("v1", F32, absmax=True)),
    (("add", PRODUCT, "s0"), ("max", "v0", "c0")),
    np.float32(0).tobytes(),
)


@dataclass(frozen=True)
class Product(Trial):
    """`rows[0]` is timed at `n` and `k`. The other rows meet partial tiles and an epilogue."""

    family: str
    rows: tuple[int, ...]  # Of each expert, if there are any.
    lhs_block: Block | None  # None leaves the lhs in bf16.
    rhs_block: Block
    n: int = 7168
    k: int = 4096
    experts: int = 0
    promoted: bool = False
    k_major_rhs: bool = False
    scale_dtype: np.dtype = F32

    def cases(self) -> list[Case]:
        timed = self._case(self.rows[0], self.n, self.k, E4M3FN, Epilogue.cast_to(BF16))
        # One width is odd, and the other can be stored in vectors. cuBLASLt takes no odd width.
        extras = (16, 48) if self.family == "cublaslt" else (7, 8)
        # An odd K takes `mma` to the code that loads one element at a time.
        tails = (97, 96) if self.family == "mma" else (96, 96)
        return [timed] + [
            self._case(m, self.n // 2 + extra, self.k // 2 + tail, E5M2, _BIAS_AND_RELU)
            for m, extra, tail in zip(self.rows[1:], extras, tails, strict=False)
        ]

    def _case(self, m: int, n: int, k: int, lhs_dtype: np.dtype, epilogue: Epilogue) -> Case:
        rhs_shape: Shape = (n, k)
        rhs_block, k_axis, sizes = self.rhs_block, 1, None
        if self.k_major_rhs:
            rhs_shape, rhs_block, k_axis = (k, n), rhs_block[::-1], 0
        if self.experts:
            m *= self.experts
            rhs_shape, rhs_block = (self.experts, *rhs_shape), (1, *rhs_block)
            k_axis += 1
            sizes = jax.ShapeDtypeStruct((self.experts,), np.int32)
        lhs_dtype = BF16 if self.lhs_block is None else lhs_dtype
        lhs = _operand((m, k), lhs_dtype, self.lhs_block, self.scale_dtype)
        rhs = _operand(rhs_shape, E4M3FN, rhs_block, self.scale_dtype)
        grouped = sizes is not None
        contraction = Contraction(((1,), (k_axis,)), grouped=grouped, promoted=self.promoted)
        sides = (jax.ShapeDtypeStruct((1, n), F32),) if epilogue.steps else ()
        return Case(Gemm(contraction, epilogue), GemmArgs._make([lhs, rhs, sizes, sides]))

    def fill(self, case: Case, data: Data) -> Any:
        assert isinstance(case.op, Gemm)
        rng = np.random.default_rng(list(data.encode()))
        operands, sizes = case.args.operands, case.args.group_sizes
        column = rng.integers(operands[0].shape[1])
        filled = []
        for operand, (k_axis,) in zip(operands, case.op.contraction.contracting, strict=True):
            values = _values(rng, data, operand.data.dtype)
            if data == "codes":
                # Each sum has one term, so any two codes can meet.
                array = np.zeros(operand.shape, values.dtype)
                line = np.moveaxis(array, k_axis, 0)[column]
                line[...] = _draw(rng, values, line.shape)
            else:
                array = _draw(rng, values, operand.shape)
            scale = operand.scale
            if scale is not None:
                scale = _draw(rng, np.exp2(np.arange(-2.0, 2)).astype(scale.dtype), scale.shape)
            filled.append(operand.replace(data=array, scale=scale))
        if sizes is not None:
            shares = rng.dirichlet(np.full(self.experts, 2))
            sizes = rng.multinomial(operands[0].shape[0], shares).astype(np.int32)
        biases = [_draw(rng, np.arange(-8, 8, dtype=F32), each.shape) for each in case.args.sides]
        return GemmArgs._make([*filled, sizes, tuple(biases)])

    def expected(self, case: Case, args: Any) -> Sequence[Array]:
        """On the GPU, for speed, and in f32, so that no FP8 instruction takes part."""
        assert isinstance(case.op, Gemm)
        exact = Gemm(case.op.contraction.replace(precision=lax.Precision.HIGHEST), case.op.epilogue)

        def reference(args: GemmArgs) -> Sequence[Array]:
            return exact.reference(None, args.map_operands(lambda x: Operand.of(x.widened())))

        return jax.jit(reference, compiler_options={"xla_gpu_autotune_level": 0})(args)

    def in_bf16(self, case: Case, args: Any) -> tuple[Callable[[Any], Any], Any]:
        assert isinstance(case.op, Gemm)
        plain, widen = case.op.contraction.plain, jax.jit(lambda x: x.widened().astype(BF16))
        wide = args.map_operands(lambda x: Operand.of(widen(x)))
        return lambda wide: plain(wide.lhs.data, wide.rhs.data, wide.group_sizes, BF16), wide


def _with_ragged_shape(shape: Shape) -> list[Shape]:
    return [shape, tuple(n // 2 + 13 for n in shape)]


@dataclass(frozen=True)
class Reduction(Trial):
    kind: str
    block: Block
    shape: Shape = (8192, 4096)
    family: str = "reduce"

    def cases(self) -> list[Case]:
        op, shapes = Reduce(self.kind, self.block), _with_ragged_shape(self.shape)
        return [Case(op, ReduceArgs._make([jax.ShapeDtypeStruct(s, E4M3FN)])) for s in shapes]

    def fill(self, case: Case, data: Data) -> Any:
        rng, shape = np.random.default_rng(list(data.encode())), case.args.array.shape
        exact = "integers" if self.kind == "sum" and data == "codes" else data
        x = _draw(rng, _values(rng, exact, E4M3FN), shape)
        if data == "codes":
            # So few that the blocks' extremes differ, and each depends on a single element.
            x[rng.random(shape, F32) * max(shape) > 4] = 0
        return ReduceArgs._make([x])

    def in_bf16(self, case: Case, args: Any) -> tuple[Callable[[Any], Any], Any]:
        axes = tuple(axis for axis, size in enumerate(self.block) if size is None)
        function = jnp.sum if self.kind == "sum" else jnp.max
        return lambda x: function(x, axes), args.array.astype(BF16)


@dataclass(frozen=True)
class Quantization(Trial):
    block: Block
    order: tuple[int, ...] = (0, 1)
    shape: Shape = (8192, 4096)
    family: str = "quantize"

    def cases(self) -> list[Case]:
        inputs = [jax.ShapeDtypeStruct(shape, BF16) for shape in _with_ragged_shape(self.shape)]
        ops = Quantize(E4M3FN, F32, self.order), Quantize(E5M2, E8M0, self.order)
        return [
            Case(op, Operand.of(x).replace(block=self.block))
            for op, x in zip(ops, inputs, strict=True)
        ]

    def fill(self, case: Case, data: Data) -> Any:
        rng, x = np.random.default_rng(list(data.encode())), case.args
        # A factor for each row and each column, so that the blocks' scales differ.
        rows, columns = (rng.lognormal(size=n).astype(F32) for n in x.shape)
        values = _draw(rng, _values(rng, data, F32), x.shape) * rows[:, None] * columns
        return x.replace(data=values.astype(BF16))

    def in_bf16(self, case: Case, args: Any) -> tuple[Callable[[Any], Any], Any]:
        """A model in bf16 quantizes nothing, so the yardstick is one pass over the input."""
        return jnp.negative, args.data


ONE, ROWS, TILES, BLOCKS = (None, None), (1, None), (1, 128), (128, 128)
# Numbers of rows. Those of one tuple fall in one class.
VECTOR, FEW, SOME, MANY = (1, 1), (16, 5, 31), (256, 100), (4096, 1100, 1270)


def _decoding(rows: tuple[int, ...], lhs: Block | None, rhs: Block, **options: Any) -> Product:
    return Product("mma", rows, lhs, rhs, n=14336, **options)


def _of_experts(trial: Product) -> Product:
    return dataclasses.replace(trial, n=2048, k=2048, experts=16)


TRIALS: tuple[Trial, ...] = (
    Product("cublaslt", MANY, TILES, BLOCKS),
    Product("cublaslt", SOME, TILES, BLOCKS),
    Product("cublaslt", MANY, TILES, TILES),
    Product("cublaslt", MANY, ROWS, ROWS, promoted=True),
    ManyRows(),
    Product("wgmma", MANY, TILES, BLOCKS),
    Product("wgmma", SOME, TILES, BLOCKS),
    Product("wgmma", MANY, TILES, TILES),
    Product("wgmma", MANY, ROWS, ROWS),
    Product("wgmma", SOME, ROWS, ROWS),
    Product("wgmma", MANY, ROWS, ROWS, promoted=True),
    Product("wgmma", MANY, ONE, ONE),
    _of_experts(Product("wgmma", SOME, TILES, BLOCKS)),
    _of_experts(Product("wgmma", SOME, ROWS, ROWS)),
    *(_decoding(rows, None, rhs) for rhs in (BLOCKS, ROWS, ONE) for rows in (VECTOR, FEW)),
    _decoding(FEW, TILES, BLOCKS),
    _decoding(FEW, ROWS, ROWS),
    _decoding(FEW, None, (1, 32), scale_dtype=E8M0),
    _decoding(FEW, None, ROWS, k_major_rhs=True),
    Product("mma", SOME, None, BLOCKS),
    *(
        _of_experts(_decoding(rows, None, rhs))
        for rhs in (BLOCKS, ROWS)
        for rows in (VECTOR, FEW, SOME)
    ),
    Reduction("absmax", ONE),
    Reduction("max", ROWS),
    Reduction("sum", (None, 1)),
    Quantization(ONE),
    Quantization(ROWS),
    Quantization(TILES),
    Quantization((None, 1), order=(1, 0)),
    Quantization((128, 1), order=(1, 0)),
)
