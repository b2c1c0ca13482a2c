#include "ops.hpp"

#include "linear.hpp"

namespace intel_spec {

void LinearOp::validate_and_infer_types() {
  validate_matrices(attributes().matrices, ov::shape_size(get_input_shape(kPanels)));
  const std::vector<int64_t>& matrices = attributes().matrices;
  for (size_t i = 0; i < matrices.size(); i += kNumbersPerMatrix) {
    ov::PartialShape shape = get_input_partial_shape(kInput);
    NODE_VALIDATION_CHECK(this, shape.rbegin()->compatible(matrices[i + 1]));
    *shape.rbegin() = matrices[i + 3];
    set_output_type(i / kNumbersPerMatrix, ov::element::f32, shape);
  }
}

bool LinearOp::evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const {
  auto products = locate_matrices(attributes().matrices, inputs[kPanels].data<const uint8_t>());
  for (size_t i = 0; i < products.size(); ++i) products[i].output = outputs[i].data<float>();
  const size_t tokens = inputs[kInput].get_size() / products[0].format.inputs;
  multiply(kernels(), inputs[kInput].data<const float>(), tokens, products.data(), products.size());
  return true;
}

void AttentionOp::validate_and_infer_types() {
  attributes().validate(*this);
  set_output_type(0, ov::element::f32, get_input_partial_shape(kQueries));
}

bool AttentionOp::evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const {
  const auto floats = [&](Input input) { return inputs[input].data<const float>(); };
  attend(kernels(), attributes(), 0, inputs.data(), floats(kQueries), floats(kKeys),
         floats(kValues), outputs[0].data<float>());
  return true;
}

}  // namespace intel_spec
