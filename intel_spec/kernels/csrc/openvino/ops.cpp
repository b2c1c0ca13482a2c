#include "ops.hpp"

#include "../operations/linear.hpp"

namespace intel_spec {
namespace {

constexpr size_t kNumbersPerMatrix = 4;

std::vector<Product> describe(const std::vector<int64_t>& matrices) {
  std::vector<Product> products;
  for (size_t i = 0; i + kNumbersPerMatrix <= matrices.size(); i += kNumbersPerMatrix) {
    const auto number = [&](size_t index) { return static_cast<size_t>(matrices[i + index]); };
    OPENVINO_ASSERT(is_weight_type(number(0)), "a matrix has an unknown type");
    products.push_back({{weight_type(number(0)), number(1), number(2)}, number(3), nullptr});
  }
  return products;
}

}  // namespace

void LinearOp::validate_and_infer_types() {
  const std::vector<Product> products = describe(attributes().matrices);
  size_t bytes = 0;
  for (size_t i = 0; i < products.size(); ++i) {
    const size_t inputs = products[i].format.inputs, group = products[i].format.group;
    NODE_VALIDATION_CHECK(this, inputs && group && !(group % kMinBlock));
    bytes += products[i].bytes();
    ov::PartialShape shape = get_input_partial_shape(kInput);
    NODE_VALIDATION_CHECK(this, shape.rbegin()->compatible(static_cast<int64_t>(inputs)));
    *shape.rbegin() = static_cast<int64_t>(products[i].rows);
    set_output_type(i, ov::element::f32, shape);
  }
  NODE_VALIDATION_CHECK(this, bytes && bytes == ov::shape_size(get_input_shape(kPanels)),
                        "the panels do not fit the matrices");
}

bool LinearOp::evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const {
  std::vector<Product> products = describe(attributes().matrices);
  const uint8_t* panels = inputs[kPanels].data<const uint8_t>();
  for (size_t i = 0; i < products.size(); panels += products[i++].bytes()) {
    products[i].panels = panels;
    products[i].output = outputs[i].data<float>();
  }
  const size_t tokens = inputs[kInput].get_size() / products[0].format.inputs;
  multiply(kernels(), inputs[kInput].data<const float>(), tokens, products.data(), products.size());
  return true;
}

void AttentionAttributes::visit(ov::AttributeVisitor& visitor) {
  visitor.on_attribute("heads", heads);
  visitor.on_attribute("kv_heads", kv_heads);
  visitor.on_attribute("head_size", head_size);
  visitor.on_attribute("window", window);
  visitor.on_attribute("scale", scale);
  visitor.on_attribute("reads_only", reads_only);
  visitor.on_attribute("distance_biases", distance_biases);
}

void AttentionOp::validate_and_infer_types() {
  const AttentionShape& shape = attributes();
  NODE_VALIDATION_CHECK(
      this, shape.kv_heads > 0 && shape.head_size > 0 && shape.heads % shape.kv_heads == 0);
  const auto page_holds = [&](Input cache, size_t elements) {
    const size_t bytes = shape.kv_heads * kPageTokens * elements * sizeof(Half);
    return get_input_partial_shape(cache)[1] == ov::Dimension(static_cast<int64_t>(bytes));
  };
  NODE_VALIDATION_CHECK(this, page_holds(kKeyCache, shape.head_size) &&
                                  page_holds(kValueCache, round_up(shape.head_size, kLanes)));
  set_output_type(0, ov::element::f32, get_input_partial_shape(kQueries));
}

bool AttentionOp::evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const {
  const auto floats = [&](Input input) { return inputs[input].data<const float>(); };
  const auto ints = [&](Input input) { return inputs[input].data<const int32_t>(); };
  const auto bytes = [&](Input input) {
    return const_cast<uint8_t*>(inputs[input].data<const uint8_t>());
  };
  const Batch batch{inputs[kPastLengths].get_size(),
                    inputs[kParents].get_size(),
                    inputs[kPages].get_size(),
                    ints(kPastLengths),
                    ints(kTokenBegins),
                    ints(kPages),
                    ints(kPageBegins),
                    ints(kParents)};
  const LayerCache cache{bytes(kKeyCache), bytes(kValueCache), nullptr,
                         inputs[kKeyCache].get_shape()[0]};
  attend(kernels(), attributes(), batch, cache, floats(kQueries), floats(kKeys), floats(kValues),
         outputs[0].data<float>());
  return true;
}

}  // namespace intel_spec
