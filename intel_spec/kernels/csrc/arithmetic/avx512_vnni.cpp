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
};

}  // namespace

const Kernels kAvx512Vnni = with_byte_inputs<Avx512Vnni>(kernels_of<Avx512Vnni>());

}  // namespace intel_spec
