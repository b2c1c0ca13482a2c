#include "avx2.hpp"

#include "kernels.hpp"
#include "simd_attention.hpp"
#include "simd_linear.hpp"

namespace intel_spec {

const Kernels kAvx2 = {
    quantize, multiply<Avx2>, remember<to_half>, attend<Avx2>, normalize, rotate, gate, gelu, cap};

}  // namespace intel_spec
