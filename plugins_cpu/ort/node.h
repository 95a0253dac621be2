// Checked access to a node's attributes and tensors. Every failure is an exception.
#pragma once

#include <array>
#include <initializer_list>
#include <optional>
#include <string>

#include "kernels/kernels.h"
#include "ort/abi.h"

namespace specc::ort {

extern Api api;

void check(Status* status);

// The choices that the session made when it registered the library.
struct Settings {
  const Kernels* kernels;
  int threads;
};

struct Port {
  const char* name;
  Type type;
  Presence presence = kRequired;
};

class Attributes {
 public:
  explicit Attributes(const KernelInfo* info) : info_(info) {}
  int64_t integer(const char* name, std::optional<int64_t> if_absent = {}) const;
  float real(const char* name, std::optional<float> if_absent = {}) const;
  std::string text(const char* name) const;

 private:
  const KernelInfo* info_;
};

constexpr int64_t kAnySize = -1;
using Shape = std::initializer_list<int64_t>;

// An absent optional input has no data and a shape of zeros.
struct Tensor {
  bool present = false;
  void* data = nullptr;
  Type type = kAny;
  std::array<int64_t, 5> shape = {};

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

class Call {
 public:
  Call(KernelContext* context, const Port* inputs) : context_(context), inputs_(inputs) {}

  // Throws unless the input has its port's type and this shape.
  Tensor input(size_t index, Shape shape) const;
  void* output(size_t index, Shape shape) const;

 private:
  KernelContext* context_;
  const Port* inputs_;
};

}  // namespace specc::ort
