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
        floats_(inputs[LayersOp::kFloats].data<const float>()),
        products_(locate_matrices(layer.matrices, inputs[LayersOp::kPanels].data<const uint8_t>())),
        tokens_(inputs[kParents].get_size()),
        width_(products_[Layer::kOutput].rows),
        head_size_(layer.attention.head_size) {
    OPENVINO_ASSERT(inputs[LayersOp::kHidden].get_size() == tokens_ * width_ &&
                    inputs[LayersOp::kCosines].get_size() == tokens_ * head_size_ &&
                    inputs[LayersOp::kSines].get_size() == tokens_ * head_size_);
  }

  void run(const float* hidden, float* result) {
    for (index_ = 0; index_ < layer_.count(); ++index_, hidden = result) {
      allocate();
      add_attention(hidden, result);
      add_mlp(result);
    }
  }

 private:
  void add_attention(const float* hidden, float* result) {
    normalize(Layer::kAttentionNorm, hidden);
    multiply(kernels_, between_, tokens_, &product(Layer::kQuery), 3);
    rotate(Layer::kQuery, Layer::kQueryNorm);
    rotate(Layer::kKey, Layer::kKeyNorm);
    attend(kernels_, layer_.attention, index_, inputs_.data(), output(Layer::kQuery),
           output(Layer::kKey), output(Layer::kValue), between_);
    add_product(Layer::kOutput, between_, hidden, result);
  }

  void add_mlp(float* hidden) {
    normalize(Layer::kMlpNorm, hidden);
    multiply(kernels_, between_, tokens_, &product(Layer::kGate), 2);
    const size_t inner = product(Layer::kUp).rows;
    for_each_token(tokens_, inner, [&](size_t token) {
      kernels_.gate(output(Layer::kGate) + token * inner, output(Layer::kUp) + token * inner,
                    inner);
    });
    add_product(Layer::kDown, output(Layer::kUp), hidden, hidden);
  }

  Product& product(size_t matrix) { return products_[index_ * Layer::kMatrices + matrix]; }
  float* output(Layer::Matrix matrix) { return product(matrix).output; }
  const float* weights_of(Layer::Norm norm) const {
    return vector_at(layer_.norms[index_ * Layer::kNorms + norm]);
  }
  float epsilon_of(Layer::Norm norm) const {
    return layer_.epsilons[index_ * Layer::kNorms + norm];
  }
  const float* vector_at(int64_t offset) const { return offset < 0 ? nullptr : floats_ + offset; }

  void allocate() {
    thread_local std::vector<float> scratch;
    const size_t between = std::max(width_, product(Layer::kQuery).rows);
    size_t columns = between;
    for (size_t i = 0; i < Layer::kMatrices; ++i) columns += product(i).rows;
    between_ = at_least(scratch, tokens_ * columns);
    float* next = between_ + tokens_ * between;
    for (size_t i = 0; i < Layer::kMatrices; next += tokens_ * product(i++).rows) {
      product(i).output = next;
      product(i).bias = vector_at(layer_.biases[index_ * Layer::kMatrices + i]);
    }
  }

  void normalize(Layer::Norm norm, const float* hidden) const {
    for_each_token(tokens_, width_, [&](size_t token) {
      kernels_.normalize(hidden + token * width_, weights_of(norm), epsilon_of(norm), width_,
                         between_ + token * width_);
    });
  }

  void rotate(Layer::Matrix matrix, Layer::Norm norm) {
    const float* cosines = inputs_[LayersOp::kCosines].data<const float>();
    const float* sines = inputs_[LayersOp::kSines].data<const float>();
    const float* weights = weights_of(norm);
    const size_t rows = product(matrix).rows;
    for_each_token(tokens_, rows, [&](size_t token) {
      for (size_t row = 0; row < rows; row += head_size_) {
        float* head = output(matrix) + token * rows + row;
        if (weights) kernels_.normalize(head, weights, epsilon_of(norm), head_size_, head);
        kernels_.rotate(head, cosines + token * head_size_, sines + token * head_size_, head_size_);
      }
    });
  }

  void add_product(Layer::Matrix matrix, const float* input, const float* hidden, float* result) {
    product(matrix).residual = hidden;
    product(matrix).output = result;
    multiply(kernels_, input, tokens_, &product(matrix), 1);
  }

  const Kernels& kernels_;
  const Layer& layer_;
  const ov::TensorVector& inputs_;
  const float* floats_;
  std::vector<Product> products_;
  size_t tokens_, width_, head_size_;
  size_t index_ = 0;          // of the layer at hand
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

void LayersOp::validate_and_infer_types() {
  const Layer& layer = attributes();
  layer.attention.validate(*this);
  validate_matrices(layer.matrices, ov::shape_size(get_input_shape(kPanels)));
  NODE_VALIDATION_CHECK(this, layer.matrices.size() == layer.biases.size() * kNumbersPerMatrix &&
                                  layer.norms.size() == layer.count() * Layer::kNorms &&
                                  layer.epsilons.size() == layer.norms.size() &&
                                  layer.biases.size() == layer.count() * Layer::kMatrices &&
                                  layer.count() <= static_cast<size_t>(layer.attention.layers));
  set_output_type(0, ov::element::f32, get_input_partial_shape(kHidden));
}

bool LayersOp::evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const {
  LayerPass(kernels(), attributes(), inputs)
      .run(inputs[kHidden].data<const float>(), outputs[0].data<float>());
  return true;
}

}  // namespace intel_spec
