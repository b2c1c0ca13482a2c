// AVX-512 with fused dot products, from Cascade Lake on.
#include "avx512.hpp"
#include "kernels.hpp"
#include "simd_attention.hpp"
#include "simd_linear.hpp"

namespace intel_spec {
namespace {

struct Avx512Vnni : Avx512 {
  static Ints dot_words(Ints sums, Ints weights, int32_t two_inputs) {
    return pinned(_mm512_dpwssd_epi32(sums, weights, _mm512_set1_epi32(two_inputs)));
  }
  static Ints dot_bytes(Ints sums, Ints weights, int32_t four_inputs) {
    return pinned(_mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(four_inputs)));
  }
  static Ints byte_dots(Ints sums) { return sums; }
};

}  // namespace

const Kernels kAvx512Vnni = {quantize,
                             multiply<Avx512Vnni>,
                             remember<to_half>,
                             attend<Avx512Vnni>,
                             normalize,
                             rotate,
                             gate,
                             gelu,
                             cap};

}  // namespace intel_spec
