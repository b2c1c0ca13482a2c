#include "linear.hpp"
#include "ops.hpp"
#include "parallel.hpp"

namespace intel_spec {
namespace {

using Layer = LayerAttributes;

class LayerPass {
 public:
  LayerPass(const Kernels& kernels, const Layer& layer, const ov::TensorVector& inputs)
      : kernels_(kernels),
        layer_(layer),
        inputs_(inputs),
        floats_(inputs[LayerOp::kFloats].data<const float>()),
        products_(locate_matrices(layer.matrices, inputs[LayerOp::kPanels].data<const uint8_t>())),
        tokens_(inputs[kParents].get_size()),
        width_(products_[Layer::kOutput].rows),
        head_size_(layer.attention.head_size) {
    OPENVINO_ASSERT(inputs[LayerOp::kHidden].get_size() == tokens_ * width_ &&
                    inputs[LayerOp::kCosines].get_size() == tokens_ * head_size_ &&
                    inputs[LayerOp::kSines].get_size() == tokens_ * head_size_);
    allocate();
  }

  void add_attention(const float* hidden, float* result) {
    normalize(Layer::kAttentionNorm, hidden);
    multiply(kernels_, between_, tokens_, &products_[Layer::kQuery], 3);
    rotate(Layer::kQuery, Layer::kQueryNorm);
    rotate(Layer::kKey, Layer::kKeyNorm);
    attend(kernels_, layer_.attention, inputs_.data(), output(Layer::kQuery), output(Layer::kKey),
           output(Layer::kValue), between_);
    add_product(Layer::kOutput, between_, hidden, result);
  }

  void add_mlp(float* hidden) {
    normalize(Layer::kMlpNorm, hidden);
    multiply(kernels_, between_, tokens_, &products_[Layer::kGate], 2);
    const size_t inner = products_[Layer::kUp].rows;
    for_each_token(tokens_, inner, [&](size_t token) {
      kernels_.gate(output(Layer::kGate) + token * inner, output(Layer::kUp) + token * inner,
                    inner);
    });
    add_product(Layer::kDown, output(Layer::kUp), hidden, hidden);
  }

 private:
  float* output(Layer::Matrix matrix) const { return products_[matrix].output; }
  const float* vector_at(int64_t offset) const { return offset < 0 ? nullptr : floats_ + offset; }

  void allocate() {
    thread_local std::vector<float> scratch;
    const size_t between = std::max(width_, products_[Layer::kQuery].rows);
    size_t columns = between;
    for (const Product& product : products_) columns += product.rows;
    between_ = at_least(scratch, tokens_ * columns);
    float* next = between_ + tokens_ * between;
    for (size_t i = 0; i < Layer::kMatrices; next += tokens_ * products_[i++].rows) {
      products_[i].output = next;
      products_[i].bias = vector_at(layer_.biases[i]);
    }
  }

  void normalize(Layer::Norm norm, const float* hidden) const {
    for_each_token(tokens_, width_, [&](size_t token) {
      kernels_.normalize(hidden + token * width_, vector_at(layer_.norms[norm]),
                         layer_.epsilons[norm], width_, between_ + token * width_);
    });
  }

  void rotate(Layer::Matrix matrix, Layer::Norm norm) const {
    const float* cosines = inputs_[LayerOp::kCosines].data<const float>();
    const float* sines = inputs_[LayerOp::kSines].data<const float>();
    const float* weights = vector_at(layer_.norms[norm]);
    const size_t rows = products_[matrix].rows;
    for_each_token(tokens_, rows, [&](size_t token) {
      for (size_t row = 0; row < rows; row += head_size_) {
        float* head = output(matrix) + token * rows + row;
        if (weights) kernels_.normalize(head, weights, layer_.epsilons[norm], head_size_, head);
        kernels_.rotate(head, cosines + token * head_size_, sines + token * head_size_, head_size_);
      }
    });
  }

  void add_product(Layer::Matrix matrix, const float* input, const float* hidden, float* result) {
    Product product = products_[matrix];
    product.residual = hidden;
    product.output = result;
    multiply(kernels_, input, tokens_, &product, 1);
  }

  const Kernels& kernels_;
  const Layer& layer_;
  const ov::TensorVector& inputs_;
  const float* floats_;
  std::vector<Product> products_;
  size_t tokens_, width_, head_size_;
  float* between_ = nullptr;  // a norm's or attention's result, until the next product has read it
};

}  // namespace

void LayerAttributes::visit(ov::AttributeVisitor& visitor) {
  attention.visit(visitor);
  visitor.on_attribute("matrices", matrices);
  visitor.on_attribute("biases", biases);
  visitor.on_attribute("norms", norms);
  visitor.on_attribute("epsilons", epsilons);
}

void LayerOp::validate_and_infer_types() {
  const Layer& layer = attributes();
  layer.attention.validate(*this);
  validate_matrices(layer.matrices, ov::shape_size(get_input_shape(kPanels)));
  NODE_VALIDATION_CHECK(this, layer.matrices.size() == Layer::kMatrices * kNumbersPerMatrix &&
                                  layer.biases.size() == Layer::kMatrices &&
                                  layer.norms.size() == Layer::kNorms &&
                                  layer.epsilons.size() == Layer::kNorms);
  set_output_type(0, ov::element::f32, get_input_partial_shape(kHidden));
}

bool LayerOp::evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const {
  LayerPass pass(kernels(), attributes(), inputs);
  pass.add_attention(inputs[kHidden].data<const float>(), outputs[0].data<float>());
  pass.add_mlp(outputs[0].data<float>());
  return true;
}

}  // namespace intel_spec
