// What the vector kernels share. They are templates over a `Simd` type, such as Avx2, that gives
// 16-lane Floats and Ints, and says how many of them fit in registers (kAccumulators).
#pragma once

#include <immintrin.h>

#include <type_traits>
#include <utility>

#include "scalar.hpp"

#ifdef _MSC_VER
#define INTEL_SPEC_INLINE __forceinline
#define INTEL_SPEC_FLATTEN
#define INTEL_SPEC_PIN(vector)
#define INTEL_SPEC_PIN_ADDRESS(pointer)
#define INTEL_SPEC_UNROLLED
#else
#ifdef __OPTIMIZE__
#define INTEL_SPEC_INLINE inline __attribute__((always_inline))
#define INTEL_SPEC_FLATTEN __attribute__((flatten, noinline))
#else  // as for the sanitizers, whose build would take minutes longer
#define INTEL_SPEC_INLINE inline
#define INTEL_SPEC_FLATTEN
#endif
// Stops GCC from regrouping a running integer sum, which makes it spill registers.
#define INTEL_SPEC_PIN(vector) asm("" : "+v"(vector))
// Stops it from keeping an address for each constant offset from a pointer, which it would spill.
#define INTEL_SPEC_PIN_ADDRESS(pointer) asm("" : "+r"(pointer))
// As `unrolled`, for a body that needs no constant. It compiles in much less time.
#define INTEL_SPEC_UNROLLED _Pragma("GCC unroll 16")
#endif

namespace intel_spec {
namespace {

template <class Body, size_t... Index>
INTEL_SPEC_INLINE void unrolled(Body&& body, std::index_sequence<Index...>) {
  (body(Size<Index>{}), ...);
}

// A loop with constant indices, so that arrays of vectors live in registers.
template <size_t Count, class Body>
INTEL_SPEC_INLINE void unrolled(Body&& body) {
  unrolled(body, std::make_index_sequence<Count>{});
}

// Calls body(Size<value>) for a run-time value from 1 to Most.
template <size_t Most, class Body>
inline void with_constant(size_t value, Body&& body) {
  if (value == Most) return body(Size<Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(value, body);
}

// Calls body(first, Size<count>) for runs of `size` items, which is at most Most.
template <size_t Most, class Body>
inline void for_tiles(size_t items, size_t size, const Body& body) {
  for (size_t first = 0; first < items; first += size)
    with_constant<Most>(smaller(size, items - first), [&](auto count) { body(first, count); });
}

INTEL_SPEC_INLINE void prefetch(const void* address) {
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0);
}

// Into the second cache, which can wait for more lines at once.
INTEL_SPEC_INLINE void prefetch_far(const void* address) {
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T1);
}

INTEL_SPEC_INLINE int32_t load_int32(const void* address) {
  int32_t value;
  memcpy(&value, address, sizeof value);
  return value;
}

// Sixteen E4M3 bytes in the bits of f16, which has one more bit of exponent.
INTEL_SPEC_INLINE __m256i fp8_as_halves(const uint8_t* from) {
  const __m256i words =
      _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  return _mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_slli_epi16(words, 7));
}

inline Half to_half(float value) {
  const __m128i half = _mm_cvtps_ph(_mm_set_ss(value), _MM_FROUND_TO_NEAREST_INT);
  return static_cast<Half>(_mm_cvtsi128_si32(half));
}

}  // namespace
}  // namespace intel_spec
