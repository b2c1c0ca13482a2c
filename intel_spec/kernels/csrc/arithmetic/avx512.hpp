// Sixteen lanes as one 512-bit register, as on Xeon. avx2.hpp describes each operation.
#pragma once

#include "simd.hpp"

namespace intel_spec {
namespace {

struct Avx512 {
  static constexpr size_t kAccumulators = 24;  // of 32 registers
  static constexpr size_t kTileTokens = 12;
  static constexpr size_t kTilePanels = 2;  // or loading the inputs would limit the multipliers
  static constexpr bool kFusesDots = false;

  using Floats = __m512;
  using Ints = __m512i;

  static Floats splat(float value) { return _mm512_set1_ps(value); }
  static Floats load(const float* from) { return _mm512_loadu_ps(from); }
  static Floats load_halves(const Half* from) { return _mm512_cvtph_ps(load256(from)); }
  static Floats load_signed_bytes(const uint8_t* from) {
    return to_floats(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
  static Floats load_bytes(const uint8_t* from) {
    return to_floats(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
  static Floats load_bfloats(const uint8_t* from) {
    return _mm512_castsi512_ps(shift_left<16>(_mm512_cvtepu16_epi32(load256(from))));
  }
  static Floats load_fp8(const uint8_t* from) { return _mm512_cvtph_ps(fp8_as_halves(from)); }
  static Floats load_exponents(const uint8_t* from) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    return _mm512_castsi512_ps(shift_left<23>(_mm512_cvtepu8_epi32(bytes)));
  }
  static void store(float* to, Floats value) { _mm512_storeu_ps(to, value); }
  static Floats to_floats(Ints value) { return _mm512_cvtepi32_ps(value); }
  static Floats multiply(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Floats less_product(Floats a, Floats b, Floats c) { return _mm512_fnmadd_ps(a, b, c); }
  static Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }

  static Ints no_ints() { return _mm512_setzero_si512(); }
  static Ints add(Ints a, Ints b) { return _mm512_add_epi32(a, b); }
  static Ints splat_int(int32_t value) { return _mm512_set1_epi32(value); }
  static Ints load_ints(const uint8_t* from) { return _mm512_loadu_si512(from); }
  static void store_ints(uint8_t* to, Ints value) { _mm512_storeu_si512(to, value); }
  static Ints both(Ints a, Ints b) { return _mm512_and_si512(a, b); }
  static Ints either(Ints a, Ints b) { return _mm512_or_si512(a, b); }
  static Ints select(Ints mask, Ints a, Ints b) {
    return _mm512_ternarylogic_epi32(a, b, mask, 0xe4);
  }
  template <int Bits>
  static Ints shift_left(Ints value) {
    return _mm512_slli_epi32(value, Bits);
  }
  template <int Bits>
  static Ints shift_right(Ints value) {
    return _mm512_srli_epi32(value, Bits);
  }
  static Ints multiply_ints(Ints value, int32_t factor) {
    return _mm512_mullo_epi32(value, splat_int(factor));
  }
  static Ints next_digits(Ints& words, int16_t base) {
    const Ints bases = _mm512_set1_epi16(base), digits = _mm512_mulhi_epu16(words, bases);
    words = pinned(_mm512_mullo_epi16(words, bases));
    return digits;
  }
  // Permutations of 64 entries and a tree of blends, which beat gathers: AMD's are slow, and so are
  // Intel's where microcode guards them.
  template <size_t Entries, size_t Count>
  static void look_up_words(const uint16_t* table, Ints (&words)[Count]) {
    if constexpr (Entries == 64) {
      const Ints low = _mm512_loadu_si512(table), high = _mm512_loadu_si512(table + 32);
      unrolled<Count>([&](auto i) { words[i] = _mm512_permutex2var_epi16(low, words[i], high); });
    } else {
      Ints upper[Count];
      __mmask32 is_upper[Count];
      unrolled<Count>([&](auto i) {
        upper[i] = words[i];
        is_upper[i] = _mm512_test_epi16_mask(words[i], _mm512_set1_epi16(Entries / 2));
      });
      look_up_words<Entries / 2>(table, words);
      look_up_words<Entries / 2>(table + Entries / 2, upper);
      unrolled<Count>(
          [&](auto i) { words[i] = _mm512_mask_blend_epi16(is_upper[i], words[i], upper[i]); });
    }
  }

  static Ints load_words(const uint8_t* from, bool high) {
    const Ints words = load_ints(from);
    return high ? _mm512_srli_epi16(words, 8) : both(words, _mm512_set1_epi16(255));
  }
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
  static Ints dot_bytes_widely(Ints sums, Ints weights, int32_t four_inputs) {
    return pinned(add(sums, byte_dots(_mm512_maddubs_epi16(weights, splat_int(four_inputs)))));
  }
  static Ints dot_signed_bytes(Ints sums, Ints weights, int32_t four_inputs) {
    const Ints inputs = splat_int(four_inputs);
    const Ints turned =
        _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(weights), no_ints(), inputs);
    return pinned(add(sums, byte_dots(_mm512_maddubs_epi16(_mm512_abs_epi8(weights), turned))));
  }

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
