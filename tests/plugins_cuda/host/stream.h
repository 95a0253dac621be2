// The stand-in's stream. tests/support/kernels/host_gpu.py keeps its queue.
#pragma once

#include <functional>

namespace host {

using Command = std::function<void()>;

// A stream is a function that takes each command, with the means to run it and to free it.
using Stream = void(Command* command, void (*run)(Command*), void (*free)(Command*));

// Without a stream, the command runs at once.
inline void enqueue(void* stream, Command command) {
  if (!stream) return command();
  reinterpret_cast<Stream*>(stream)(
      new Command(std::move(command)), [](Command* own) { (*own)(); },
      [](Command* own) { delete own; });
}

}  // namespace host
