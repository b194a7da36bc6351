// Which part of a product a tile covers. gemm_source.cc defines the problem's constants, and the
// family's planner the tile's.
#pragma once

#include "gemm_operands.cuh"

struct Tile {
  int batch;         // Or the group.
  int row, row_end;  // Equal if there is nothing to do. row_end may lie beyond the tile.
  int col;
  bool has_product;  // False for the rows past the last group.

  // Where tiles divide the result evenly, these compile to nothing.
  static constexpr bool kWholeCols = kN % kTileN == 0;
  DEVICE bool has_row(int r) const { return kWholeRows || r < row_end; }
  DEVICE bool has_col(int c) const { return kWholeCols || c < kN; }

  DEVICE int nearest_batch() const { return kGrouped ? lesser(batch, kBatch - 1) : batch; }

  // Where a run of `count` rows or columns starts, once it is moved back inside the result.
  DEVICE int nearest_row(int r, int count = 1) const {
    return kWholeRows ? r : kOneRow ? 0 : lesser(r, row_end - count);
  }
  DEVICE int nearest_col(int c, int count = 1) const {
    return kWholeCols ? c : lesser(c, kN - count);
  }
};

// Running totals over the warp's lanes. Stopping at M keeps them from overflowing.
DEVICE u32 capped_prefix_sum(u32 value, u32 m) {
  const u32 lane = thread_index() % 32;
  UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = read_lane(value, (lane - distance) % 32);
    if (lane >= distance) value = lesser<u32>(value + earlier, m);
  }
  return value;
}

// Each group starts a new row of tiles, and the rows past the last group count as one more group.
// A lane looks at a group, so the whole warp must call this.
DEVICE Tile find_group_rows(const Arguments& args, u32 tile_row) {
  const u32 lane = thread_index() % 32;
  const int m = args.extents.rows;
  u32 rows_before = 0, tiles_before = 0;
  NO_UNROLL for (int first = 0; first <= kBatch; first += 32) {
    const int group = first + lane;
    int size = m;
    if (group < kBatch) size = load_code<Type::f32>(args.group_sizes, group);
    const u32 sizes = capped_prefix_sum(lesser(greater(size, 0), m), m);
    const u32 end = lesser<u32>(rows_before + sizes, m);
    const u32 previous_end = read_lane(end, (lane - 1) % 32);
    const u32 begin = lane == 0 ? rows_before : previous_end;
    const u32 tiles = ceil_div<u32>(end - begin, kTileM);
    const u32 tiles_end = tiles_before + capped_prefix_sum(tiles, m);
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

// Tiles run down a band of rows before they move right, so that the tiles in flight share
// their operands in L2.
DEVICE Tile find_tile(const Arguments& args, u32 index) {
  // With few rows, a tile that is known to start at row 0 saves the registers of its addresses.
  const u32 tile_rows = kOneTileRow ? 1 : args.extents.tile_rows, band = lesser(kBand, tile_rows);
  const u32 batch = kGrouped || kBatch == 1 ? 0 : index / (tile_rows * kTilesAlongN);
  const u32 within = index - batch * tile_rows * kTilesAlongN;
  const u32 band_top = within / (band * kTilesAlongN) * band;
  const u32 in_band = within - band_top * kTilesAlongN;
  const u32 height = lesser(band, tile_rows - band_top);
  const u32 tile_row = kOneTileRow ? 0 : band_top + in_band % height;
  Tile tile{int(batch), int(tile_row * kTileM), args.extents.rows, 0, true};
  if constexpr (kGrouped) tile = find_group_rows(args, tile_row);
  tile.col = in_band / height * kTileN;
  return tile;
}
