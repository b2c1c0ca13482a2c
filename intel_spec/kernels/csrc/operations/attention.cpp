#include "attention.hpp"

#include <utility>
#include <vector>

#include "checks.hpp"
#include "parallel.hpp"

namespace intel_spec {
namespace {

// One sequence's share of a pass.
class Span {
 public:
  size_t first, count, past;
  const int32_t* pages;

  Span(const Batch& batch, size_t index, const AttentionShape& shape, size_t capacity)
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
    trace_ancestors(batch.parents + first);
  }

  Query query(size_t token, const float* vector, float* output) const {
    if (reads_only_) return {vector, output, window_begin(past), past, past, nullptr};
    const size_t end = past + token + 1;
    if (sees_block_) return {vector, output, window_begin(end), past + count, past, nullptr};
    if (depths_.empty()) return {vector, output, window_begin(end), end, past, nullptr};
    const size_t begin = std::min(past, window_begin(past + depths_[token] + 1));
    return {vector, output, begin, end, past, &ancestors_[token * count]};
  }

 private:
  size_t window_begin(size_t end) const { return window_ && end > window_ ? end - window_ : 0; }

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
  std::vector<size_t> depths_;      // [token], empty for a chain
  std::vector<uint8_t> ancestors_;  // [token][token]
};

// Some of the queries that read one key-value head, counted over [token][head in its group].
struct Share {
  const Span* span;
  size_t head, first, count;
};

void give_scratch(QueryTile& tile, float* scratch) {
  tile.scratch = scratch;
  for (size_t q = 0; q < tile.count; ++q)
    for (size_t d = 0; d < tile.cache.head_size; ++d)
      scratch[d * tile.count + q] = tile.queries[q].vector[d];
}

class Pass {
 public:
  Pass(const Kernels& kernels, const AttentionShape& shape, const Batch& batch,
       const LayerCache& cache)
      : kernels_(kernels),
        scale_(shape.scale),
        cap_(shape.cap),
        biases_(shape.distance_biases),
        sinks_(shape.sinks),
        tokens_(batch.tokens),
        kv_heads_(shape.kv_heads),
        group_(shape.heads / shape.kv_heads),
        cache_{cache.keys,
               cache.values,
               cache.scales,
               nullptr,
               kv_heads_,
               0,
               static_cast<size_t>(shape.head_size)} {
    for (size_t i = 0; i < batch.sequences; ++i) spans_.emplace_back(batch, i, shape, cache.pages);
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

  // With fewer tiles than threads, smaller tiles would read a long cache several times over.
  void attend(const float* queries, float* output) const {
    const size_t threads = thread_count();
    std::vector<Share> shares = share_out(kMaxQueries);
    if (shares.size() < 2 * threads && shares.size() % threads) {
      if (spans_.front().past >= kLongContext) return attend_in_steps(shares, queries, output);
      shares =
          share_out(std::clamp<size_t>(tokens_ * group_ * kv_heads_ / threads, 1, kMaxQueries));
    }
    parallel_for(shares.size(), [&](size_t index) {
      thread_local std::vector<float> scratch;
      QueryTile tile = make_tile(shares[index], queries, output);
      give_scratch(tile, aligned(scratch, tile.scratch_floats()));
      kernels_.score(tile, scale_, tile.padded_begin(), tile.padded_end());
      for (size_t query = 0; query < tile.count; ++query) kernels_.weigh(tile, query);
      kernels_.mix(tile, 0, cache_.head_size);
    });
  }

 private:
  static constexpr size_t kGrainElements = 1024;
  static constexpr size_t kLongContext = 256;

  HeadCache cache(const Span& span, size_t head) const {
    HeadCache result = cache_;
    result.pages = span.pages;
    result.head = head;
    return result;
  }

  std::vector<Share> share_out(size_t size) const {
    std::vector<Share> shares;
    for (const Span& span : spans_)
      for (size_t head = 0; head < kv_heads_; ++head)
        for (size_t first = 0, rows = span.count * group_; first < rows; first += size)
          shares.push_back({&span, head, first, std::min(size, rows - first)});
    return shares;
  }

  QueryTile make_tile(const Share& share, const float* vectors, float* output) const {
    const Span& span = *share.span;
    QueryTile tile{cache(span, share.head), {}, share.count, SIZE_MAX, 0, nullptr, {}};
    for (size_t i = 0; i < share.count; ++i) {
      const size_t token = (share.first + i) / group_, member = (share.first + i) % group_;
      const size_t head = ((span.first + token) * kv_heads_ + share.head) * group_ + member;
      const size_t at = head * cache_.head_size;
      Query& query = tile.queries[i] = span.query(token, vectors + at, output + at);
      query.cap = cap_;
      if (sinks_) query.sink = sinks_[share.head * group_ + member];
      if (const size_t count = biases_.size() / (kv_heads_ * group_)) {
        query.biases = &biases_[(share.head * group_ + member) * count];
        query.bias_count = count;
      }
      tile.begin = std::min(tile.begin, query.begin);
      tile.end = std::max(tile.end, query.end);
    }
    return tile;
  }

  // The threads share each tile: its keys by pages, and its values by elements.
  void attend_in_steps(const std::vector<Share>& shares, const float* vectors,
                       float* output) const {
    std::vector<QueryTile> tiles;
    size_t floats = 0;
    for (const Share& share : shares) {
      tiles.push_back(make_tile(share, vectors, output));
      floats += tiles.back().scratch_floats();
    }
    thread_local std::vector<float> scratch;
    float* next = aligned(scratch, floats);
    for (QueryTile& tile : tiles)
      give_scratch(tile, std::exchange(next, next + tile.scratch_floats()));

    const size_t parts = ceil_div(2 * thread_count(), tiles.size());
    // Calls body(tile, begin, end) on each part of each tile's range, cut at multiples of `unit`.
    const auto in_parts = [&](size_t unit, auto range_of, auto body) {
      parallel_for(tiles.size() * parts, [&](size_t index) {
        QueryTile& tile = tiles[index / parts];
        const auto [begin, end] = range_of(tile);
        const size_t step = round_up(ceil_div(end - begin, parts), unit);
        const size_t first = begin + index % parts * step;
        if (first < end) body(tile, first, std::min(end, first + step));
      });
    };
    using Range = std::pair<size_t, size_t>;
    in_parts(
        kPageTokens,
        [](const QueryTile& tile) { return Range(tile.padded_begin(), tile.padded_end()); },
        [&](QueryTile& tile, size_t begin, size_t end) {
          kernels_.score(tile, scale_, begin, end);
        });
    in_parts(
        1, [](const QueryTile& tile) { return Range(0, tile.count); },
        [&](QueryTile& tile, size_t begin, size_t end) {
          for (size_t query = begin; query < end; ++query) kernels_.weigh(tile, query);
        });
    in_parts(
        kLineBytes / sizeof(Half), [&](const QueryTile&) { return Range(0, cache_.head_size); },
        kernels_.mix);
  }

  const Kernels& kernels_;
  float scale_, cap_;
  const std::vector<float>& biases_;
  const float* sinks_;
  size_t tokens_, kv_heads_, group_;
  HeadCache cache_;
  std::vector<Span> spans_;
};

}  // namespace

void attend(const Kernels& kernels, const AttentionShape& shape, const Batch& batch,
            const LayerCache& cache, const float* queries, const float* keys, const float* values,
            float* output) {
  const Pass pass(kernels, shape, batch, cache);
  if (keys && !shape.reads_only) pass.remember(keys, values);
  if (queries) pass.attend(queries, output);
}

}  // namespace intel_spec
