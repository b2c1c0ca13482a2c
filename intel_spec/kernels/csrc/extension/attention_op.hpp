#pragma once

#include <openvino/op/op.hpp>
#include <string>

namespace intel_spec {

// Causal attention over a paged f16 cache, into which it first writes the new keys and values.
class AttentionOp : public ov::op::Op {
 public:
  OPENVINO_OP("IntelSpecAttention", "intel_spec");

  // The output is shaped like the queries. All but the parents are as in OpenVINO's own op.
  enum Input {
    kQueries,      // f32 [token, heads * head_size]
    kKeys,         // f32 [token, kv_heads * head_size]
    kValues,       // likewise
    kKeyCache,     // u8 [page, bytes]: the plugin would convert, and so copy, an f16 input
    kValueCache,   // likewise
    kPastLengths,  // i32 [sequence]
    kTokenBegins,  // i32 [sequence + 1]
    kPages,        // i32, the sequences' page tables, one after another
    kPageBegins,   // i32 [sequence + 1]
    kParents,      // i32 [token]: an earlier index among its sequence's new tokens, or -1
    kInputCount
  };

  struct Attributes {
    std::string instruction_set;
    int64_t kv_heads = 0, head_size = 0;
    int64_t window = 0;  // how many tokens a query sees, itself among them; 0 for all
    float scale = 1;
  };

  bool visit_attributes(ov::AttributeVisitor& visitor) override;
  void validate_and_infer_types() override;
  std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override;
  bool has_evaluate() const override { return true; }
  bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override;

 private:
  Attributes attributes_;
};

}  // namespace intel_spec
