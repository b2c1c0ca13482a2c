#include "avx512.hpp"

#include "simd_kernels.hpp"

namespace intel_spec {

const Kernels kAvx512 = kernels_of<Avx512>();

}  // namespace intel_spec
