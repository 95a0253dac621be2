// The gated delta rule and Mamba-2's scan over a tree: prepare each update's input, advance the
// states, and normalise.
#include "updates.cuh"

namespace specc {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
// A column of a state maps a key to one number of the value. Some lanes share each.
constexpr int kColumnLanes = 8, kWarpColumns = kWarp / kColumnLanes;
constexpr int kLaneQuads = kMaxKeySize / kColumnLanes / 4;

// For each head, the tail keeps a key, a value, a decay and a strength.
__host__ __device__ int entry_size(const DeltaRule& call) {
  return call.key_size + call.value_size + 2;
}

// An update's input is its query and then such an entry, padded to a multiple of 16 bytes.
__host__ __device__ int input_size(const DeltaRule& call) {
  return call.key_size + entry_size(call) + 2;
}

struct Buffers {
  float* inputs;    // [updates, value_heads, input_size]
  float* recalled;  // [rows, value_heads, value_size]
  size_t bytes;

  __device__ float* input(const DeltaRule& call, size_t update, int head) const {
    return inputs + (update * call.value_heads + head) * input_size(call);
  }
};

Buffers buffers_of(const DeltaRule& call) {
  const size_t heads = call.value_heads;
  Workspace space(call.workspace);
  return {space.take<float>(call.recurrence.update_count * heads * input_size(call)),
          space.take<float>(call.recurrence.rows * heads * call.value_size), space.bytes()};
}

__device__ float* tail_entry(const DeltaRule& call, size_t entry, int head) {
  return call.recurrence.tail + (entry * call.value_heads + head) * entry_size(call);
}

__device__ const uint16_t* qkv_of(const DeltaRule& call, size_t row) {
  return call.qkv + row * (2 * call.key_heads * call.key_size + call.value_heads * call.value_size);
}

template <class Half>
__device__ void widen_all(float* to, const uint16_t* from, int size) {
  for (int i = lane_index(); i < size; i += kWarp) to[i] = Half::widen(from[i]);
}

template <class Half>
__device__ void to_length(float* to, const uint16_t* from, int size, float length) {
  float squares = 0;
  for (int i = lane_index(); i < size; i += kWarp) {
    squares = fmaf(Half::widen(from[i]), Half::widen(from[i]), squares);
  }
  const float scale = rsqrtf(reduce_lanes<kWarp>(squares, Sum{}) + 1e-6f) * length;
  for (int i = lane_index(); i < size; i += kWarp) to[i] = Half::widen(from[i]) * scale;
}

// A warp takes one head of one update. Replayed entries are copied too, since the next kernel may
// overwrite them in the tail.
template <class Half>
__global__ void __launch_bounds__(kThreads) prepare_updates(DeltaRule call, Buffers buffers) {
  const StateUpdate update = call.recurrence.updates[blockIdx.x];
  const int head = blockIdx.y * kWarps + warp_index(), keys = call.key_size;
  take_turn();
  if (head >= call.value_heads) return;
  float *query = buffers.input(call, blockIdx.x, head), *entry = query + keys;
  if (!has_row(call.recurrence, update)) {
    if (!has_entry(call.recurrence, update)) return;
    const float* kept = tail_entry(call, update.entry, head);
    for (int i = lane_index(); i < entry_size(call); i += kWarp) entry[i] = kept[i];
    return;
  }
  const size_t row = update.row, key_width = call.key_heads * keys;
  const uint16_t* qkv = qkv_of(call, row);
  const int first_key = head / (call.value_heads / call.key_heads) * keys;
  if (call.skip) {
    widen_all<Half>(query, qkv + first_key, keys);
    widen_all<Half>(entry, qkv + key_width + first_key, keys);
  } else {
    to_length<Half>(query, qkv + first_key, keys, rsqrtf(keys));
    to_length<Half>(entry, qkv + key_width + first_key, keys, 1);
  }
  widen_all<Half>(entry + keys, qkv + 2 * key_width + head * call.value_size, call.value_size);
  if (lane_index() == 0) {
    const uint16_t* gates = call.gates + row * (call.skip ? 1 : 2) * call.value_heads + head;
    const float time = Half::widen(gates[0]) + Half::widen(call.time_bias[head]);
    const float softplus = max(time, 0.f) + log1pf(exponential(-fabsf(time)));
    entry[entry_size(call) - 2] =
        exponential(-exponential(Half::widen(call.log_rate[head])) * softplus);
    entry[entry_size(call) - 1] =
        call.skip ? softplus : sigmoid(Half::widen(gates[call.value_heads]));
  }
}

// A state is [value_heads, value_size, key_size]. A lane has every eighth quad of one column.
template <bool kScans>
class DeltaState {
 public:
  __device__ DeltaState(const DeltaRule& call, const Buffers& buffers)
      : call_(call),
        buffers_(buffers),
        head_(blockIdx.x * kWarpColumns / call.value_size),
        column_(blockIdx.x * kWarpColumns % call.value_size + lane_index() / kColumnLanes) {}

