"""Grouped products as accelerators run them, held to the reference."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import jax_fp8 as fp8
from jax_fp8._src.primitives import expert_tiles
from tests.support import BF16, E4M3FN, F32, f64, lying, normal
from tests.support.lowerings import ROWS, TILES, check, magnitude, make

pytestmark = pytest.mark.on_gpu

ONE = (None,)
# For 240 rows, which six experts cut into tiles of 48.
SIZES = [
    [40] * 6,
    [0, 0, 0, 0, 0, 240],
    [49, 1, 97, 0, 48, 45],
    [7, 0, -3, 145, 0, 2],
    [100, 2**31 - 1, 2**31 - 1, 5, 0, 0],
    [0] * 6,
]


def groups(sizes, rows):
    ends = np.minimum(np.cumsum(np.maximum(sizes, 0), dtype=np.int64), rows)
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def by_experts(x, w, sizes):
    result = np.zeros((len(x), w.shape[2]))
    for rows, expert in zip(groups(sizes, len(x)), w, strict=True):
        result[rows] = x[rows] @ expert
    return result


def for_each(function, all_sizes):
    """One program, which sees the sizes only as it runs."""
    return lambda *args: lax.map(functools.partial(function, *args), np.int32(all_sizes))


@pytest.mark.parametrize(
    ("device", "lhs", "block", "dtype", "precision", "spelling", "roundings"),
    [
        ("H100", BF16, (1, None, 1), BF16, None, "scaled_after", 1),
        ("H100", (ROWS,), (1, None, 1), F32, None, "scaled_after", 0),
        ("H100", (ROWS,), (1, None, 1), F32, "high", "scaled_after", 0),
        ("H100", ONE, None, F32, None, "scaled_after", 0),
        ("H100", ((7, None),), (2, None, 8), F32, None, "scaled_after", 0),
        ("H100", F32, (2, None, 8), F32, "highest", "scaled_after", 0),
        ("H100", (TILES,), (1, 128, 8), BF16, None, "partial_sums", 1),
        ("H100", F32, (1, 128, 8), F32, "F32_F32_F32", "reference", 0),
        ("A100", (TILES,), (1, 128, 8), BF16, None, "dequantized", 2),
        ("MI250", BF16, (1, None, 1), BF16, None, "scaled_after", 1),
        ("MI300", BF16, (1, None, 1), BF16, None, "scaled_after", 1),
        ("MI300", F32, (2, None, 8), F32, None, "scaled_after", 2**-7),
        ("TPU", (ROWS,), (1, None, None), F32, None, "scaled_after", 0),
        ("TPU", (TILES,), (1, 128, 8), BF16, None, "dequantized", 2),
    ],
    ids=str,
)
def test_groups_of_any_sizes(run_as, device, lhs, block, dtype, precision, spelling, roundings):
    x, w = make(0, (240, 256), lhs), make(1, (6, 256, 64), (block,))
    product = functools.partial(fp8.ragged_dot, precision=precision, preferred_element_type=dtype)
    results, used = run_as(device, for_each(product, SIZES), x, w)
    assert set(used.split()) == {spelling}
    on_fp8_cores = device == "H100" and isinstance(x, fp8.Fp8Array)
    for result, sizes in zip(results, SIZES, strict=True):
        size = by_experts(magnitude(x), magnitude(w), sizes)
        check(result, by_experts(f64(x), f64(w), sizes), size, 256, roundings, on_fp8_cores)


@pytest.mark.parametrize("block", [(1, None, 1), (2, 128, 8), None], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_fewer_rows_than_experts(run_as, block, packed):
    x, w = make(0, (5, 200), (ROWS,)), make(1, (6, 200, 20), (block,))
    all_sizes = [[1, 0, 2, 0, 0, 2], [0, 0, 0, 5, 0, 0], [0, -1, 3, 0, 0, 0], [0] * 6]
    product = functools.partial(fp8.ragged_dot, preferred_element_type=F32)
    results, _ = run_as("H100", for_each(product, all_sizes), x, lying(w, 1) if packed else w)
    for result, sizes in zip(results, all_sizes, strict=True):
        size = by_experts(magnitude(x), magnitude(w), sizes)
        check(result, by_experts(f64(x), f64(w), sizes), size, 200, 0)


@pytest.mark.parametrize("device", ["H100", "TPU"])
def test_no_scale_of_an_empty_group_or_a_dead_row_shows(run_as, device):
    x = fp8.Fp8Array(np.ones((3, 8), E4M3FN), np.float32([[1], [2], [np.nan]]), ROWS)
    scale = np.float32([3, np.nan, 5, np.nan]).reshape(4, 1, 1)
    w = fp8.Fp8Array(np.ones((4, 8, 1), E4M3FN), scale, (1, None, None))
    result, _ = run_as(device, fp8.ragged_dot, x, w, np.int32([1, 0, 1, 0]))
    assert result[:, 0].tolist() == [24, 80, 0]


def with_gradients(recipe, x, w, cotangent, sizes):
    y, pull_back = jax.vjp(lambda x, w: fp8.ragged_dot(x, w, sizes, recipe=recipe), x, w)
    return y, *pull_back(cotangent)


@pytest.mark.parametrize(
    ("recipe", "dtype", "roundings"),
    [
        ("rowwise", F32, 0),
        ("rowwise", BF16, 2),
        ("tensorwise", F32, 0),
        ("blockwise", BF16, 3),
        ("rowwise_wide_wgrad", BF16, 1),
    ],
)
def test_both_gradients(run_as, recipe, dtype, roundings):
    """No term is negative, so a result is also the sum of its terms' magnitudes."""
    shapes = (240, 128), (6, 128, 64), (240, 64)
    args = [np.abs(normal(i, shape, dtype)) for i, shape in enumerate(shapes)]
    step = for_each(functools.partial(with_gradients, recipe), SIZES)
    results, expected = (run_as(device, step, *args)[0] for device in ("H100", "CPU"))
    for result, exact in zip(results, expected, strict=True):
        # The reference is rounded to the result's dtype too.
        check(result, exact, f64(exact), 256, roundings + (dtype == BF16), on_fp8_cores=True)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize("spoiled", [0, 1, 2], ids=["rows", "weights", "cotangent"])
