// AVX-512 with fused dot products, from Cascade Lake on.
#include "avx512.hpp"
#include "simd_byte_inputs.hpp"
#include "simd_kernels.hpp"

namespace intel_spec {
namespace {

struct Avx512Vnni : Avx512 {
  static constexpr bool kFusesDots = true;

  static Ints dot_words(Ints sums, Ints weights, int32_t two_inputs) {
    return pinned(_mm512_dpwssd_epi32(sums, weights, _mm512_set1_epi32(two_inputs)));
  }
  static Ints dot_bytes(Ints sums, Ints weights, int32_t four_inputs) {
    return pinned(_mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(four_inputs)));
  }
  static Ints byte_dots(Ints sums) { return sums; }

  static Ints load_raised_quads(const uint8_t* from) {
    const Ints rows = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const Ints pairs = _mm512_or_si512(rows, _mm512_slli_epi32(add(rows, splat_int(16)), 16));
    const Ints quads = _mm512_permutexvar_epi16(pairs, _mm512_loadu_si512(from));
    return _mm512_xor_si512(quads, _mm512_set1_epi8(-128));
  }
};

}  // namespace

const Kernels kAvx512Vnni = with_byte_inputs<Avx512Vnni>(kernels_of<Avx512Vnni>());

}  // namespace intel_spec
