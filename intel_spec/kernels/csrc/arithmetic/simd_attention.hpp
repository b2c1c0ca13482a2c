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

// Calls body(first, Size<count>, Element) on as many of the tile's queries as fit in registers.
template <class Simd, class Body>
void for_queries_in_registers(const QueryTile& tile, const Body& body) {
  for (size_t first = 0; first < tile.count; first += Simd::kTileTokens)
    with_constant<Simd::kTileTokens>(smaller(tile.count - first, Simd::kTileTokens), [&](auto n) {
      tile.cache.scales ? body(first, n, int8_t{}) : body(first, n, Half{});
    });
}

template <class Simd, size_t Queries, class Element>
INTEL_SPEC_FLATTEN void score_keys(const QueryTile& tile, size_t first, float scale, size_t begin,
                                   size_t end) {
  constexpr size_t kVectors = 2 * Queries <= Simd::kAccumulators ? 2 : 1;
  const HeadCache cache = tile.cache;
  const Query* queries = tile.queries + first;
  for (size_t token = begin; token < end; token += kVectors * kLanes) {
    const Element* keys = cache.key<Element>(token);
    const Element* next_page = cache.key<Element>(smaller(token + kPageTokens, end - 1));
    typename Simd::Floats sums[Queries][kVectors];
    unrolled<Queries * kVectors>(
        [&](auto i) { sums[i / kVectors][i % kVectors] = Simd::splat(0); });
    for (size_t d = 0; d < cache.head_size; ++d) {
      prefetch(next_page + d * kPageTokens);
      unrolled<kVectors>([&](auto v) {
        const auto key = load_elements<Simd>(keys + d * kPageTokens + v * kLanes);
        unrolled<Queries>([&](auto q) {
          sums[q][v] = Simd::fma(Simd::splat(queries[q].vector[d]), key, sums[q][v]);
        });
      });
    }
    unrolled<Queries * kVectors>([&](auto i) {
      const size_t at = token + i % kVectors * kLanes;
      auto scores = Simd::multiply(sums[i / kVectors][i % kVectors], Simd::splat(scale));
      if constexpr (sizeof(Element) == 1)
        scores = Simd::multiply(scores, Simd::load(cache.key_scale(at)));
      Simd::store(tile.row(first + i / kVectors) + at, scores);
    });
  }
}

template <class Simd>
void score(const QueryTile& tile, float scale, size_t begin, size_t end) {
  for_queries_in_registers<Simd>(tile, [&](size_t first, auto count, auto element) {
    score_keys<Simd, count, decltype(element)>(tile, first, scale, begin, end);
  });
}

inline void hide_unseen(const Query& query, const QueryTile& tile, float* scores) {
  for (size_t token = tile.padded_begin(); token < query.begin; ++token) scores[token] = -INFINITY;
  const size_t doubtful = query.ancestors ? query.tree_start : query.end;
  for (size_t token = doubtful; token < tile.padded_end(); ++token)
    if (!query.sees(token)) scores[token] = -INFINITY;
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

// Writes Vectors * 16 elements of each query's output, from element `offset` on.
template <class Simd, size_t Queries, size_t Vectors, class Element>
INTEL_SPEC_FLATTEN void mix_values(const QueryTile& tile, size_t first, size_t offset) {
  typename Simd::Floats sums[Queries][Vectors];
  unrolled<Queries * Vectors>([&](auto i) { sums[i / Vectors][i % Vectors] = Simd::splat(0); });
  const HeadCache cache = tile.cache;
  const size_t stride = cache.value_stride(), end = tile.end, row_floats = tile.padded_end();
  const float* weights = tile.row(first);
  for (size_t token = tile.begin; token < end;) {
    const size_t page_end = smaller(round_up(token + 1, kPageTokens), end);
    const Element* values = cache.value<Element>(token) + offset;
    const Element* next_page = cache.value<Element>(smaller(page_end, end - 1)) + offset;
    for (; token < page_end; ++token, values += stride, next_page += stride) {
      unrolled<Vectors>([&](auto v) {
        if (v * kLanes * sizeof(Element) % kLineBytes == 0) prefetch(next_page + v * kLanes);
        const auto value = load_elements<Simd>(values + v * kLanes);
        unrolled<Queries>([&](auto q) {
          sums[q][v] = Simd::fma(Simd::splat(weights[q * row_floats + token]), value, sums[q][v]);
        });
      });
    }
  }
  float mixed[Queries][Vectors * kLanes];
  unrolled<Queries * Vectors>([&](auto i) {
    Simd::store(mixed[i / Vectors] + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
  });
  const size_t count = smaller(Vectors * kLanes, cache.head_size - offset);
  for (size_t q = 0; q < Queries; ++q) {
    float* output = tile.queries[first + q].output + offset;
    const float total = tile.totals[first + q];
    for (size_t d = 0; d < count; ++d) output[d] = mixed[q][d] / total;
  }
}

template <class Simd>
void mix(const QueryTile& tile, size_t begin, size_t end) {
  for_queries_in_registers<Simd>(tile, [&](size_t first, auto count, auto element) {
    constexpr size_t kQueries = decltype(count)::value, kRoom = Simd::kAccumulators / kQueries;
    constexpr size_t kVectors = kRoom >= 4 ? 4 : kRoom >= 2 ? 2 : 1;
    size_t offset = begin;
    for (; offset + kVectors * kLanes <= end; offset += kVectors * kLanes)
      mix_values<Simd, kQueries, kVectors, decltype(element)>(tile, first, offset);
    for (; offset < end; offset += kLanes)
      mix_values<Simd, kQueries, 1, decltype(element)>(tile, first, offset);
  });
}

}  // namespace
}  // namespace intel_spec
