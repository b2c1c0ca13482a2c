#include "avx2.hpp"

#include "simd_kernels.hpp"

namespace intel_spec {

const Kernels kAvx2 = kernels_of<Avx2>();

}  // namespace intel_spec
