// AMX, as on Xeons from Sapphire Rapids on.
#include "amx.hpp"

#include "avx512.hpp"

namespace intel_spec {

const Kernels& amx_kernels() {
  static const Kernels kernels = with_tiles<Avx512, kAvx512Vnni>();
  return kernels;
}

}  // namespace intel_spec
