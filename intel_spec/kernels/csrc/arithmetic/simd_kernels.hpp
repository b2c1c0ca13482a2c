// Gathers an instruction set's kernels.
#pragma once

#include "kernels.hpp"
#include "simd_attention.hpp"
#include "simd_linear.hpp"
#include "simd_recurrence.hpp"

namespace intel_spec {
namespace {

template <class Simd>
constexpr Kernels kernels_of() {
  return {quantize,      multiply<Simd>,
          decode<Simd>,  remember<to_half>,
          score<Simd>,   weigh<Simd>,
          mix<Simd>,     normalize,
          rotate,        gate,
          sigmoid_gate,  limited_gate,
          add_products,  dot,
          advance<Simd>, gelu,
          cap,           hadamard,
          rank};
}

}  // namespace
}  // namespace intel_spec
