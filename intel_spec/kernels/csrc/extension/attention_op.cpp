#include "attention_op.hpp"

#include <vector>

#include "../arithmetic/kernels.hpp"
#include "parallel.hpp"

namespace intel_spec {
namespace {

// One sequence's share of a pass.
class Span {
 public:
  size_t first, count, past;
  const int32_t* pages;

  Span(const ov::TensorVector& inputs, size_t index, size_t window) : window_(window) {
    const auto ints = [&](size_t input) { return inputs[input].data<const int32_t>(); };
    first = ints(AttentionOp::kTokenBegins)[index];
    count = ints(AttentionOp::kTokenBegins)[index + 1] - first;
    past = ints(AttentionOp::kPastLengths)[index];
    const size_t first_page = ints(AttentionOp::kPageBegins)[index];
    pages = ints(AttentionOp::kPages) + first_page;

    const size_t used_pages = ceil_div(past + count, kPageTokens);
    OPENVINO_ASSERT(first + count <= inputs[AttentionOp::kParents].get_size() &&
                    first_page + used_pages <= inputs[AttentionOp::kPages].get_size());
    const size_t capacity = inputs[AttentionOp::kKeyCache].get_shape()[0];
    for (size_t i = 0; i < used_pages; ++i)
      OPENVINO_ASSERT(static_cast<size_t>(pages[i]) < capacity, "a page lies outside the cache");
    trace_ancestors(ints(AttentionOp::kParents) + first);
  }

  Query query(size_t token, const float* vector, float* output) const {
    const size_t end = past + token + 1;
    if (depths_.empty()) return {vector, output, window_begin(end), end, past, nullptr};
    const size_t begin = std::min(past, window_begin(past + depths_[token] + 1));
    return {vector, output, begin, end, past, &ancestors_[token * count]};
  }

 private:
  size_t window_begin(size_t end) const { return window_ && end > window_ ? end - window_ : 0; }

  void trace_ancestors(const int32_t* parents) {
    bool is_chain = true;
    for (int32_t token = 0; token < static_cast<int32_t>(count); ++token) {
      OPENVINO_ASSERT(parents[token] >= -1 && parents[token] < token, "a parent must come first");
      is_chain &= parents[token] == token - 1;
    }
    if (is_chain) return;
    depths_.resize(count);
    ancestors_.resize(count * count);
    for (size_t token = 0; token < count; ++token) {
      depths_[token] = parents[token] < 0 ? 0 : depths_[parents[token]] + 1;
      size_t left = window_ ? window_ : count;
      for (auto node = static_cast<int32_t>(token); node >= 0 && left--; node = parents[node])
        ancestors_[token * count + node] = 1;
    }
  }

  size_t window_;
  std::vector<size_t> depths_;      // [token], empty for a chain
  std::vector<uint8_t> ancestors_;  // [token][token]
};

// Some of the queries that read one key-value head, counted over [token][head in its group].
struct Tile {
  const Span* span;
  size_t head, first, count;
};

class Pass {
 public:
  Pass(const AttentionOp::Attributes& attributes, const ov::TensorVector& inputs, float* output)
      : kernels_(*find_kernels(attributes.instruction_set.c_str())),
        inputs_(inputs),
        output_(output),
        scale_(attributes.scale),
        kv_heads_(attributes.kv_heads),
        head_size_(attributes.head_size),
        group_(inputs[AttentionOp::kQueries].get_shape()[1] / (kv_heads_ * head_size_)) {
    for (size_t i = 0; i < inputs[AttentionOp::kPastLengths].get_size(); ++i)
      spans_.emplace_back(inputs, i, attributes.window);
  }

  void remember() const {
    const size_t tokens = inputs_[AttentionOp::kParents].get_size();
    const size_t grain = ceil_div(kGrainElements, std::max<size_t>(tokens, 1) * head_size_);
    parallel_ranges(kv_heads_, grain, [&](size_t begin, size_t end) {
      for (size_t head = begin; head < end; ++head)
        for (const Span& span : spans_) remember(span, head);
    });
  }

  void attend() const {
    const std::vector<Tile> tiles = split_into_tiles();
    parallel_ranges(tiles.size(), 1, [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) attend(tiles[i]);
    });
  }

 private:
  static constexpr size_t kGrainElements = 2048;

  const float* floats(size_t input) const { return inputs_[input].data<const float>(); }

