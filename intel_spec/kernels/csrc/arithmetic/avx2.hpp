// Sixteen lanes as two 256-bit registers.
#pragma once

#include "simd.hpp"

namespace intel_spec {
namespace {

struct Avx2 {
  static constexpr size_t kAccumulators = 6;  // 12 of the 16 registers
  static constexpr size_t kTileTokens = 6;
  static constexpr size_t kTilePanels = 1;
  static constexpr bool kFusesDots = false;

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
  static Floats load_bytes(const uint8_t* from) {
    const __m128i bytes = load128(from);
    return to_floats({_mm256_cvtepu8_epi32(bytes), _mm256_cvtepu8_epi32(_mm_srli_si128(bytes, 8))});
  }
  static Floats load_bfloats(const uint8_t* from) {
    const Ints words{_mm256_cvtepu16_epi32(load128(from)),
                     _mm256_cvtepu16_epi32(load128(from + 16))};
    return as_floats(shift_left<16>(words));
  }
  // E4M3, as kFp8Share of its value.
  static Floats load_fp8(const uint8_t* from) {
    const __m256i halves = fp8_as_halves(from);
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
            _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  }
  // Bytes that are the exponents of floats.
  static Floats load_exponents(const uint8_t* from) {
    const __m128i bytes = load128(from);
    return as_floats(shift_left<23>(
        Ints{_mm256_cvtepu8_epi32(bytes), _mm256_cvtepu8_epi32(_mm_srli_si128(bytes, 8))}));
  }
  static Floats as_floats(Ints bits) {
    return {_mm256_castsi256_ps(bits.low), _mm256_castsi256_ps(bits.high)};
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

  static Ints splat_int(int32_t value) {
    return {_mm256_set1_epi32(value), _mm256_set1_epi32(value)};
  }
  static Ints load_ints(const uint8_t* from) {
    const __m256i* halves = reinterpret_cast<const __m256i*>(from);
    return {_mm256_loadu_si256(halves), _mm256_loadu_si256(halves + 1)};
  }
  static void store_ints(uint8_t* to, Ints value) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), value.low);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to) + 1, value.high);
  }
  static Ints both(Ints a, Ints b) {
    return {_mm256_and_si256(a.low, b.low), _mm256_and_si256(a.high, b.high)};
  }
  static Ints either(Ints a, Ints b) {
    return {_mm256_or_si256(a.low, b.low), _mm256_or_si256(a.high, b.high)};
  }
  // The bits of `a` where the mask has them, and else those of `b`.
  static Ints select(Ints mask, Ints a, Ints b) {
    return either(both(mask, a),
                  {_mm256_andnot_si256(mask.low, b.low), _mm256_andnot_si256(mask.high, b.high)});
  }
  template <int Bits>
  static Ints shift_left(Ints value) {
    return {_mm256_slli_epi32(value.low, Bits), _mm256_slli_epi32(value.high, Bits)};
  }
  template <int Bits>
  static Ints shift_right(Ints value) {
    return {_mm256_srli_epi32(value.low, Bits), _mm256_srli_epi32(value.high, Bits)};
  }
  static Ints multiply_ints(Ints value, int32_t factor) {
    const __m256i factors = _mm256_set1_epi32(factor);
    return {_mm256_mullo_epi32(value.low, factors), _mm256_mullo_epi32(value.high, factors)};
  }
  // Takes the first digit off each uint16, which is a fraction.
  static Ints next_digits(Ints& words, int16_t base) {
    const __m256i bases = _mm256_set1_epi16(base);
    const Ints digits{_mm256_mulhi_epu16(words.low, bases), _mm256_mulhi_epu16(words.high, bases)};
    words = {pinned(_mm256_mullo_epi16(words.low, bases)),
             pinned(_mm256_mullo_epi16(words.high, bases))};
    return digits;
  }
  // Replaces each uint16 by its entry in the table.
  template <size_t Entries, size_t Count>
  static void look_up_words(const uint16_t* table, Ints (&words)[Count]) {
    const auto look_up = [&](__m256i indices) {
      const int* entries = reinterpret_cast<const int*>(table);
      const __m256i lower = _mm256_and_si256(indices, _mm256_set1_epi32(0xffff));
      const __m256i upper = _mm256_i32gather_epi32(entries, _mm256_srli_epi32(indices, 16), 2);
      return _mm256_blend_epi16(_mm256_i32gather_epi32(entries, lower, 2),
                                _mm256_slli_epi32(upper, 16), 0xaa);
    };
    for (Ints& each : words) each = {look_up(each.low), look_up(each.high)};
  }

  // Two 8-bit weights of each row, as int16.
  static Ints load_words(const uint8_t* from, bool high) {
    const Ints words = load_ints(from);
    if (high) return {_mm256_srli_epi16(words.low, 8), _mm256_srli_epi16(words.high, 8)};
    return both(words, splat_int(0x00ff00ff));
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
  // These sums are int32, and the weights may reach 129.
  static Ints dot_bytes_widely(Ints sums, Ints weights, int32_t four_inputs) {
    const __m256i inputs = _mm256_set1_epi32(four_inputs);
    return add_pairs(sums, {_mm256_maddubs_epi16(weights.low, inputs),
                            _mm256_maddubs_epi16(weights.high, inputs)});
  }
  // Likewise with signed weights, which pass their signs to the inputs.
  static Ints dot_signed_bytes(Ints sums, Ints weights, int32_t four_inputs) {
    const auto pairs = [inputs = _mm256_set1_epi32(four_inputs)](__m256i bytes) {
      return _mm256_maddubs_epi16(_mm256_abs_epi8(bytes), _mm256_sign_epi8(inputs, bytes));
    };
    return add_pairs(sums, {pairs(weights.low), pairs(weights.high)});
  }
  static Ints add_pairs(Ints sums, Ints pairs) {
    const Ints more = add(sums, byte_dots(pairs));
    return {pinned(more.low), pinned(more.high)};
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
