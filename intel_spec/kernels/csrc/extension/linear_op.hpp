#pragma once

#include <openvino/op/op.hpp>
#include <string>
#include <vector>

namespace intel_spec {

// Multiplies one input by one or more packed matrices of the same format.
//
// Inputs: activations f32 [..., inputs]; the matrices' panels, one after another, u8.
// Outputs: f32 [..., rows[i]] for each matrix.
class LinearOp : public ov::op::Op {
 public:
  OPENVINO_OP("IntelSpecLinear", "intel_spec");

  bool visit_attributes(ov::AttributeVisitor& visitor) override;
  void validate_and_infer_types() override;
  std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override;
  bool has_evaluate() const override { return true; }
  bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override;

 private:
  struct Attributes {
    std::string instruction_set;
    int64_t bits = 0, inputs = 0, group = 0;
    std::vector<int64_t> rows;
  } attributes_;
};

}  // namespace intel_spec
