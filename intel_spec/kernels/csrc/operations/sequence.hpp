// What each token of a pass may see, and the checks of where that lies.
#pragma once

#include <vector>

#include "attention.hpp"
#include "checks.hpp"

namespace intel_spec {

// One sequence's share of a pass.
class Sequence {
 public:
  size_t first, count, past;
  const int32_t* pages;

  Sequence(const Batch& batch, size_t index, const AttentionShape& shape, size_t capacity)
      : window_(shape.window), reads_only_(shape.reads_only), sees_block_(shape.sees_block) {
    const int32_t begin = batch.token_begins[index], end = batch.token_begins[index + 1];
    const int32_t first_page = batch.page_begins[index];
    require(begin >= 0 && end >= begin && first_page >= 0 && batch.past_lengths[index] >= 0,
            "a sequence has a negative size");
    first = begin, count = end - begin, past = batch.past_lengths[index];

    const size_t used_pages = ceil_div(past + (reads_only_ ? 0 : count), kPageTokens);
    require(first + count <= batch.tokens && first_page + used_pages <= batch.table_length,
            "a sequence lies outside its batch");
    pages = batch.pages + first_page;
    for (size_t i = reads_only_ ? 0 : window_begin(past + 1) / kPageTokens; i < used_pages; ++i)
      require(static_cast<size_t>(pages[i]) < capacity, "a page lies outside the cache");
    mask_ = batch.masks ? batch.masks[index] : nullptr;
    require(!mask_ || !window_, "a mask cannot slide");
    if (!mask_) trace_ancestors(batch.parents + first);
  }

  Query query(size_t token, const float* vector, float* output) const {
    if (reads_only_) return {vector, output, window_begin(past), past, past, nullptr};
    if (mask_) return {vector, output, 0, past + last_seen(token) + 1, past, mask_ + token * count};
    const size_t end = past + token + 1;
    if (sees_block_) return {vector, output, window_begin(end), past + count, past, nullptr};
    if (depths_.empty()) return {vector, output, window_begin(end), end, past, nullptr};
    const size_t begin = std::min(past, window_begin(past + depths_[token] + 1));
    return {vector, output, begin, end, past, &ancestors_[token * count]};
  }

 private:
  size_t window_begin(size_t end) const { return window_ && end > window_ ? end - window_ : 0; }

  size_t last_seen(size_t token) const {
    size_t last = count - 1;
    while (last > token && !mask_[token * count + last]) --last;
    return last;
  }

  void trace_ancestors(const int32_t* parents) {
    bool is_chain = true;
    for (int32_t token = 0; token < static_cast<int32_t>(count); ++token) {
      require(parents[token] >= -1 && parents[token] < token, "a parent must come first");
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
  bool reads_only_, sees_block_;
  const uint8_t* mask_;
  std::vector<size_t> depths_;      // [token], empty for a chain
  std::vector<uint8_t> ancestors_;  // [token][token]
};

inline void give_scratch(QueryTile& tile, float* scratch) {
  tile.scratch = scratch;
  for (size_t q = 0; q < tile.count; ++q)
    for (size_t d = 0; d < tile.cache.head_size; ++d)
      scratch[d * tile.count + q] = tile.queries[q].vector[d];
}

}  // namespace intel_spec
