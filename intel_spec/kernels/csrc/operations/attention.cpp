#include "attention.hpp"

#include <utility>
#include <vector>

#include "parallel.hpp"
#include "sequence.hpp"

namespace intel_spec {
namespace {

// Some of the queries that read one key-value head, counted over [token][head in its group].
struct Share {
  const Sequence* sequence;
  size_t head, first, count;
};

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
    for (size_t i = 0; i < batch.sequences; ++i)
      sequences_.emplace_back(batch, i, shape, cache.pages);
  }

  void remember(const float* keys, const float* values) const {
    const size_t grain = ceil_div(kGrainElements, std::max<size_t>(tokens_, 1) * cache_.head_size);
    parallel_ranges(kv_heads_, grain, [&](size_t begin, size_t end) {
      for (size_t head = begin; head < end; ++head)
        for (const Sequence& sequence : sequences_)
          for (size_t token = 0; token < sequence.count; ++token) {
            const size_t at = ((sequence.first + token) * kv_heads_ + head) * cache_.head_size;
            kernels_.remember(cache(sequence, head), sequence.past + token, keys + at, values + at);
          }
    });
  }

  // With fewer tiles than threads, smaller tiles would read a long cache several times over.
  void attend(const float* queries, float* output) const {
    const size_t threads = thread_count();
    std::vector<Share> shares = share_out(kMaxQueries);
    if (shares.size() < 2 * threads && shares.size() % threads) {
      if (sequences_.front().past >= kLongContext) return attend_in_steps(shares, queries, output);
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

  HeadCache cache(const Sequence& sequence, size_t head) const {
    HeadCache result = cache_;
    result.pages = sequence.pages;
    result.head = head;
    return result;
  }

  std::vector<Share> share_out(size_t size) const {
    std::vector<Share> shares;
    for (const Sequence& sequence : sequences_)
      for (size_t head = 0; head < kv_heads_; ++head)
        for (size_t first = 0, rows = sequence.count * group_; first < rows; first += size)
          shares.push_back({&sequence, head, first, std::min(size, rows - first)});
    return shares;
  }

  QueryTile make_tile(const Share& share, const float* vectors, float* output) const {
    const Sequence& sequence = *share.sequence;
    QueryTile tile{cache(sequence, share.head), {}, share.count, SIZE_MAX, 0, nullptr, {}};
    for (size_t i = 0; i < share.count; ++i) {
      const size_t token = (share.first + i) / group_, member = (share.first + i) % group_;
      const size_t head = ((sequence.first + token) * kv_heads_ + share.head) * group_ + member;
      const size_t at = head * cache_.head_size;
      Query& query = tile.queries[i] = sequence.query(token, vectors + at, output + at);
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
  std::vector<Sequence> sequences_;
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
