"""What XLA's GPU compiler makes of each default lowering."""

import functools

import jax
import pytest

import jax_fp8 as fp8
from jax_fp8._src.core.formats import E4M3FNUZ, E5M2
from tests.support import BF16, E4M3FN, E8M0, F32
from tests.support.gpu_compiler import (
    CUBLAS_WORKSPACE,
    GPUS,
    MIB,
    SLOT,
    Compiled,
    compile_for,
    devices,
    quantized,
    wide,
)

pytestmark = pytest.mark.gpu_compile

M, N, K = 4096, 7168, 4096
ROWS, TILES, BLOCKS = (1, None), (1, 128), (128, 128)
MXFP8 = (1, 32), E4M3FN, E8M0
WITH_FP8 = ["L40S", "H100", "B200"]
BF16_OPERANDS = 2 * (M + N) * K
on_each_gpu = pytest.mark.parametrize("gpu", GPUS)


def linear(x, w, **options):
    return fp8.dot(x, w.T, **options)


def operands(lhs, rhs, rows=M):
    x = wide(rows, K, dtype=lhs) if lhs in (BF16, F32) else quantized((rows, K), *lhs)
    return x, quantized((N, K), *rhs)


@on_each_gpu
@pytest.mark.parametrize("block", [None, ROWS], ids=["one scale", "row scales"])
def test_fp8_by_fp8_is_an_fp8_gemm(gpu, block):
    compiled = compile_for(gpu, linear, *operands([block], [block]))
    assert len(compiled.products) == 1
    if gpu == "A100":
        assert compiled.types == {"bf16"} and compiled.temporary <= BF16_OPERANDS
    else:
        assert compiled.types == {"fp8"} and compiled.temporary <= CUBLAS_WORKSPACE


@pytest.mark.parametrize("gpu", WITH_FP8)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_one_scale_folds_into_cublas(gpu, dtype):
    product = functools.partial(linear, preferred_element_type=dtype)
    compiled = compile_for(gpu, product, *operands([None], [None]), triton=False)
    assert [each[:2] for each in compiled.products] == [("cublas", ("fp8", "fp8"))]
    # Nothing but the product writes a result, so no second pass scales it.
    assert (compiled.written("bf16") + compiled.written("f32")).count(M * N) == 1
    assert compiled.temporary <= CUBLAS_WORKSPACE


@on_each_gpu
@pytest.mark.parametrize("precision", ["high", "highest", "ANY_F8_ANY_F8_F32"])
def test_a_higher_precision_promotes(gpu, precision):
    product = functools.partial(linear, precision=precision)
    compiled = compile_for(gpu, product, *operands([ROWS], [ROWS]))
    (only,) = compiled.products
    assert not only.sums_fast and compiled.types == {"bf16" if gpu == "A100" else "fp8"}
    assert compiled.temporary <= 4 * M * N + CUBLAS_WORKSPACE


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize(
    ("lhs", "rhs", "rows"),
    [
        ([None, E5M2], [None], M),
        ([None, E5M2], [None, E5M2], M),
        ([ROWS, E4M3FNUZ], [ROWS, E4M3FNUZ], M),
        ([ROWS], [ROWS], 33),
        ([ROWS], [ROWS], 3),
        ([TILES], [BLOCKS], 16),
        (MXFP8, MXFP8, M),
    ],
)
def test_high_promotes_whatever_the_operands(lhs, rhs, rows, triton):
    product = functools.partial(linear, precision="high")
    compiled = compile_for("H100", product, *operands(lhs, rhs, rows), triton=triton)
    (only,) = compiled.products
    assert not only.sums_fast and "f32" not in compiled.types


def test_high_does_not_mean_tf32():
    product = functools.partial(linear, precision="high")
    (only,) = compile_for("H100", product, *operands(F32, [ROWS])).products
    assert only.operands == ("f32", "f32") and "highest" in only.line.lower()


@on_each_gpu
@pytest.mark.parametrize("lhs", [[TILES], BF16, F32], ids=["tiles", "bf16", "f32"])
def test_block_scales_with_many_rows(gpu, lhs):
    rows = 3072  # So that the result's size is neither operand's.
    compiled = compile_for(gpu, linear, *operands(lhs, [BLOCKS], rows))
    assert compiled.types == {"bf16"}
    assert {rows * K, N * K}.isdisjoint(compiled.written("f32"))
    allowed = 2 * (rows + N) * K
    if lhs is F32:
        # It is two bf16 terms, and the first one's product waits for the second's.
        allowed += 2 * rows * K + 4 * rows * N
    assert compiled.temporary <= allowed


@pytest.mark.parametrize("gpu", ["H100", "B200"])
@pytest.mark.parametrize("rows", [1, 16, 32])
@pytest.mark.parametrize("lhs", [[TILES], BF16], ids=["tiles", "bf16"])
def test_block_scales_with_few_rows(gpu, rows, lhs):
    compiled = compile_for(gpu, linear, *operands(lhs, [BLOCKS], rows))
    # With one row there is no dot: a reduction reads the weight.
    assert compiled.types == (set() if rows == 1 else {"bf16" if lhs is BF16 else "fp8"})
    partial_sums = 2 * max(rows, 2) * N * K // 128
    assert compiled.temporary <= partial_sums + MIB // 4


