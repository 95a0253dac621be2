// The short convolution over a tree. A thread has one channel.
#include "updates.cuh"

namespace specc {
namespace {

// A state is [taps, channels], with the newest input first.
template <class Half>
class ConvState {
 public:
  __device__ explicit ConvState(const CausalConv& call)
      : call_(call), channel_(blockIdx.x * kWarp + lane_index()) {
    SPECC_UNROLL
    for (int age = 0; age < kMaxTaps; ++age) {
      weights_[age] = has(age) ? Half::widen(call.weight[at(call.taps - 1 - age)]) : 0;
    }
  }

  __device__ void load(int slot) {
    SPECC_UNROLL
    for (int age = 0; age < kMaxTaps; ++age) {
      inputs_[age] =
          slot >= 0 && has(age) ? call_.recurrence.states[at(slot * call_.taps + age)] : 0;
    }
  }

  __device__ void store(int slot) const {
    SPECC_UNROLL
    for (int age = 0; age < kMaxTaps; ++age) {
      if (has(age)) call_.recurrence.states[at(slot * call_.taps + age)] = inputs_[age];
    }
  }

  __device__ void advance(int, StateUpdate update) {
    const Recurrence& recurrence = call_.recurrence;
    SPECC_UNROLL
    for (int age = kMaxTaps - 1; age > 0; --age) inputs_[age] = inputs_[age - 1];
    if (has(0) && has_row(recurrence, update)) {
      inputs_[0] = Half::widen(call_.input[at(update.row)]);
    } else if (has(0) && has_entry(recurrence, update)) {
      inputs_[0] = recurrence.tail[at(update.entry)];
    }
  }

  __device__ void emit(int, StateUpdate update) const {
    if (!has(0)) return;
    float sum = call_.bias ? Half::widen(call_.bias[channel_]) : 0;
    SPECC_UNROLL
    for (int age = 0; age < kMaxTaps; ++age) {
      if (has(age)) sum = fmaf(inputs_[age], weights_[age], sum);
    }
    call_.output[at(update.row)] = narrow<Half>(activate(call_.activation, sum));
    if (has_entry(call_.recurrence, update)) call_.recurrence.tail[at(update.entry)] = inputs_[0];
  }

  __device__ void zero_padding_rows() const {
    const Recurrence& recurrence = call_.recurrence;
    for (int row = live_rows(recurrence) + blockIdx.y; row < recurrence.rows; row += gridDim.y) {
      if (has(0)) call_.output[at(row)] = 0;
    }
  }

 private:
  __device__ bool has(int age) const { return age < call_.taps && channel_ < call_.channels; }
  __device__ size_t at(size_t row) const { return row * call_.channels + channel_; }

  const CausalConv& call_;
  const int channel_;
  float weights_[kMaxTaps], inputs_[kMaxTaps];
};

template <class Half>
__global__ void __launch_bounds__(kWarp) convolve(CausalConv call) {
  ConvState<Half> state(call);
  take_turn();
  run_updates(call.recurrence, state);
  state.zero_padding_rows();
}

}  // namespace

const char* launch(const CausalConv& call, void* stream) {
  const dim3 grid(ceil_div(call.channels, kWarp), call.recurrence.sequences);
  const Launch launch{grid, kWarp, sizeof(PathMemory), stream, true};
  return with_half(call.type, [&](auto half) { return launch(convolve<decltype(half)>, call); });
}

}  // namespace specc
