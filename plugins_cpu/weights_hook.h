// Lets the runtime bring a matrix into memory just before it is multiplied.
#pragma once

namespace specc {

// Returns once the weights at this address are there, or false if they cannot be had.
using WeightsHook = bool (*)(const void* weights);

// For the thread that runs the session.
inline thread_local WeightsHook weights_hook = nullptr;

}  // namespace specc
