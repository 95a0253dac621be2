// Emulates the VNNI and AVX-512 intrinsics on AVX2. It is slow, and only for tests.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512.h>

// Unrolled, these long functions would take minutes to compile.
#define SPECC_UNROLL

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_add_epi16 simde_mm512_add_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32

// SIMDe 0.7 lacks the conversions.
#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_cvtps_ph(all, floats, rounding)                         \
  _mm256_set_m128i(_mm256_cvtps_ph(((const __m256*)&(floats))[1], rounding), \
                   _mm256_cvtps_ph(((const __m256*)&(floats))[0], rounding))
#define _mm512_maskz_cvtph_ps(all, halves)                                                        \
  __builtin_shufflevector(_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0)),                   \
                          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)), 0, 1, 2, 3, 4, 5, \
                          6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#undef _mm512_maskz_cvtepi32_epi8
#define _mm512_maskz_cvtepi32_epi8(all, ints) __builtin_convertvector((Ints)(ints), __v16qs)
#undef _mm512_maskz_cvtepi8_epi32
#define _mm512_maskz_cvtepi8_epi32(all, bytes) __builtin_convertvector((__v16qs)(bytes), Ints)
