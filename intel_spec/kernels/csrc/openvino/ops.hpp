// The operations that take the place of OpenVINO's own in a graph.
#pragma once

#include <openvino/op/op.hpp>
#include <string>
#include <vector>

#include "../operations/attention.hpp"

namespace intel_spec {

template <class Derived, class Attributes>
class NativeOp : public ov::op::Op {
 public:
  bool has_evaluate() const override { return true; }

  bool visit_attributes(ov::AttributeVisitor& visitor) override {
    visitor.on_attribute("instruction_set", settings_->instruction_set);
    settings_->attributes.visit(visitor);
    settings_->kernels = find_kernels(settings_->instruction_set.c_str());
    NODE_VALIDATION_CHECK(this, settings_->kernels, "this CPU lacks ", settings_->instruction_set);
    return true;
  }

  // The CPU plugin clones an op in every pass to infer its shapes, so clones share their settings.
  std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
    auto clone = std::make_shared<Derived>();
    clone->settings_ = settings_;
    clone->set_arguments(inputs);
    clone->validate_and_infer_types();
    return clone;
  }

 protected:
  const Kernels& kernels() const { return *settings_->kernels; }
  const Attributes& attributes() const { return settings_->attributes; }

 private:
  struct Settings {
    std::string instruction_set;
    const Kernels* kernels = nullptr;
    Attributes attributes;
  };
  std::shared_ptr<Settings> settings_ = std::make_shared<Settings>();
};

struct LinearAttributes {
  std::vector<int64_t> matrices;  // for each, its type's code, inputs, group and rows

  void visit(ov::AttributeVisitor& visitor) { visitor.on_attribute("matrices", matrices); }
};

// Multiplies one input by one or more matrices, each into an output f32 [..., rows].
class LinearOp : public NativeOp<LinearOp, LinearAttributes> {
 public:
  OPENVINO_OP("IntelSpecLinear", "intel_spec", ov::op::Op);
  enum Input {
    kInput,  // f32 [..., inputs]
    kPanels  // u8: the matrices one after another
  };

  void validate_and_infer_types() override;
  bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override;
};

struct AttentionAttributes : AttentionShape {
  void visit(ov::AttributeVisitor& visitor);
};

// The output is shaped like the queries.
class AttentionOp : public NativeOp<AttentionOp, AttentionAttributes> {
 public:
  OPENVINO_OP("IntelSpecAttention", "intel_spec", ov::op::Op);
  enum Input {
    kKeyCache,     // u8 [page, bytes]: the plugin would convert, and so copy, an f16 input
    kValueCache,   // likewise
    kPastLengths,  // i32, as are the next four, which Batch describes
    kTokenBegins,
    kPages,
    kPageBegins,
    kParents,
    kQueries,  // f32 [token, heads * head_size]
    kKeys,     // f32 [token, kv_heads * head_size]
    kValues    // likewise
  };

  void validate_and_infer_types() override;
  bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override;
};

}  // namespace intel_spec
