// The definition of every result, in plain loops. The vector kernels must match it bit for bit.
#include "kernels.hpp"
#include "scalar.hpp"

namespace intel_spec {
namespace {

float from_half(Half half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  float magnitude = exponent == 0 ? ldexpf(static_cast<float>(fraction), -24)
                                  : ldexpf(static_cast<float>(fraction + 1024), exponent - 25);
  if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
  return half & 0x8000 ? -magnitude : magnitude;
}

// Rounds to nearest even. The value is finite and in range.
Half to_half(float value) {
  const int exponent = value == 0 ? -14 : larger(ilogbf(value), -14);
  const int steps = nearest_integer(ldexpf(fabsf(value), 10 - exponent));
  return static_cast<Half>((signbit(value) ? 0x8000 : 0) + ((exponent + 14) << 10) + steps);
}

int32_t block_product(const WeightFormat& format, const uint8_t* weights, size_t row,
                      const uint8_t* values) {
  int32_t sum = 0;
  for (size_t i = 0; i < format.block(); ++i) {
    const int input = format.type.bits == 8 ? reinterpret_cast<const int16_t*>(values)[i]
                                            : static_cast<int8_t>(values[i]);
    sum += format.weight(weights[format.weight_offset(row, i)], i) * input;
  }
  return sum;
}

float row_product(const WeightFormat& format, const uint8_t* panel, size_t row,
                  const Activations& slab, size_t token) {
  const size_t blocks = format.group / format.block();
  float total = 0;
  for (size_t group = 0; group < format.groups(); ++group) {
    const uint8_t* header = panel + group * format.group_bytes();
    float sum = 0;
    for (size_t block = 0; block < blocks; ++block) {
      const size_t place = (group * blocks + block) * slab.tokens + token;
      const int32_t product =
          block_product(format, header + format.header_bytes() + block * format.block_bytes(), row,
                        slab.values + place * format.activation_bytes());
      sum = fmaf(static_cast<float>(product), slab.scales[place], sum);
    }
    if (format.type.has_offsets) {
      const float* floats = reinterpret_cast<const float*>(header);
      total = fmaf(floats[kLanes + row], -slab.sums[group * slab.tokens + token],
                   fmaf(sum, floats[row], total));
      continue;
    }
    const float zero_point = static_cast<int8_t>(header[kZeroPointsOffset + row]);
    sum = fmaf(zero_point, -slab.sums[group * slab.tokens + token], sum);
    total = fmaf(sum, from_half(reinterpret_cast<const Half*>(header)[row]), total);
  }
  return total;
}

void multiply(const WeightFormat& format, const uint8_t* panels, size_t count,
              const Activations& slab, PanelResult* results) {
  for (size_t panel = 0; panel < count; ++panel, panels += format.panel_bytes())
    for (size_t token = 0; token < slab.tokens; ++token)
      for (size_t row = 0; row < kLanes; ++row)
        results[panel][token][row] = row_product(format, panels, row, slab, token);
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
    for (size_t d = 0; d < step.key_size; ++d)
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

void unpack_row(const WeightFormat& format, const uint8_t* panels, size_t row, float* result) {
  const uint8_t* header = panels + row / kLanes * format.panel_bytes();
  const size_t lane = row % kLanes;
  for (size_t start = 0; start < format.inputs; start += format.group) {
    const float* floats = reinterpret_cast<const float*>(header);
    const bool has_offsets = format.type.has_offsets;
    const float scale =
        has_offsets ? floats[lane] : from_half(reinterpret_cast<const Half*>(header)[lane]);
    const int zero_point = has_offsets ? 0 : static_cast<int8_t>(header[kZeroPointsOffset + lane]);
    const float offset = has_offsets ? floats[kLanes + lane] : 0;
    for (size_t i = 0; i < smaller(format.group, format.inputs - start); ++i) {
      const uint8_t byte = header[format.header_bytes() + format.weight_offset(lane, i)];
      result[start + i] = static_cast<float>(format.weight(byte, i) - zero_point) * scale - offset;
    }
    header += format.group_bytes();
  }
}

const Kernels kReference = {
    quantize,     multiply,     remember<to_half>, score, weigh,   mix,  normalize, rotate, gate,
    sigmoid_gate, limited_gate, add_products,      dot,   advance, gelu, cap,       rank};

}  // namespace intel_spec
