// Which part of a product a tile covers, and where its operands lie. gemm_source.cc defines the
// problem's constants, and the family's planner the tile's.
#pragma once

#include "numbers.cuh"

struct Tile {
  int batch;         // Or the group.
  int row, row_end;  // Equal if there is nothing to do. row_end may lie beyond the tile.
  int col;
  bool has_product;  // False for the rows past the last group.

  // Where tiles divide the result evenly, these compile to nothing.
  static constexpr bool kWholeRows = !kGrouped && kM % kTileM == 0, kWholeCols = kN % kTileN == 0;
  DEVICE bool has_row(int r) const { return kWholeRows || r < row_end; }
  DEVICE bool has_col(int c) const { return kWholeCols || c < kN; }

  DEVICE int nearest_batch() const { return kGrouped ? lesser(batch, kBatch - 1) : batch; }

  // Where a run of `count` rows or columns starts, once it is moved back inside the result.
  DEVICE int nearest_row(int r, int count = 1) const {
    return kWholeRows ? r : kM == 1 ? 0 : lesser(r, row_end - count);
  }
  DEVICE int nearest_col(int c, int count = 1) const {
    return kWholeCols ? c : lesser(c, kN - count);
  }
};

// Running totals over the warp's lanes. Stopping at kM keeps them from overflowing.
DEVICE u32 capped_prefix_sum(u32 value) {
  const u32 lane = thread_index() % 32;
  UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = read_lane(value, (lane - distance) % 32);
    if (lane >= distance) value = lesser<u32>(value + earlier, kM);
  }
  return value;
}

// Each group starts a new row of tiles, and the rows past the last group count as one more group.
// A lane looks at a group, so the whole warp must call this.
DEVICE Tile find_group_rows(const Arguments& args, u32 tile_row) {
  const u32 lane = thread_index() % 32;
  u32 rows_before = 0, tiles_before = 0;
  NO_UNROLL for (int first = 0; first <= kBatch; first += 32) {
    const int group = first + lane;
    int size = kM;
    if (group < kBatch) size = load_code<Type::f32>(args.group_sizes, group);
    const u32 sizes = capped_prefix_sum(lesser(greater(size, 0), kM));
    const u32 end = lesser<u32>(rows_before + sizes, kM);
    const u32 previous_end = read_lane(end, (lane - 1) % 32);
    const u32 begin = lane == 0 ? rows_before : previous_end;
    const u32 tiles = ceil_div<u32>(end - begin, kTileM);
    const u32 tiles_end = tiles_before + capped_prefix_sum(tiles);
    if (const u32 reached = ballot(tile_row < tiles_end)) {
      const int owner = lowest_set_bit(reached);
      const int row = read_lane(begin + (tile_row + tiles - tiles_end) * kTileM, owner);
      return {first + owner, row, int(read_lane(end, owner)), 0, first + owner < kBatch};
    }
    rows_before = read_lane(end, 31);
    tiles_before = read_lane(tiles_end, 31);
  }
  return {};
}

// Tiles run down a band of kBand rows before they move right, so that the tiles in flight share
// their operands in L2.
DEVICE Tile find_tile(const Arguments& args, u32 index) {
  const u32 within = index % (kTilesAlongM * kTilesAlongN);
  const u32 band_top = within / (kBand * kTilesAlongN) * kBand;
  const u32 in_band = within % (kBand * kTilesAlongN);
  const u32 height = lesser<u32>(kBand, kTilesAlongM - band_top);
  const u32 tile_row = band_top + in_band % height;
  Tile tile{int(index / (kTilesAlongM * kTilesAlongN)), int(tile_row * kTileM), kM, 0, true};
  if constexpr (kGrouped) tile = find_group_rows(args, tile_row);
  tile.col = in_band / height * kTileN;
  return tile;
}

// The offset in elements of one matrix of an operand.
template <typename Side>
DEVICE i64 matrix_offset(const Arguments& args, int batch) {
  i64 offset = Side::batch_offset(batch);
  if constexpr (Side::kStackSize > 1) {
    const i64 index = int(load_code<Type::f32>(Side::pointers(args).index, 0));
    offset += lesser(greater<i64>(index, 0), Side::kStackSize - 1) * Side::kStackStride;
  }
  return offset;
}

template <typename Side>
DEVICE float load_scale(const Arguments& args, int batch, int row, int k) {
  const i64 offset = Side::scale_offset(batch, row, k);
  return load_value<Side::kScaleType>(Side::pointers(args).scale, offset);
}

// A scale that changes along K multiplies partial sums. Any other waits for the whole sum.
template <typename Side>
DEVICE float partial_scale(const Arguments& args, int batch, int row, int k) {
  return Side::kScalesPartialSums ? load_scale<Side>(args, batch, row, k) : 1.f;
}
template <typename Side>
DEVICE float final_scale(const Arguments& args, int batch, int row) {
  return Side::kScalesWholeSum ? load_scale<Side>(args, batch, row, 0) : 1.f;
}