  __device__ void load(int slot) {
    each_quad([&](float4& own, int quad) { own = slot < 0 ? float4{} : stored(slot)[quad]; });
  }

  __device__ void store(int slot) {
    each_quad([&](float4& own, int quad) { stored(slot)[quad] = own; });
  }

  __device__ void advance(int index, StateUpdate) {
    const float* entry = buffers_.input(call_, index, head_) + call_.key_size;
    const auto* key = reinterpret_cast<const float4*>(entry);
    const float decay = entry[entry_size(call_) - 2], strength = entry[entry_size(call_) - 1];
    const float value = entry[call_.key_size + column_];
    const float change = (kScans ? value : value - recall(key) * decay) * strength;
    each_quad([&](float4& own, int quad) {
      const float4 k = key[quad];
      own = {fmaf(own.x, decay, k.x * change), fmaf(own.y, decay, k.y * change),
             fmaf(own.z, decay, k.z * change), fmaf(own.w, decay, k.w * change)};
    });
  }

  __device__ void emit(int index, StateUpdate update) {
    const float* query = buffers_.input(call_, index, head_);
    const float recalled = recall(reinterpret_cast<const float4*>(query));
    const size_t head = static_cast<size_t>(update.row) * call_.value_heads + head_;
    if (lane_index() % kColumnLanes == 0) {
      buffers_.recalled[head * call_.value_size + column_] = recalled;
    }
    if (column_ < kWarpColumns && has_entry(call_.recurrence, update)) {
      float* kept = tail_entry(call_, update.entry, head_);
      for (int i = lane_index(); i < entry_size(call_); i += kWarp)
        kept[i] = query[call_.key_size + i];
    }
  }

 private:
  template <class Use>
  __device__ void each_quad(Use use) {
    SPECC_UNROLL
    for (int i = 0; i < kLaneQuads; ++i) {
      const int quad = i * kColumnLanes + lane_index() % kColumnLanes;
      if (4 * quad < call_.key_size) use(quads_[i], quad);
    }
  }

  __device__ float recall(const float4* key) {
    float sum = 0;
    each_quad([&](float4& own, int quad) {
      const float4 k = key[quad];
      sum += fmaf(own.x, k.x, own.y * k.y) + fmaf(own.z, k.z, own.w * k.w);
    });
    return reduce_lanes<kColumnLanes>(sum, Sum{});
  }

  __device__ float4* stored(size_t slot) const {
    const size_t column = (slot * call_.value_heads + head_) * call_.value_size + column_;
    return reinterpret_cast<float4*>(call_.recurrence.states + column * call_.key_size);
  }

