#include "attention.hpp"

#include <vector>

#include "parallel.hpp"

namespace intel_spec {
namespace {

// One sequence's share of a pass.
class Span {
 public:
  size_t first, count, past;
  const int32_t* pages;

  Span(const ov::Tensor* inputs, size_t index, const AttentionShape& shape)
      : window_(shape.window), reads_only_(shape.reads_only) {
    const auto ints = [&](size_t input) { return inputs[input].data<const int32_t>(); };
    first = ints(kTokenBegins)[index];
    count = ints(kTokenBegins)[index + 1] - first;
    past = ints(kPastLengths)[index];
    const size_t first_page = ints(kPageBegins)[index];
    pages = ints(kPages) + first_page;

    const size_t used_pages = ceil_div(past + (reads_only_ ? 0 : count), kPageTokens);
    OPENVINO_ASSERT(first + count <= inputs[kParents].get_size() &&
                    first_page + used_pages <= inputs[kPages].get_size());
    const size_t capacity = inputs[kKeyCache].get_shape()[0];
    for (size_t i = 0; i < used_pages; ++i)
      OPENVINO_ASSERT(static_cast<size_t>(pages[i]) < capacity, "a page lies outside the cache");
    trace_ancestors(ints(kParents) + first);
  }

  Query query(size_t token, const float* vector, float* output) const {
    if (reads_only_) return {vector, output, 0, past, past, nullptr};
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
  bool reads_only_;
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
  Pass(const Kernels& kernels, const AttentionShape& shape, size_t layer, const ov::Tensor* inputs)
      : kernels_(kernels),
        scale_(shape.scale),
        biases_(shape.distance_biases),
        tokens_(inputs[kParents].get_size()),
        kv_heads_(shape.kv_heads),
        group_(shape.heads / shape.kv_heads),
        cache_{halves(inputs[kKeyCache]),
               halves(inputs[kValueCache]),
               nullptr,
               kv_heads_ * shape.layers,
               kv_heads_ * layer,
               static_cast<size_t>(shape.head_size)} {
    for (size_t i = 0; i < inputs[kPastLengths].get_size(); ++i)
      spans_.emplace_back(inputs, i, shape);
  }

  void remember(const float* keys, const float* values) const {
    const size_t grain = ceil_div(kGrainElements, std::max<size_t>(tokens_, 1) * cache_.head_size);
    parallel_ranges(kv_heads_, grain, [&](size_t begin, size_t end) {
      for (size_t head = begin; head < end; ++head)
        for (const Span& span : spans_)
          for (size_t token = 0; token < span.count; ++token) {
            const size_t at = ((span.first + token) * kv_heads_ + head) * cache_.head_size;
            kernels_.remember(cache(span, head), span.past + token, keys + at, values + at);
          }
    });
  }

  void attend(const float* queries, float* output) const {
    const std::vector<Tile> tiles = split_into_tiles();
    parallel_ranges(tiles.size(), 1, [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) attend(tiles[i], queries, output);
    });
  }

 private:
  static constexpr size_t kGrainElements = 1024;

  static Half* halves(const ov::Tensor& cache) {
    return reinterpret_cast<Half*>(const_cast<uint8_t*>(cache.data<const uint8_t>()));
  }

  HeadCache cache(const Span& span, size_t head) const {
    HeadCache result = cache_;
    result.pages = span.pages;
    result.head += head;
    return result;
  }

  // Tiles are as large as they can be while every thread still gets one.
  std::vector<Tile> split_into_tiles() const {
    const size_t queries = tokens_ * group_ * kv_heads_;
    const size_t size = std::clamp<size_t>(queries / thread_count(), 1, kMaxQueries);
    std::vector<Tile> tiles;
    for (const Span& span : spans_)
      for (size_t head = 0; head < kv_heads_; ++head)
        for (size_t first = 0, rows = span.count * group_; first < rows; first += size)
          tiles.push_back({&span, head, first, std::min(size, rows - first)});
    return tiles;
  }

  void attend(const Tile& tile, const float* vectors, float* output) const {
    const Span& span = *tile.span;
    Query queries[kMaxQueries];
    for (size_t i = 0; i < tile.count; ++i) {
      const size_t token = (tile.first + i) / group_, member = (tile.first + i) % group_;
      const size_t head = ((span.first + token) * kv_heads_ + tile.head) * group_ + member;
      const size_t at = head * cache_.head_size;
      queries[i] = span.query(token, vectors + at, output + at);
      if (const size_t count = biases_.size() / (kv_heads_ * group_)) {
        queries[i].biases = &biases_[(tile.head * group_ + member) * count];
        queries[i].bias_count = count;
      }
    }
    thread_local std::vector<float> scratch;
    const size_t needed = tile.count * round_up(span.past + span.count, kPageTokens);
    kernels_.attend(cache(span, tile.head), queries, tile.count, scale_, at_least(scratch, needed));
  }

  const Kernels& kernels_;
  float scale_;
  const std::vector<float>& biases_;
  size_t tokens_, kv_heads_, group_;
  HeadCache cache_;
  std::vector<Span> spans_;
};

}  // namespace

void AttentionShape::visit(ov::AttributeVisitor& visitor) {
  visitor.on_attribute("heads", heads);
  visitor.on_attribute("kv_heads", kv_heads);
  visitor.on_attribute("head_size", head_size);
  visitor.on_attribute("window", window);
  visitor.on_attribute("scale", scale);
  visitor.on_attribute("layers", layers);
  visitor.on_attribute("reads_only", reads_only);
  visitor.on_attribute("distance_biases", distance_biases);
}

void AttentionShape::validate(const ov::Node& node) const {
  NODE_VALIDATION_CHECK(&node, kv_heads > 0 && head_size > 0 && heads % kv_heads == 0);
  const auto page_holds = [&](CacheInput cache, size_t elements) {
    const size_t bytes = layers * kv_heads * kPageTokens * elements * sizeof(Half);
    return node.get_input_partial_shape(cache)[1] == ov::Dimension(static_cast<int64_t>(bytes));
  };
  NODE_VALIDATION_CHECK(&node, page_holds(kKeyCache, head_size) &&
                                   page_holds(kValueCache, round_up(head_size, kLanes)));
}

void attend(const Kernels& kernels, const AttentionShape& shape, size_t layer,
            const ov::Tensor* cache_inputs, const float* queries, const float* keys,
            const float* values, float* output) {
  const Pass pass(kernels, shape, layer, cache_inputs);
  if (!shape.reads_only) pass.remember(keys, values);
  pass.attend(queries, output);
}

}  // namespace intel_spec
