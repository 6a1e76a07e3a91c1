// Finds where each position of a wave has its key and value.
#pragma once

#include "verify/ops/attention/cuda/device/rows.cuh"

namespace lastbit::cuda {

// As KeyRow.
inline int64_t KeyRowAt(const Wave& wave, int tile_index, int position) {
  const Call& call = wave.call;
  const WaveTile& tile = wave.tiles[tile_index];
  if (position < tile.start || position >= tile.length) return -1;
  bool seen = call.mask.entries == nullptr;
  for (int lane = 0; lane < tile.size && !seen; ++lane) {
    seen = RowSlot(wave, tile_index * kTileRows + lane).Sees(position);
  }
  if (!seen) return -1;
  const ListedRequest& request = call.requests[tile.request];
  const int64_t listed = tile.origin + position - request.first_listed;
  const int64_t page = Quotient(listed, request.page_size);
  const int64_t slot =
      call.page_starts[request.first_page + page] + (listed - page * request.page_size);
  return slot < 0 ? -1 : slot * call.kv_heads + tile.kv_head;
}

inline void LocateRow(const Operand& operand, int64_t row, const uint8_t* zeros, int position) {
  for (int i = 0; i < operand.count; ++i) {
    const Part& part = operand.parts[i];
    const Cursor cursor = row < 0 ? Cursor{zeros, zeros} : CursorOfRow(part, row);
    part.rows[position] = cursor.row;
    if (part.scales != nullptr) part.scales[position] = cursor.scales;
  }
}

// A block for each chunk. No later kernel knows about pages.
LASTBIT_KERNEL(LocateKeys, kThreads, 4) {
  const Chunk chunk = wave.chunks[BlockIndex()];
  const WaveTile& tile = wave.tiles[chunk.tile];
  const int end = EndOf(chunk, tile);
  for (int position = chunk.begin + ThreadIndex(); position < end; position += kThreads) {
    const int64_t row = KeyRowAt(wave, chunk.tile, position);
    const int at = tile.first_position + position;
    LocateRow(wave.call.keys, row, wave.call.zeros, at);
    LocateRow(wave.call.values, row, wave.call.zeros, at);
    if (position % kBlockKeys == 0) wave.tile_of_block[at / kBlockKeys] = chunk.tile;
  }
}

}  // namespace lastbit::cuda
