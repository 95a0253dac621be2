#pragma once

#include <cstddef>
#include <vector>

namespace specc {

// Returns memory that is valid until the calling thread asks again. Each kind of operation has its
// own, since a cache line is slow to write once another core has read it.
template <class Operation>
void* scratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes)
    lines = std::vector<Line>(bytes / sizeof(Line) * 3 / 2 + 1);
  return lines.data();
}

}  // namespace specc
