#include "linear_op.hpp"

#include "../arithmetic/kernels.hpp"
#include "parallel.hpp"

namespace intel_spec {
namespace {

// The least work that is worth waking a thread for.
constexpr size_t kGrainBytes = 16 * 1024;
constexpr size_t kGrainInputs = 16 * 1024;

WeightFormat format_of(int64_t bits, int64_t inputs, int64_t group) {
  return {static_cast<size_t>(bits), static_cast<size_t>(inputs), static_cast<size_t>(group)};
}

// Room for a slab, which lasts until this thread asks for the next one.
Activations allocate_slab(const WeightFormat& format, size_t tokens) {
  thread_local std::vector<uint8_t> values;
  thread_local std::vector<float> floats;
  const size_t scales = format.blocks() * tokens;
  values.resize(std::max(values.size(), scales * format.activation_bytes()));
  floats.resize(std::max(floats.size(), scales + format.groups() * tokens));
  return {tokens, values.data(), floats.data(), floats.data() + scales};
}

struct Destination {
  float* data;  // [token][rows]
  size_t rows;
  size_t first_panel, end_panel;
};

void multiply_slab(const Kernels& kernels, const WeightFormat& format, const uint8_t* panels,
                   const Activations& slab, size_t first_token,
                   const std::vector<Destination>& destinations) {
  const size_t panel_bytes = format.panel_bytes();
  const size_t grain = ceil_div(kGrainBytes, panel_bytes);
  parallel_ranges(destinations.back().end_panel, grain, [&](size_t begin, size_t end) {
    alignas(64) float result[kSlabTokens * kLanes];
    auto to = destinations.begin();
    for (size_t panel = begin; panel < end; ++panel) {
      while (panel >= to->end_panel) ++to;
      kernels.multiply(format, panels + panel * panel_bytes, slab, result);
      const size_t row = (panel - to->first_panel) * kLanes;
      for (size_t token = 0; token < slab.tokens; ++token)
        std::copy_n(result + token * kLanes, std::min(kLanes, to->rows - row),
                    to->data + (first_token + token) * to->rows + row);
    }
  });
}

}  // namespace

bool LinearOp::visit_attributes(ov::AttributeVisitor& visitor) {
  visitor.on_attribute("instruction_set", attributes_.instruction_set);
  visitor.on_attribute("bits", attributes_.bits);
  visitor.on_attribute("inputs", attributes_.inputs);
  visitor.on_attribute("group", attributes_.group);
  visitor.on_attribute("rows", attributes_.rows);
  return true;
}

void LinearOp::validate_and_infer_types() {
  const auto& [instruction_set, bits, inputs, group, rows] = attributes_;
  NODE_VALIDATION_CHECK(this, find_kernels(instruction_set.c_str()), "no ", instruction_set);
  NODE_VALIDATION_CHECK(this, (bits == 4 || bits == 8) && group > 0 && group % kMinBlock == 0);
  ov::PartialShape shape = get_input_partial_shape(0);
  NODE_VALIDATION_CHECK(this, shape.rbegin()->compatible(inputs) && !rows.empty());
  size_t panels = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    *shape.rbegin() = rows[i];
    set_output_type(i, ov::element::f32, shape);
    panels += ceil_div(rows[i], kLanes);
  }
  const size_t bytes = panels * format_of(bits, inputs, group).panel_bytes();
  NODE_VALIDATION_CHECK(this, ov::shape_size(get_input_shape(1)) == bytes);
}

std::shared_ptr<ov::Node> LinearOp::clone_with_new_inputs(const ov::OutputVector& inputs) const {
  auto clone = std::make_shared<LinearOp>();
  clone->attributes_ = attributes_;
  clone->set_arguments(inputs);
  clone->validate_and_infer_types();
  return clone;
}

bool LinearOp::evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const {
  const Kernels& kernels = *find_kernels(attributes_.instruction_set.c_str());
  const WeightFormat format = format_of(attributes_.bits, attributes_.inputs, attributes_.group);
  const float* activations = inputs[0].data<const float>();
  const size_t tokens = inputs[0].get_size() / format.inputs;

  std::vector<Destination> destinations;
  for (size_t i = 0, panel = 0; i < outputs.size(); ++i) {
    const auto rows = static_cast<size_t>(attributes_.rows[i]);
    destinations.push_back({outputs[i].data<float>(), rows, panel, panel + ceil_div(rows, kLanes)});
    panel = destinations.back().end_panel;
  }
  for (size_t first = 0; first < tokens; first += kSlabTokens) {
    const Activations slab = allocate_slab(format, std::min(kSlabTokens, tokens - first));
    parallel_ranges(
        slab.tokens, ceil_div(kGrainInputs, format.inputs), [&](size_t begin, size_t end) {
          for (size_t token = begin; token < end; ++token)
            kernels.quantize(format, activations + (first + token) * format.inputs, slab, token);
        });
    multiply_slab(kernels, format, inputs[1].data<const uint8_t>(), slab, first, destinations);
  }
  return true;
}

}  // namespace intel_spec
