// Attention for a few queries that share one reading of a head's cache. A token that a query does
// not see gets a weight of exactly zero, so the query's neighbours leave no trace in its sums.
#pragma once

#include "simd.hpp"

namespace intel_spec {
namespace {

// The cached tokens that any of the queries sees, and a row of scores for each query.
struct ScoreTable {
  size_t begin, end;
  size_t stride;
  float* scores;

  float* row(size_t query) const { return scores + query * stride; }
  size_t padded_begin() const { return begin / kPageTokens * kPageTokens; }
};

template <class Simd, size_t Queries>
INTEL_SPEC_FLATTEN void score_keys(const HeadCache cache, const Query* queries, float scale,
                                   const ScoreTable table) {
  constexpr size_t kVectors = 2 * Queries <= Simd::kAccumulators ? 2 : 1;
  for (size_t token = table.padded_begin(); token < table.end; token += kVectors * kLanes) {
    const Half* keys = cache.key(token);
    const Half* next_page = cache.key(smaller(token + kPageTokens, table.end - 1));
    typename Simd::Floats sums[Queries][kVectors];
    unrolled<Queries * kVectors>(
        [&](auto i) { sums[i / kVectors][i % kVectors] = Simd::splat(0); });
    for (size_t d = 0; d < cache.head_size; ++d) {
      prefetch(next_page + d * kPageTokens);
      unrolled<kVectors>([&](auto v) {
        const auto key = Simd::load_halves(keys + d * kPageTokens + v * kLanes);
        unrolled<Queries>([&](auto q) {
          sums[q][v] = Simd::fma(Simd::splat(queries[q].vector[d]), key, sums[q][v]);
        });
      });
    }
    unrolled<Queries * kVectors>([&](auto i) {
      Simd::store(table.row(i / kVectors) + token + i % kVectors * kLanes,
                  Simd::multiply(sums[i / kVectors][i % kVectors], Simd::splat(scale)));
    });
  }
}

inline void hide_unseen(const Query& query, const ScoreTable& table, float* scores) {
  for (size_t token = table.padded_begin(); token < query.begin; ++token) scores[token] = -INFINITY;
  for (size_t token = query.ancestors ? query.tree_start : query.end; token < table.stride; ++token)
    if (!query.sees(token)) scores[token] = -INFINITY;
}

// Turns scores into unnormalized softmax weights, and returns their sum, or NaN if a score is.
template <class Simd>
float exponentiate(float* scores, size_t count) {
  auto peaks = Simd::splat(-INFINITY);
  for (size_t i = 0; i < count; i += kLanes) peaks = Simd::max(Simd::load(scores + i), peaks);
  float lanes[kLanes], peak = -INFINITY;
  Simd::store(lanes, peaks);
  for (const float lane : lanes) peak = larger(lane, peak);

  int64_t total = 0;
  int32_t nans = 0;
  for (size_t i = 0; i < count; ++i) {
    nans += is_nan(scores[i]);
    scores[i] = exp_nonpositive(scores[i] - peak);
    total += fixed_weight(scores[i]);
  }
  return nans ? NAN : float_weight(total);
}

// Writes Vectors * 16 elements of each query's output, from element `first` on.
template <class Simd, size_t Queries, size_t Vectors>
INTEL_SPEC_FLATTEN void mix_values(const HeadCache cache, const Query* queries,
                                   const ScoreTable table, const float* totals, size_t first) {
  typename Simd::Floats sums[Queries][Vectors];
  unrolled<Queries * Vectors>([&](auto i) { sums[i / Vectors][i % Vectors] = Simd::splat(0); });
  const size_t stride = cache.value_stride();
  for (size_t token = table.begin; token < table.end;) {
    const size_t page_end = smaller(round_up(token + 1, kPageTokens), table.end);
    const Half* values = cache.value(token) + first;
    const Half* next_page = cache.value(smaller(page_end, table.end - 1)) + first;
    for (; token < page_end; ++token, values += stride, next_page += stride) {
      unrolled<Vectors>([&](auto v) {
        if (v % 2 == 0) prefetch(next_page + v * kLanes);
        const auto value = Simd::load_halves(values + v * kLanes);
        unrolled<Queries>([&](auto q) {
          sums[q][v] = Simd::fma(Simd::splat(table.row(q)[token]), value, sums[q][v]);
        });
      });
    }
  }
  float mixed[Queries][Vectors * kLanes];
  unrolled<Queries * Vectors>([&](auto i) {
    Simd::store(mixed[i / Vectors] + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
  });
  const size_t count = smaller(Vectors * kLanes, cache.head_size - first);
  for (size_t q = 0; q < Queries; ++q)
    for (size_t d = 0; d < count; ++d) queries[q].output[first + d] = mixed[q][d] / totals[q];
}

template <class Simd, size_t Queries>
void attend_tile(const HeadCache& cache, const Query* queries, float scale, float* scratch) {
  ScoreTable table{queries[0].begin, queries[0].end, 0, scratch};
  for (size_t q = 1; q < Queries; ++q) {
    table.begin = smaller(table.begin, queries[q].begin);
    table.end = larger(table.end, queries[q].end);
  }
  table.stride = round_up(table.end, kPageTokens);
  score_keys<Simd, Queries>(cache, queries, scale, table);

  float totals[Queries];
  for (size_t q = 0; q < Queries; ++q) {
    if (queries[q].cap)
      cap(table.row(q) + queries[q].begin, queries[q].end - queries[q].begin, queries[q].cap);
    if (queries[q].biases)
      for (size_t token = queries[q].begin; token < queries[q].end; ++token)
        table.row(q)[token] += queries[q].bias(token);
    hide_unseen(queries[q], table, table.row(q));
    totals[q] = exponentiate<Simd>(table.row(q) + table.padded_begin(),
                                   table.stride - table.padded_begin());
  }
  constexpr size_t kMostVectors = smaller<size_t>(4, Simd::kAccumulators / Queries);
  for (size_t first = 0; first < cache.head_size; first += kMostVectors * kLanes) {
    const size_t vectors = smaller(kMostVectors, ceil_div(cache.head_size - first, kLanes));
    with_constant<kMostVectors>(vectors, [&](auto count) {
      mix_values<Simd, Queries, count>(cache, queries, table, totals, first);
    });
  }
}

template <class Simd>
void attend(const HeadCache& cache, const Query* queries, size_t count, float scale,
            float* scratch) {
  for (size_t done = 0; done < count; done += Simd::kTileTokens)
    with_constant<Simd::kTileTokens>(smaller(count - done, Simd::kTileTokens), [&](auto tile) {
      attend_tile<Simd, tile>(cache, queries + done, scale, scratch);
    });
}

}  // namespace
}  // namespace intel_spec
