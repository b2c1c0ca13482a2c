// Sixteen lanes as two 256-bit registers.
#pragma once

#include "simd.hpp"

namespace intel_spec {
namespace {

struct Avx2 {
  static constexpr size_t kAccumulators = 6;  // 12 of the 16 registers
  static constexpr size_t kTileTokens = 6;
  static constexpr size_t kTilePanels = 1;

  struct Floats {
    __m256 low, high;
  };
  struct Ints {
    __m256i low, high;
  };

  static Floats splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
  static Floats load(const float* from) {
    return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)};
  }
  static Floats load_halves(const Half* from) {
    return {_mm256_cvtph_ps(load128(from)), _mm256_cvtph_ps(load128(from + 8))};
  }
  static Floats load_signed_bytes(const uint8_t* from) {
    const __m128i bytes = load128(from);
    return to_floats({_mm256_cvtepi8_epi32(bytes), _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8))});
  }
  static void store(float* to, Floats value) {
    _mm256_storeu_ps(to, value.low);
    _mm256_storeu_ps(to + 8, value.high);
  }
  static Floats to_floats(Ints value) {
    return {_mm256_cvtepi32_ps(value.low), _mm256_cvtepi32_ps(value.high)};
  }
  static Floats multiply(Floats a, Floats b) {
    return {_mm256_mul_ps(a.low, b.low), _mm256_mul_ps(a.high, b.high)};
  }
  static Floats fma(Floats a, Floats b, Floats c) {
    return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
  }
  // c - a * b, rounded once.
  static Floats less_product(Floats a, Floats b, Floats c) {
    return {_mm256_fnmadd_ps(a.low, b.low, c.low), _mm256_fnmadd_ps(a.high, b.high, c.high)};
  }
  static Floats max(Floats a, Floats b) {
    return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)};
  }

  static Ints no_ints() { return {_mm256_setzero_si256(), _mm256_setzero_si256()}; }
  static Ints add(Ints a, Ints b) {
    return {_mm256_add_epi32(a.low, b.low), _mm256_add_epi32(a.high, b.high)};
  }

  // Two 8-bit weights of each row, as int16.
  static Ints load_words(const uint8_t* from) {
    return {_mm256_cvtepi8_epi16(load128(from)), _mm256_cvtepi8_epi16(load128(from + 16))};
  }
  static Ints dot_words(Ints sums, Ints weights, int32_t two_inputs) {
    const __m256i inputs = _mm256_set1_epi32(two_inputs);
    return {pinned(_mm256_add_epi32(sums.low, _mm256_madd_epi16(weights.low, inputs))),
            pinned(_mm256_add_epi32(sums.high, _mm256_madd_epi16(weights.high, inputs)))};
  }

  // Four 4-bit weights of each row, as bytes.
  static Ints load_nibbles(const uint8_t* from, bool high) {
    const auto nibbles = [high](const uint8_t* bytes) {
      const __m256i both = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes));
      return _mm256_and_si256(high ? _mm256_srli_epi16(both, 4) : both, _mm256_set1_epi8(15));
    };
    return {nibbles(from), nibbles(from + 32)};
  }
  // Each byte's entry in a table of sixteen.
  static Ints look_up(const uint8_t* table, Ints bytes) {
    const __m256i entries = _mm256_broadcastsi128_si256(load128(table));
    return {_mm256_shuffle_epi8(entries, bytes.low), _mm256_shuffle_epi8(entries, bytes.high)};
  }
  // These sums are int16. A block of 32 inputs reaches 16 * 15 * 127 = 30,480, and more overflows.
  static Ints dot_bytes(Ints sums, Ints weights, int32_t four_inputs) {
    const __m256i inputs = _mm256_set1_epi32(four_inputs);
    return {pinned(_mm256_add_epi16(sums.low, _mm256_maddubs_epi16(weights.low, inputs))),
            pinned(_mm256_add_epi16(sums.high, _mm256_maddubs_epi16(weights.high, inputs)))};
  }
  // What dot_bytes has summed, as one int32 for each row.
  static Ints byte_dots(Ints sums) {
    const __m256i ones = _mm256_set1_epi16(1);
    return {_mm256_madd_epi16(sums.low, ones), _mm256_madd_epi16(sums.high, ones)};
  }

  static __m128i load128(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  static __m256i pinned(__m256i sum) {
    INTEL_SPEC_PIN(sum);
    return sum;
  }
};

}  // namespace
}  // namespace intel_spec
