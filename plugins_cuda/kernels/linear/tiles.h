// The tiles of the matmul. They differ in speed, and never in their results.
#pragma once

#include "kernels/calls.h"

namespace specc {

struct Tile {
  int rows;
  int panels;   // A warp has this many panels of 16 outputs.
  int stages;   // Its ring of weights holds this many steps.
  bool sliced;  // Whether a block's warps divide the inputs among them, or else the outputs.
};

constexpr Tile kTiles[kTileChoices] = {
    {16, 1, 6, true}, {16, 2, 4, true}, {64, 1, 6, true}, {64, 2, 4, true}, {64, 2, 3, false}};

// Returns the tile that is likely to be fastest, for a shape that has not been timed.
int likely_tile(int rows, int outputs);
// Returns the tile that was chosen for this call's shape, or else the likely one.
int tile_for(const Linear& call);
const char* launch(const Linear& call, int tile, void* stream);

}  // namespace specc
