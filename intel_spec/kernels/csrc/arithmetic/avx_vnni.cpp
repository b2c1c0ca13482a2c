// AVX2 with fused integer dot products, as on Core Ultra.
#include "avx2.hpp"
#include "simd_byte_inputs.hpp"
#include "simd_kernels.hpp"

namespace intel_spec {
namespace {

struct AvxVnni : Avx2 {
  static constexpr bool kFusesDots = true;

  static Ints dot_words(Ints sums, Ints weights, int32_t two_inputs) {
    const __m256i inputs = _mm256_set1_epi32(two_inputs);
    return {pinned(_mm256_dpwssd_avx_epi32(sums.low, weights.low, inputs)),
            pinned(_mm256_dpwssd_avx_epi32(sums.high, weights.high, inputs))};
  }
  static Ints dot_bytes(Ints sums, Ints weights, int32_t four_inputs) {
    const __m256i inputs = _mm256_set1_epi32(four_inputs);
    return {pinned(_mm256_dpbusd_avx_epi32(sums.low, weights.low, inputs)),
            pinned(_mm256_dpbusd_avx_epi32(sums.high, weights.high, inputs))};
  }
  static Ints byte_dots(Ints sums) { return sums; }
};

}  // namespace

const Kernels kAvxVnni = with_byte_inputs<AvxVnni>(kernels_of<AvxVnni>());

}  // namespace intel_spec