  HeadCache cache(const Span& span, size_t head) const {
    const auto halves = [&](size_t input) {
      return reinterpret_cast<Half*>(const_cast<uint8_t*>(inputs_[input].data<const uint8_t>()));
    };
    return {halves(AttentionOp::kKeyCache),
            halves(AttentionOp::kValueCache),
            span.pages,
            kv_heads_,
            head,
            head_size_};
  }

  void remember(const Span& span, size_t head) const {
    const HeadCache to = cache(span, head);
    const float *keys = floats(AttentionOp::kKeys), *values = floats(AttentionOp::kValues);
    for (size_t token = 0; token < span.count; ++token) {
      const size_t offset = ((span.first + token) * kv_heads_ + head) * head_size_;
      kernels_.remember(to, span.past + token, keys + offset, values + offset);
    }
  }

  // Tiles are as large as they can be while every thread still gets one.
  std::vector<Tile> split_into_tiles() const {
    const size_t queries = inputs_[AttentionOp::kParents].get_size() * group_ * kv_heads_;
    const size_t size = std::clamp<size_t>(queries / thread_count(), 1, kMaxQueries);
    std::vector<Tile> tiles;
    for (const Span& span : spans_)
      for (size_t head = 0; head < kv_heads_; ++head)
        for (size_t first = 0, rows = span.count * group_; first < rows; first += size)
          tiles.push_back({&span, head, first, std::min(size, rows - first)});
    return tiles;
  }

  void attend(const Tile& tile) const {
    const Span& span = *tile.span;
    const float* vectors = floats(AttentionOp::kQueries);
    Query queries[kMaxQueries];
    for (size_t i = 0; i < tile.count; ++i) {
      const size_t token = (tile.first + i) / group_, member = (tile.first + i) % group_;
      const size_t offset =
          (((span.first + token) * kv_heads_ + tile.head) * group_ + member) * head_size_;
      queries[i] = span.query(token, vectors + offset, output_ + offset);
    }
    thread_local std::vector<float> scratch;
    const size_t needed = tile.count * round_up(span.past + span.count, kPageTokens);
    scratch.resize(std::max(scratch.size(), needed));
    kernels_.attend(cache(span, tile.head), queries, tile.count, scale_, scratch.data());
  }

  const Kernels& kernels_;
  const ov::TensorVector& inputs_;
  float* output_;
  float scale_;
  size_t kv_heads_, head_size_, group_;
  std::vector<Span> spans_;
};

}  // namespace

bool AttentionOp::visit_attributes(ov::AttributeVisitor& visitor) {
  visitor.on_attribute("instruction_set", attributes_.instruction_set);
  visitor.on_attribute("kv_heads", attributes_.kv_heads);
  visitor.on_attribute("head_size", attributes_.head_size);
  visitor.on_attribute("window", attributes_.window);
  visitor.on_attribute("scale", attributes_.scale);
  return true;
}

void AttentionOp::validate_and_infer_types() {
  const auto& [instruction_set, kv_heads, head_size, window, scale] = attributes_;
  NODE_VALIDATION_CHECK(this, find_kernels(instruction_set.c_str()), "no ", instruction_set);
  NODE_VALIDATION_CHECK(this, get_input_size() == kInputCount && kv_heads > 0 && head_size > 0);
  const auto page_holds = [&](Input cache, size_t elements) {
    const size_t bytes = attributes_.kv_heads * kPageTokens * elements * sizeof(Half);
    return get_input_partial_shape(cache)[1] == ov::Dimension(static_cast<int64_t>(bytes));
  };
  NODE_VALIDATION_CHECK(this, page_holds(kKeyCache, head_size) &&
                                  page_holds(kValueCache, round_up(head_size, kLanes)));
  set_output_type(0, ov::element::f32, get_input_partial_shape(kQueries));
}

std::shared_ptr<ov::Node> AttentionOp::clone_with_new_inputs(const ov::OutputVector& inputs) const {
  auto clone = std::make_shared<AttentionOp>();
  clone->attributes_ = attributes_;
  clone->set_arguments(inputs);
  clone->validate_and_infer_types();
  return clone;
}

bool AttentionOp::evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const {
  const Pass pass(attributes_, inputs, outputs[0].data<float>());
  pass.remember();
  pass.attend();
  return true;
}

}  // namespace intel_spec
