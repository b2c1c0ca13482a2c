// What the library exports: its ops for OpenVINO, and a few C functions for ctypes.
#include <openvino/core/extension.hpp>
#include <openvino/core/op_extension.hpp>

#include "../arithmetic/kernels.hpp"
#include "ops.hpp"

using namespace intel_spec;

OPENVINO_CREATE_EXTENSIONS(std::vector<ov::Extension::Ptr>({
    std::make_shared<ov::OpExtension<LinearOp>>(),
    std::make_shared<ov::OpExtension<AttentionOp>>(),
    std::make_shared<ov::OpExtension<LayersOp>>(),
}));

OPENVINO_EXTENSION_C_API bool intel_spec_supports(const char* instruction_set) {
  return find_kernels(instruction_set) != nullptr;
}

OPENVINO_EXTENSION_C_API size_t intel_spec_packed_bytes(size_t bits, size_t inputs, size_t group,
                                                        size_t rows) {
  return ceil_div(rows, kLanes) * WeightFormat{bits, inputs, group}.panel_bytes();
}

OPENVINO_EXTENSION_C_API void intel_spec_pack(size_t bits, size_t inputs, size_t group,
                                              const uint8_t* weights, bool is_signed,
                                              const Half* scales, const int16_t* zero_points,
                                              const int64_t* rows, size_t count, uint8_t* panels) {
  pack({bits, inputs, group}, {weights, is_signed, scales, zero_points}, rows, count, panels);
}