def test_a_nan_in_one_expert_reaches_no_other(run_as, recipe, spoiled):
    sizes = np.int32([49, 1, 97, 0, 48, 40])
    args = [normal(i, shape, BF16) for i, shape in enumerate([(240, 128), (6, 128, 64), (240, 64)])]
    step, own = functools.partial(with_gradients, recipe), groups(sizes, 240)[2]
    clean, _ = run_as("H100", step, *args, sizes)
    args[spoiled][2 if spoiled == 1 else own] = np.nan
    args[0][235:] = args[2][235:] = np.nan
    results, _ = run_as("H100", step, *args, sizes)
    assert sum(np.isnan(f64(each)).any() for each in results) == 2
    for result, before, part in zip(results, clean, (own, own, 2), strict=True):
        np.testing.assert_array_equal(*(np.delete(f64(x), part, 0) for x in (result, before)))


@pytest.mark.parametrize(
    ("device", "has_own"), [("H100", False), ("MI250", False), ("MI300", True), ("TPU", True)]
)
def test_a_device_with_a_grouped_product_keeps_it(run_as, monkeypatch, device, has_own):
    calls = []
    x, w, sizes = normal(0, (64, 32), BF16), make(1, (2, 32, 8), (None,)), np.int32([60, 4])
    tiled = expert_tiles.rows_by_experts
    monkeypatch.setattr(expert_tiles, "rows_by_experts", lambda *a: calls.append(a) or tiled(*a))
    run_as(device, fp8.ragged_dot, x, w, sizes)
    assert bool(calls) != has_own


@pytest.mark.cpu_only
def test_each_device_of_a_mesh_tiles_its_own_rows(run_as, mesh):
    x, w = make(0, (240, 256), BF16), make(1, (6, 256, 64), ((1, None, 1),))

    def product(x, w, sizes):
        options = {"out_sharding": jax.P("x")} if mesh.explicit_axes else {}
        return fp8.ragged_dot(x, w, sizes, preferred_element_type=F32, **options)

    rows = jax.device_put(x, jax.P("x"))
    result, used = run_as("any GPU", product, rows, w, np.int32(SIZES[2]))
    assert "scaled_after" in used
    size = by_experts(magnitude(x), magnitude(w), SIZES[2])
    check(result, by_experts(f64(x), f64(w), SIZES[2]), size, 256, 0)