  const DeltaRule& call_;
  const Buffers& buffers_;
  const int head_, column_;
  float4 quads_[kLaneQuads];
};

template <bool kScans>
__global__ void __launch_bounds__(kWarp) advance_states(DeltaRule call, Buffers buffers) {
  DeltaState<kScans> state(call, buffers);
  take_turn();
  run_updates(call.recurrence, state);
}

// A warp takes one head of one row. A padding row gets zeros.
template <class Half>
__global__ void __launch_bounds__(kThreads) normalise_recalled(DeltaRule call, Buffers buffers) {
  const int row = blockIdx.x, head = blockIdx.y * kWarps + warp_index(), size = call.value_size;
  const bool live = row < live_rows(call.recurrence);
  take_turn();
  if (head >= call.value_heads) return;
  const size_t start = (static_cast<size_t>(row) * call.value_heads + head) * size;
  auto recalled = [&](int i) { return live ? buffers.recalled[start + i] : 0; };
  float squares = 0;
  for (int i = lane_index(); i < size; i += kWarp)
    squares = fmaf(recalled(i), recalled(i), squares);
  const float scale = rsqrtf(__fdividef(reduce_lanes<kWarp>(squares, Sum{}), size) + call.epsilon);
  for (int i = lane_index(); i < size; i += kWarp) {
    call.output[start + i] = narrow<Half>(recalled(i) * scale * Half::widen(call.gain[i]));
  }
}

struct NormMemory {
  float squares[kWarps];
};

// A block takes one row's heads that share a key. A padding row gets zeros.
template <class Half>
__global__ void __launch_bounds__(kThreads) normalise_scanned(DeltaRule call, Buffers buffers) {
  auto& warp_squares = shared_memory<NormMemory>().squares;
  const int width = call.value_heads * call.value_size, size = width / call.key_heads;
  const int first = blockIdx.y * size + threadIdx.x, end = (blockIdx.y + 1) * size;
  const bool live = static_cast<int>(blockIdx.x) < live_rows(call.recurrence);
  const size_t start = static_cast<size_t>(blockIdx.x) * width;
  const uint16_t* values = qkv_of(call, blockIdx.x) + 2 * call.key_heads * call.key_size;
  take_turn();
  auto gated = [&](int i) {
    if (!live) return 0.f;
    const float skip = Half::widen(call.skip[i / call.value_size]);
    const float sum = fmaf(Half::widen(values[i]), skip, buffers.recalled[start + i]);
    return sum * Half::widen(call.output_gate[start + i]);
  };
  float squares = 0;
  for (int i = first; i < end; i += kThreads) squares = fmaf(gated(i), gated(i), squares);
  squares = reduce_lanes<kWarp>(squares, Sum{});
  if (lane_index() == 0) warp_squares[warp_index()] = squares;
  __syncthreads();
  squares = 0;
  for (float own : warp_squares) squares += own;
  const float scale = rsqrtf(__fdividef(squares, size) + call.epsilon);
  for (int i = first; i < end; i += kThreads) {
    call.output[start + i] = narrow<Half>(gated(i) * scale * Half::widen(call.gain[i]));
  }
}

}  // namespace

size_t workspace_bytes(const DeltaRule& call) { return buffers_of(call).bytes; }

const char* launch(const DeltaRule& call, void* stream) {
  const Recurrence& recurrence = call.recurrence;
  const Buffers buffers = buffers_of(call);
  const int head_blocks = ceil_div(call.value_heads, kWarps);
  const dim3 columns(call.value_heads * call.value_size / kWarpColumns, recurrence.sequences);
  const Launch prepare{dim3(recurrence.update_count, head_blocks), kThreads, 0, stream, true};
  const Launch advance{columns, kWarp, sizeof(PathMemory), stream, true};
  const dim3 norms(recurrence.rows, call.skip ? call.key_heads : head_blocks);
  const Launch normalise{norms, kThreads, call.skip ? sizeof(NormMemory) : 0, stream, true};
  return with_half(call.type, [&](auto half) {
    using Half = decltype(half);
    const auto advancing = call.skip ? advance_states<true> : advance_states<false>;
    const auto normalising = call.skip ? normalise_scanned<Half> : normalise_recalled<Half>;
    const char* error = prepare(prepare_updates<Half>, call, buffers);
    if (!error) error = advance(advancing, call, buffers);
    return error ? error : normalise(normalising, call, buffers);
  });
}

}  // namespace specc
