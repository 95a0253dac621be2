// Lets the runtime bring a matrix into memory just before it is multiplied.
#pragma once

namespace specc {

// Returns true once the weights at this address are in memory, or false if they cannot be read.
using WeightsHook = bool (*)(const void* weights);

// Only the thread that runs the session sets and calls it.
inline thread_local WeightsHook weights_hook = nullptr;

}  // namespace specc