@pytest.mark.parametrize("gpu", ["A100", "L40S"])
def test_older_gpus_widen_a_weight_to_bf16_at_most_and_not_for_one_row(gpu):
    for block in ROWS, BLOCKS:
        assert compile_for(gpu, linear, *operands(BF16, [block], 1)).temporary <= MIB
    compiled = compile_for(gpu, linear, *operands(BF16, [BLOCKS], 16))
    assert compiled.types == {"bf16"} and compiled.temporary <= 2 * N * K + 4 * MIB


@on_each_gpu
@pytest.mark.parametrize("rows", [16, M])
def test_mxfp8(gpu, rows):
    compiled = compile_for(gpu, linear, *operands(MXFP8, MXFP8, rows))
    (only,) = compiled.products
    if gpu == "B200" or (gpu, rows) == ("H100", 16):
        assert only[:2] == ("scaled-dot", ("fp8", "fp8")) and compiled.temporary == 0
    else:
        assert only.runner != "scaled-dot" and compiled.types <= {"fp8", "bf16"}
        assert compiled.temporary <= BF16_OPERANDS


def test_mxfp8_avoids_the_scaled_dot_where_it_would_not_compile(monkeypatch):
    tiny = quantized((3, 32), *MXFP8), quantized((5, 32), *MXFP8)
    assert "scaled-dot" not in compile_for("B200", linear, *tiny).text
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")
    without = compile_for("B200", lambda *a: linear(*a), *operands(MXFP8, MXFP8), triton=False)
    assert without.types == {"bf16"}


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.parametrize(
    ("lhs", "rhs", "types"),
    [([ROWS], [ROWS], {"fp8"}), ([TILES], [BLOCKS], {"bf16"}), (MXFP8, MXFP8, {"bf16"})],
    ids=["rows", "blocks", "MXFP8"],
)
def test_two_gpus_gather_nothing(kind, lhs, rhs, types):
    axis_type = getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto"))
    mesh = jax.sharding.Mesh(devices("B200", 2), ("rows",), axis_types=(axis_type,))
    specs = jax.P("rows"), jax.P()

    def placed(tree, spec):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(lambda x: x.update(sharding=sharding), tree)

    function = functools.partial(linear, precision="high" if lhs == [ROWS] else None)
    if kind == "Manual":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[0])
    args = map(placed, operands(lhs, rhs), specs)
    compiled = Compiled(jax.jit(function).lower(*args).compile())
    assert compiled.types == types and "all-gather" not in compiled.text


@pytest.mark.parametrize("gpu", ["A100", "H100"])
@pytest.mark.parametrize("block", [None, ROWS, (None, 1), TILES, BLOCKS, (1, 100)], ids=str)
def test_quantize_keeps_only_scales(gpu, block):
    quantize = functools.partial(fp8.quantize, block=block)
    assert compile_for(gpu, quantize, wide(K, K)).temporary <= MIB


@on_each_gpu
def test_other_conversions_and_reductions_keep_only_scales(gpu):
    x, q = wide(K, K), quantized((K, K), BLOCKS)
    for function, arg in [
        (functools.partial(fp8.quantize, block=(1, 32), scale_dtype=E8M0), x),
        (functools.partial(fp8.quantize, scale=0.3), x),
        (lambda x: fp8.prepack(fp8.quantize(x, block=(None, 1)), 0), x),
        (fp8.Fp8Array.dequantize, q),
        (lambda q: (fp8.max(q), fp8.sum(q.data, 0)), q),
    ]:
        assert compile_for(gpu, function, arg).temporary <= 4 * K * K // 32 + SLOT


@pytest.mark.parametrize(
    "use",
    [
        lambda x: fp8.dot(x.astype(E4M3FN), x.astype(BF16)),
        lambda x: fp8.dot(x[:1].astype(E4M3FN), x.astype(BF16)),
        lambda x: fp8.dot(x, fp8.Fp8Array(x.astype(E4M3FN), x[:4, :4], BLOCKS)),
        lambda x: fp8.Fp8Array(x.astype(E4M3FN), 0.3).dequantize(),
        lambda x: fp8.sum(x.astype(E4M3FN)),
        lambda x: fp8.quantize(x).data.astype(F32),
    ],
)
def test_a_cast_to_fp8_survives(use):
    assert "f8e4m3fn[" in compile_for("A100", use, wide(512, 512, dtype=F32)).text


@on_each_gpu
@pytest.mark.parametrize("rows", [1, 16, M])
@pytest.mark.parametrize(
    ("lhs", "rhs", "precision"),
    [
        ([ROWS], [ROWS], None),
        ([ROWS], [ROWS], "high"),
        (BF16, [ROWS], None),
        ([TILES], [BLOCKS], None),
        (MXFP8, MXFP8, None),
    ],
    ids=["rows", "promoted", "bf16", "blocks", "mxfp8"],
)
def test_explain_knows_which_products_use_fp8_tensor_cores(gpu, rows, lhs, rhs, precision):
    product, args = functools.partial(linear, precision=precision), operands(lhs, rhs, rows)
    compiled = compile_for(gpu, product, *args)
    # Before Blackwell, XLA's scaled dot widens its operands in registers.
    widens = gpu != "B200" and any(each.runner == "scaled-dot" for each in compiled.products)
    (dot,) = fp8.explain(product, device=gpu)(*args).dots
    assert dot.fp8_cores == (compiled.types == {"fp8"} and not widens)
