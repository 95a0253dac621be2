// Remembers which tile each shape of matmul uses. runtime/engines/cuda/tuning.py chooses them.
#include "tiles.h"

#include <array>
#include <map>
#include <mutex>

namespace specc {
namespace {

constexpr int kUntuned = -1, kMostTunedRows = 128;
using Key = std::array<int32_t, 5>;

std::mutex mutex;
std::map<Key, int> chosen;

Key key_of(const MatmulShape& shape) {
  return {shape.bits, shape.outputs, shape.inputs, shape.gated, shape.rows};
}

}  // namespace

int likely_tile(int rows, int outputs) {
  if (rows > kMostTunedRows) return 4;
  return (rows > 16 ? 2 : 0) + (outputs >= 4096);
}

int tile_for(const Linear& call) {
  const bool gated = call.gate.values;
  int rows = 8, tile = kUntuned;
  while (rows < call.rows) rows *= 2;
  if (rows <= kMostTunedRows) {
    const std::lock_guard lock(mutex);
    const Key key = key_of({call.matrix.bits, call.outputs, call.inputs, gated, rows});
    tile = chosen.try_emplace(key, kUntuned).first->second;
  }
  return tile == kUntuned ? likely_tile(rows, call.outputs << gated) : tile;
}

bool specc_take_untuned_shape(MatmulShape* shape) {
  const std::lock_guard lock(mutex);
  for (const auto& [key, tile] : chosen) {
    if (tile != kUntuned) continue;
    *shape = {key[0], key[1], key[2], key[3], key[4]};
    return chosen.erase(key_of(*shape));
  }
  return false;
}

bool specc_choose_tile(const MatmulShape* shape, int tile) {
  // Up to 64 rows, one tile must hold them all, so that the weights are read once.
  if (tile < 0 || tile >= kTileChoices || (kTiles[tile].rows > 16) != (shape->rows > 16)) {
    return false;
  }
  const std::lock_guard lock(mutex);
  chosen[key_of(*shape)] = tile;
  return true;
}

}  // namespace specc
