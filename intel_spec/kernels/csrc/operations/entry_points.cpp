// The C functions that both libraries export, for ctypes.
#include "../arithmetic/kernels.hpp"
#include "checks.hpp"

using namespace intel_spec;

INTEL_SPEC_EXPORT bool intel_spec_supports(const char* instruction_set) {
  return find_kernels(instruction_set) != nullptr;
}

INTEL_SPEC_EXPORT bool intel_spec_agrees(const char* instruction_set) {
  const Kernels* kernels = find_kernels(instruction_set);
  return kernels && multiplies_as_the_reference(*kernels);
}

// Returns 0 for a set that has no such loop.
INTEL_SPEC_EXPORT size_t intel_spec_multiply_idly(const char* instruction_set, bool as_bytes,
                                                  size_t rounds) {
  const Kernels* kernels = find_kernels(instruction_set);
  return kernels && kernels->multiply_idly ? kernels->multiply_idly(as_bytes, rounds) : 0;
}

// The name of the type with this code, or null past the last. The others take such a code.
INTEL_SPEC_EXPORT const char* intel_spec_weight_type(size_t code) {
  return is_weight_type(code) ? weight_type(code).name : nullptr;
}

INTEL_SPEC_EXPORT size_t intel_spec_packed_bytes(size_t type, size_t inputs, size_t group,
                                                 size_t rows) {
  return ceil_div(rows, kLanes) * WeightFormat{weight_type(type), inputs, group}.panel_bytes();
}

INTEL_SPEC_EXPORT void intel_spec_pack(size_t type, size_t inputs, size_t group,
                                       const uint8_t* weights, bool is_signed, const void* scales,
                                       const void* zero_points, const int64_t* rows, size_t count,
                                       uint8_t* panels) {
  pack({weight_type(type), inputs, group}, {weights, is_signed, scales, zero_points}, rows, count,
       panels);
}

INTEL_SPEC_EXPORT void intel_spec_unpack(size_t type, size_t inputs, size_t group,
                                         const uint16_t* grid, const uint8_t* panels, size_t rows,
                                         float* weights) {
  for (size_t row = 0; row < rows; ++row)
    unpack_row({weight_type(type), inputs, group, false, grid}, panels, row,
               weights + row * inputs);
}
