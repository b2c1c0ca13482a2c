// Attention for a few queries that share one reading of a head's cache. A token that a query does
// not see gets a weight of exactly zero, so the query's neighbours leave no trace in its sums.
#pragma once

#include "simd.hpp"

namespace intel_spec {
namespace {

template <class Simd>
INTEL_SPEC_INLINE auto load_elements(const Half* from) {
  return Simd::load_halves(from);
}

template <class Simd>
INTEL_SPEC_INLINE auto load_elements(const int8_t* from) {
  return Simd::load_signed_bytes(reinterpret_cast<const uint8_t*>(from));
}

// How many of the tile's queries meet the cache at once. They are cut into even parts.
template <class Simd>
size_t queries_in_registers(const QueryTile& tile) {
  return ceil_div(tile.count, ceil_div(tile.count, Simd::kTileTokens));
}

// Pages lie anywhere, so no hardware can foresee the next. This gives the one to prefetch while
// a token's page is read. After the last keys come the first values.
template <class Element>
const Element* page_ahead(const QueryTile& tile, size_t token, bool is_at_keys) {
  constexpr size_t kAheadBytes = 8192;
  const size_t page_bytes = kPageTokens * tile.cache.head_size * sizeof(Element);
  const size_t end = tile.padded_end();
  token += (page_bytes < kAheadBytes ? 2 : 1) * kPageTokens;
  if (is_at_keys && token < end) return tile.cache.key<Element>(token);
  if (is_at_keys) token -= end - tile.padded_begin();
  return tile.cache.value<Element>(smaller(token, end - kPageTokens));
}

// Scores one page for Queries queries, from the `first` on.
template <class Simd, size_t Queries, class Element>
INTEL_SPEC_FLATTEN void score_page(const QueryTile& tile, size_t first, float scale, size_t page,
                                   const Element* ahead) {
  constexpr size_t kVectors = 2 * Queries <= Simd::kAccumulators ? 2 : 1;
  const size_t size = tile.cache.head_size, count = tile.count, row_floats = tile.row_floats();
  for (size_t token = page; token < page + kPageTokens; token += kVectors * kLanes) {
    const Element* keys = tile.cache.key<Element>(token);
    const float* vectors = tile.vectors() + first;
    typename Simd::Floats sums[Queries][kVectors];
    unrolled<Queries * kVectors>(
        [&](auto i) { sums[i / kVectors][i % kVectors] = Simd::splat(0); });
    for (size_t d = 0; d < size; ++d, vectors += count) {
      prefetch_far(ahead + d * kPageTokens);
      unrolled<kVectors>([&](auto v) {
        const auto key = load_elements<Simd>(keys + d * kPageTokens + v * kLanes);
        unrolled<Queries>(
            [&](auto q) { sums[q][v] = Simd::fma(Simd::splat(vectors[q]), key, sums[q][v]); });
      });
    }
    float* rows = tile.row(first) + token;
    const float* key_scales = sizeof(Element) == 1 ? tile.cache.key_scale(token) : nullptr;
    unrolled<Queries * kVectors>([&](auto i) {
      const size_t at = i % kVectors * kLanes;
      auto scores = Simd::multiply(sums[i / kVectors][i % kVectors], Simd::splat(scale));
      if constexpr (sizeof(Element) == 1)
        scores = Simd::multiply(scores, Simd::load(key_scales + at));
      Simd::store(rows + i / kVectors * row_floats + at, scores);
    });
  }
}

// A page stays in the first cache while it meets all the queries.
template <class Simd, class Element>
void score_pages(const QueryTile& tile, float scale, size_t begin, size_t end) {
  const size_t step = queries_in_registers<Simd>(tile);
  for (size_t page = begin; page < end; page += kPageTokens) {
    const Element* ahead = page_ahead<Element>(tile, page, true);
    for_tiles<Simd::kTileTokens>(tile.count, step, [&](size_t first, auto count) {
      score_page<Simd, count>(tile, first, scale, page, ahead);
    });
  }
}

template <class Simd>
void score(const QueryTile& tile, float scale, size_t begin, size_t end) {
  (tile.cache.scales ? score_pages<Simd, int8_t> : score_pages<Simd, Half>)(tile, scale, begin,
                                                                            end);
}

inline void hide_unseen(const Query& query, const QueryTile& tile, float* scores) {
  for (size_t token = tile.padded_begin(); token < query.begin; ++token) scores[token] = -INFINITY;
  if (query.ancestors)
    for (size_t token = query.tree_start; token < query.end; ++token)
      if (!query.sees(token)) scores[token] = -INFINITY;
  for (size_t token = query.end, end = tile.padded_end(); token < end; ++token)
    scores[token] = -INFINITY;
}

// Turns scores into unnormalized softmax weights, and returns their sum, or NaN if a score is.
template <class Simd>
float exponentiate(float* scores, size_t count, float sink) {
  auto peaks = Simd::splat(sink);
  for (size_t i = 0; i < count; i += kLanes) peaks = Simd::max(Simd::load(scores + i), peaks);
  float lanes[kLanes], peak = -INFINITY;
  Simd::store(lanes, peaks);
  for (const float lane : lanes) peak = larger(lane, peak);

  int64_t total = fixed_weight(exp_nonpositive(sink - peak));
  int32_t nans = 0;
  for (size_t i = 0; i < count; ++i) {
    nans += is_nan(scores[i]);
    scores[i] = exp_nonpositive(scores[i] - peak);
    total += fixed_weight(scores[i]);
  }
  return nans ? NAN : float_weight(total);
}

template <class Simd>
void weigh(QueryTile& tile, size_t index) {
  const Query& query = tile.queries[index];
  const size_t begin = tile.padded_begin(), end = tile.padded_end();
  float* scores = tile.row(index);
  if (query.cap) cap(scores + query.begin, query.end - query.begin, query.cap);
  if (query.biases)
    for (size_t token = query.begin; token < query.end; ++token) scores[token] += query.bias(token);
  hide_unseen(query, tile, scores);
  tile.totals[index] = exponentiate<Simd>(scores + begin, end - begin, query.sink);
  if (!tile.cache.scales) return;
  for (size_t token = begin; token < end; token += kLanes) {
    const auto scales = Simd::load(tile.cache.value_scale(token));
    Simd::store(scores + token, Simd::multiply(Simd::load(scores + token), scales));
  }
}

// Adds one page's values to Vectors * 16 elements of Queries sums, from element `offset` on. It
// asks for as many lines as it reads, from `ahead` on.
template <class Simd, size_t Queries, size_t Vectors, class Element>
INTEL_SPEC_FLATTEN void mix_page(const QueryTile& tile, size_t first, size_t offset, size_t page,
                                 const Element* ahead) {
  const size_t stride = tile.cache.value_stride(), row_floats = tile.row_floats();
  const size_t begin = larger(page, tile.begin), end = smaller(page + kPageTokens, tile.end);
  float* so_far = tile.sums(first) + offset;
  const auto place = [&](size_t i) { return so_far + i / Vectors * stride + i % Vectors * kLanes; };
  typename Simd::Floats sums[Queries * Vectors];
  unrolled<Queries * Vectors>([&](auto i) { sums[i] = Simd::load(place(i)); });
  const Element* values = tile.cache.value<Element>(begin) + offset;
  const float* weights = tile.row(first);
  for (size_t token = begin; token < end; ++token, values += stride, ahead += Vectors * kLanes)
    unrolled<Vectors>([&](auto v) {
      if (v * kLanes * sizeof(Element) % kLineBytes == 0) prefetch_far(ahead + v * kLanes);
      const auto value = load_elements<Simd>(values + v * kLanes);
      unrolled<Queries>([&](auto q) {
        auto& sum = sums[q * Vectors + v];
        sum = Simd::fma(Simd::splat(weights[q * row_floats + token]), value, sum);
      });
    });
  unrolled<Queries * Vectors>([&](auto i) { Simd::store(place(i), sums[i]); });
}

template <class Simd, class Element>
void mix_pages(const QueryTile& tile, size_t begin, size_t end) {
  const size_t step = queries_in_registers<Simd>(tile);
  for (size_t page = tile.padded_begin(); page < tile.end; page += kPageTokens) {
    const Element* ahead = page_ahead<Element>(tile, page, false);
    for_tiles<Simd::kTileTokens>(tile.count, step, [&](size_t first, auto count) {
      constexpr size_t kQueries = decltype(count)::value, kRoom = Simd::kAccumulators / kQueries;
      constexpr size_t kVectors = kRoom >= 4 ? 4 : kRoom >= 2 ? 2 : 1;
      size_t offset = begin;
      for (; offset + kVectors * kLanes <= end; offset += kVectors * kLanes)
        mix_page<Simd, kQueries, kVectors>(tile, first, offset, page, ahead + offset * kPageTokens);
      for (; offset < end; offset += kLanes)
        mix_page<Simd, kQueries, 1>(tile, first, offset, page, ahead + offset * kPageTokens);
    });
  }
}

template <class Simd>
void mix(const QueryTile& tile, size_t begin, size_t end) {
  for (size_t q = 0; q < tile.count; ++q)
    for (size_t d = begin; d < end; d += kLanes) Simd::store(tile.sums(q) + d, Simd::splat(0));
  (tile.cache.scales ? mix_pages<Simd, int8_t> : mix_pages<Simd, Half>)(tile, begin, end);
  for (size_t q = 0; q < tile.count; ++q) {
    const float *sums = tile.sums(q), total = tile.totals[q];
    float* __restrict output = tile.queries[q].output;
    for (size_t d = begin; d < end; ++d) output[d] = sums[d] / total;
  }
}

}  // namespace
}  // namespace intel_spec
