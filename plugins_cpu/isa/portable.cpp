// Kernels for any little-endian processor, written in the compiler's own 128-bit vectors.
#include "kernels/instantiate.h"

namespace specc {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "bundles are little-endian");

struct Portable : SumsIn16Bits {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Bits = uint32_t __attribute__((vector_size(16)));
  using Shorts = int16_t __attribute__((vector_size(16)));
  using WrappingShorts = uint16_t __attribute__((vector_size(16)));
  using Halves = Half __attribute__((vector_size(8)));

  static constexpr int kFloatTileRows = 2, kWideTileSums = 1;
  static constexpr int kInt8TileRows = 2, kInt8TilePanels = 1;

  static SPECC_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
    SPECC_UNROLL for (int i = 0; i < 4; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
  }

  static SPECC_INLINE Ints load_bytes(const int8_t* from) {
    return Ints{from[0], from[1], from[2], from[3]};
  }

  static SPECC_INLINE void store_bytes(int8_t* to, Ints values) {
    store_as(to, __builtin_convertvector(values, VectorOf<int8_t, 4>));
  }

  // Shifted into a float's fields, a half is 2^112 times too small.
  static SPECC_INLINE Floats load_halves(const Half* from) {
    const Bits half = __builtin_convertvector(load_as<Halves>(from), Bits);
    const Bits size = (half & 0x7fff) << 13;
    const Bits result = size >= 0x7c00u << 13 ? size | 0x7f800000 : (Bits)((Floats)size * 0x1p112f);
    return (Floats)(result | (half & 0x8000) << 16);
  }

  // Rounds to nearest even. Adding 0.5 leaves a subnormal half's bits at the bottom of the sum.
  static SPECC_INLINE void store_halves(Half* to, Floats values) {
    const Bits size = (Bits)values & 0x7fffffff;
    const Bits normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const Bits subnormal = (Bits)((Floats)size + 0.5f) & 0x7ff;
    Bits half = (Floats)size < 0x1p-14f ? subnormal : smaller(normal, splat<Bits>(0x7c00u));
    half = size > 0x7f800000 ? splat<Bits>(0x7e00u) : half;
    store_as(to, __builtin_convertvector(half | ((Bits)values >> 16 & 0x8000), Halves));
  }

  static SPECC_INLINE Ints add_products(Ints sums, Ints weights, int32_t quad) {
    const Ints quads = splat<Ints>(quad);
    const auto w = (WrappingShorts)weights;
    const auto low = (WrappingShorts)((Shorts)((WrappingShorts)quads << 8) >> 8);
    const auto high = (WrappingShorts)((Shorts)quads >> 8);
    return (Ints)((WrappingShorts)sums + (w & 0xff) * low + (w >> 8) * high);
  }
  static SPECC_INLINE Ints look_up(const uint8_t* table, Ints indices) {
    auto bytes = (VectorOf<uint8_t, 16>)indices;
    for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
    return (Ints)bytes;
  }
  static SPECC_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
    const auto low = [](Ints pairs) { return (Ints)((Bits)pairs << 16) >> 16; };
    return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
  }
  static SPECC_INLINE Ints bare_multiply(Ints chain, Ints factor) {
    return add_products(Ints{}, chain, factor[0]);
  }
};

}  // namespace

const Kernels kPortableKernels = instantiate<Portable>();

}  // namespace specc
