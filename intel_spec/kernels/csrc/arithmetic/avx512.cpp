#include "avx512.hpp"

#include "kernels.hpp"
#include "simd_attention.hpp"
#include "simd_linear.hpp"

namespace intel_spec {

const Kernels kAvx512 = {
    quantize, multiply<Avx512>, remember<to_half>, attend<Avx512>, normalize, rotate, gate, gelu,
    cap};

}  // namespace intel_spec
