// Sixteen lanes as one 512-bit register, as on Xeon. avx2.hpp describes each operation.
#pragma once

#include "simd.hpp"

namespace intel_spec {
namespace {

struct Avx512 {
  static constexpr size_t kAccumulators = 24;  // of 32 registers
  static constexpr size_t kTileTokens = 12;
  static constexpr size_t kTilePanels = 2;  // or loading the inputs would limit the multipliers

  using Floats = __m512;
  using Ints = __m512i;

  static Floats splat(float value) { return _mm512_set1_ps(value); }
  static Floats load(const float* from) { return _mm512_loadu_ps(from); }
  static Floats load_halves(const Half* from) { return _mm512_cvtph_ps(load256(from)); }
  static Floats load_signed_bytes(const uint8_t* from) {
    return to_floats(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
  static void store(float* to, Floats value) { _mm512_storeu_ps(to, value); }
  static Floats to_floats(Ints value) { return _mm512_cvtepi32_ps(value); }
  static Floats multiply(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Floats less_product(Floats a, Floats b, Floats c) { return _mm512_fnmadd_ps(a, b, c); }
  static Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }

  static Ints no_ints() { return _mm512_setzero_si512(); }
  static Ints add(Ints a, Ints b) { return _mm512_add_epi32(a, b); }

  static Ints load_words(const uint8_t* from) { return _mm512_cvtepi8_epi16(load256(from)); }
  static Ints dot_words(Ints sums, Ints weights, int32_t two_inputs) {
    return pinned(
        _mm512_add_epi32(sums, _mm512_madd_epi16(weights, _mm512_set1_epi32(two_inputs))));
  }

  static Ints load_nibbles(const uint8_t* from, bool high) {
    const Ints both = _mm512_loadu_si512(from);
    return _mm512_and_si512(high ? _mm512_srli_epi16(both, 4) : both, _mm512_set1_epi8(15));
  }
  static Ints look_up(const uint8_t* table, Ints bytes) {
    const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), bytes);
  }
  static Ints dot_bytes(Ints sums, Ints weights, int32_t four_inputs) {
    return pinned(
        _mm512_add_epi16(sums, _mm512_maddubs_epi16(weights, _mm512_set1_epi32(four_inputs))));
  }
  static Ints byte_dots(Ints sums) { return _mm512_madd_epi16(sums, _mm512_set1_epi16(1)); }

  static __m256i load256(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }
  static Ints pinned(Ints sum) {
    INTEL_SPEC_PIN(sum);
    return sum;
  }
};

}  // namespace
}  // namespace intel_spec
