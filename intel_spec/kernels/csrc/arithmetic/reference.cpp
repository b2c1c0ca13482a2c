// The definition of every result but a product, in plain loops. The vector kernels must match it
// bit for bit.
#include "kernels.hpp"
#include "quantize.hpp"

namespace intel_spec {
namespace {

// Rounds to nearest even. The value is finite and in range.
Half to_half(float value) {
  const int exponent = value == 0 ? -14 : larger(ilogbf(value), -14);
  const int steps = nearest_integer(ldexpf(fabsf(value), 10 - exponent));
  return static_cast<Half>((signbit(value) ? 0x8000 : 0) + ((exponent + 14) << 10) + steps);
}

float key_element(const HeadCache& cache, size_t token, size_t d) {
  const size_t at = d * kPageTokens;
  return cache.scales ? cache.key<int8_t>(token)[at] : from_half(cache.key<Half>(token)[at]);
}

float value_element(const HeadCache& cache, size_t token, size_t d) {
  return cache.scales ? cache.value<int8_t>(token)[d] : from_half(cache.value<Half>(token)[d]);
}

void score(const QueryTile& tile, float scale, size_t begin, size_t end) {
  for (size_t q = 0; q < tile.count; ++q)
    for (size_t token = begin; token < end; ++token) {
      if (!tile.queries[q].sees(token)) continue;
      float sum = 0;
      for (size_t d = 0; d < tile.cache.head_size; ++d)
        sum = fmaf(tile.queries[q].vector[d], key_element(tile.cache, token, d), sum);
      tile.row(q)[token] = sum * scale * (tile.cache.scales ? *tile.cache.key_scale(token) : 1);
    }
}

void weigh(QueryTile& tile, size_t index) {
  const Query& query = tile.queries[index];
  float* scores = tile.row(index);
  float peak = query.sink;
  for (size_t token = 0; token < query.end; ++token) {
    if (!query.sees(token)) continue;
    if (query.cap) scores[token] = capped(scores[token], query.cap);
    if (query.biases) scores[token] += query.bias(token);
    peak = larger(scores[token], peak);
  }
  int64_t total = fixed_weight(exp_nonpositive(query.sink - peak));
  bool has_nan = false;
  for (size_t token = 0; token < query.end; ++token) {
    if (!query.sees(token)) continue;
    has_nan |= is_nan(scores[token]);
    scores[token] = exp_nonpositive(scores[token] - peak);
    total += fixed_weight(scores[token]);
    if (tile.cache.scales) scores[token] *= *tile.cache.value_scale(token);
  }
  tile.totals[index] = has_nan ? NAN : float_weight(total);
}

void mix(const QueryTile& tile, size_t begin, size_t end) {
  for (size_t q = 0; q < tile.count; ++q)
    for (size_t d = begin; d < end; ++d) {
      float sum = 0;
      for (size_t token = 0; token < tile.end; ++token)
        if (tile.queries[q].sees(token))
          sum = fmaf(tile.row(q)[token], value_element(tile.cache, token, d), sum);
      tile.queries[q].output[d] = sum / tile.totals[q];
    }
}

void advance(const DeltaStep& step, const float* before, float* after, float* outputs) {
  for (size_t column = 0; column < kStripColumns; ++column) {
    float recalled = 0, output = 0;
    for (size_t d = 0; step.corrects && d < step.key_size; ++d)
      recalled = fmaf(before[d * kStripColumns + column], step.key[d], recalled);
    const float change = fmaf(recalled, -step.decay, step.values[column]) * step.strength;
    for (size_t d = 0, at = column; d < step.key_size; ++d, at += kStripColumns) {
      after[at] = fmaf(change, step.key[d], before[at] * step.decay);
      output = fmaf(after[at], step.query[d], output);
    }
    outputs[column] = output;
  }
}

}  // namespace

const Kernels kReference = {quantize,     multiply_plainly,
                            nullptr,      remember<to_half>,
                            score,        weigh,
                            mix,          normalize,
                            rotate,       gate,
                            sigmoid_gate, limited_gate,
                            add_products, dot,
                            advance,      gelu,
                            cap,          hadamard,
                            rank,         nullptr};

}  // namespace intel_spec
