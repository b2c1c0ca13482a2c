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

  // Four 8-bit weights of each row, each plus 128.
  static Ints load_raised_quads(const uint8_t* from) {
    const auto quads = [](const uint8_t* pairs) {
      const __m256i first = _mm256_cvtepu16_epi32(load128(pairs));
      const __m256i second = _mm256_slli_epi32(_mm256_cvtepu16_epi32(load128(pairs + 32)), 16);
      return _mm256_xor_si256(_mm256_or_si256(first, second), _mm256_set1_epi8(-128));
    };
    return {quads(from), quads(from + 16)};
  }
};

}  // namespace

const Kernels kAvxVnni = with_byte_inputs<AvxVnni>(kernels_of<AvxVnni>());

}  // namespace intel_spec
