// Formulas that every instruction set shares, written so that compilers vectorize them.
#pragma once

#include <math.h>
#include <string.h>

#include <type_traits>

#include "layout.hpp"

// Keeps the loop that follows as one: its body is long already, or it is to be vectorized.
#ifdef _MSC_VER
#define INTEL_SPEC_ROLLED
#else
#define INTEL_SPEC_ROLLED _Pragma("GCC unroll 1")
#endif

namespace intel_spec {
// Internal linkage, or the linker could hand an AVX-512 copy to a CPU without it.
namespace {

template <size_t Value>
using Size = std::integral_constant<size_t, Value>;

template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

constexpr bool is_nan(float value) { return value != value; }

// Exact, and by way of no subnormal float.
inline float from_half(Half half) {
  const uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
  const uint32_t widened = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  const float magnitude = exponent ? bit_cast<float>(widened) : fraction * 0x1p-24f;
  return half & 0x8000 ? -magnitude : magnitude;
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits. Unlike a cast, it is defined on
// NaN.
constexpr float kRounder = 12582912.0f;

inline int32_t nearest_integer(float value) {
  return static_cast<int32_t>(bit_cast<uint32_t>(value + kRounder) - bit_cast<uint32_t>(kRounder));
}

// Cached values must be finite, because a masked token still meets them, with weight zero.
inline float clamp_to_half(float value) { return smaller(larger(value, -65504.0f), 65504.0f); }

// e^x for x <= 0, and exactly zero below -60, which keeps subnormals out of the sums.
inline float exp_nonpositive(float x) {
  constexpr float kCutoff = -60.0f, kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const float bounded = larger(x, kCutoff);
  const int32_t exponent = nearest_integer(bounded * kLog2E);
  const float whole = static_cast<float>(exponent);
  const float rest = fmaf(whole, -kLn2Low, fmaf(whole, -kLn2High, bounded));
  float series = fmaf(rest, 1.0f / 720, 1.0f / 120);
  series = fmaf(series, rest, 1.0f / 24);
  series = fmaf(series, rest, 1.0f / 6);
  series = fmaf(series, rest, 0.5f);
  series = fmaf(series, rest, 1.0f);
  series = fmaf(series, rest, 1.0f);
  const float power = bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23);
  return x > kCutoff ? series * power : 0.0f;
}

// Softmax weights are summed in fixed point, where the order of a sum cannot matter.
constexpr float kWeightUnit = 1 << 30;

inline int32_t fixed_weight(float weight) { return static_cast<int32_t>(weight * kWeightUnit); }
inline float float_weight(int64_t sum) { return static_cast<float>(sum) / kWeightUnit; }

inline void butterflies(float* values, size_t count, size_t apart) {
  for (float* run = values; run < values + count; run += 2 * apart)
    for (size_t i = 0; i < apart; ++i) {
      const float first = run[i], second = run[apart + i];
      run[i] = first + second;
      run[apart + i] = first - second;
    }
}

inline void hadamard(float* values, size_t count) {
  size_t apart = 1;
  if (count >= kLanes) {  // with constant distances, the short steps are vectorized too
    butterflies(values, count, 1);
    butterflies(values, count, 2);
    butterflies(values, count, 4);
    butterflies(values, count, 8);
    apart = kLanes;
  }
  for (; apart < count; apart *= 2) butterflies(values, count, apart);
  const float scale = 1 / sqrtf(static_cast<float>(count));
  for (size_t i = 0; i < count; ++i) values[i] *= scale;
}

// Returns the scale. A NaN counts as the lowest value, so the scale is always finite.
inline float quantize_head(const float* head, size_t size, int8_t* elements, size_t stride) {
  float peak = 0;
  for (size_t d = 0; d < size; ++d) peak = larger(fabsf(clamp_to_half(head[d])), peak);
  const float inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
  for (size_t d = 0; d < size; ++d)
    elements[d * stride] = static_cast<int8_t>(nearest_integer(clamp_to_half(head[d]) * inverse));
  return peak / 127.0f;
}

// A NaN in either is kept in the key, where it reaches just the queries that see the token.
template <Half (*to_half)(float)>
inline void remember(const HeadCache& cache, size_t token, const float* key, const float* value) {
  const size_t size = cache.head_size;
  int32_t nans = 0;
  for (size_t d = 0; d < size; ++d) nans += is_nan(key[d]) + is_nan(value[d]);
  if (cache.scales) {
    const float key_scale = quantize_head(key, size, cache.key<int8_t>(token), kPageTokens);
    *cache.key_scale(token) = nans ? NAN : key_scale;
    *cache.value_scale(token) = quantize_head(value, size, cache.value<int8_t>(token), 1);
    return;
  }
  constexpr Half kHalfNan = 0x7e00;
  Half* keys = cache.key<Half>(token);
  Half* values = cache.value<Half>(token);
  for (size_t d = 0; d < size; ++d) {
    keys[d * kPageTokens] = nans ? kHalfNan : to_half(clamp_to_half(key[d]));
    values[d] = to_half(clamp_to_half(value[d]));
  }
}

inline void normalize(const float* input, const float* weights, float epsilon, size_t count,
                      float* result) {
  float lanes[kLanes] = {}, sum = 0;
  size_t done = 0;
  for (; done + kLanes <= count; done += kLanes)
    for (size_t i = 0; i < kLanes; ++i) lanes[i] = fmaf(input[done + i], input[done + i], lanes[i]);
  for (; done < count; ++done) sum = fmaf(input[done], input[done], sum);
  for (const float lane : lanes) sum += lane;
  const float scale = 1.0f / sqrtf(sum / static_cast<float>(count) + epsilon);
  for (size_t i = 0; i < count; ++i) result[i] = input[i] * scale * weights[i];
}

inline void rotate(float* __restrict head, const float* cosines, const float* sines,
                   size_t head_size) {
  for (size_t low = 0, high = head_size / 2; high < head_size; ++low, ++high) {
    const float first = head[low], second = head[high];
    head[low] = first * cosines[low] - second * sines[low];
    head[high] = second * cosines[high] + first * sines[high];
  }
}

// factor / (1 + e^-x)
inline float times_sigmoid(float factor, float x) {
  const float decay = exp_nonpositive(-fabsf(x));
  return factor * (x > 0 ? 1.0f : decay) / (1.0f + decay);
}

inline void gate(const float* gates, float* __restrict values, size_t count) {
  for (size_t i = 0; i < count; ++i) values[i] *= times_sigmoid(gates[i], gates[i]);
}

inline void sigmoid_gate(const float* gates, float* values, size_t count) {
  for (size_t i = 0; i < count; ++i) values[i] = times_sigmoid(values[i], gates[i]);
}

// The limits come first in each comparison, so that a NaN passes.
inline void limited_gate(const float* gates, float* __restrict values, size_t count, float slope,
                         float limit) {
  for (size_t i = 0; i < count; ++i) {
    const float gate = smaller(limit, gates[i]), value = larger(-limit, smaller(limit, values[i]));
    values[i] = (value + 1.0f) * times_sigmoid(gate, slope * gate);
  }
}

inline void add_products(const float* first, const float* second, float* __restrict sums,
                         size_t count) {
  for (size_t i = 0; i < count; ++i) sums[i] = fmaf(first[i], second[i], sums[i]);
}

inline float dot(const float* first, const float* second, size_t count) {
  constexpr size_t kSums = 4 * kLanes;
  float sums[kSums] = {};
  size_t done = 0;
  for (; done + kSums <= count; done += kSums)
    add_products(first + done, second + done, sums, kSums);
  add_products(first + done, second + done, sums, count - done);
  for (size_t half = kSums / 2; half; half /= 2)
    for (size_t i = 0; i < half; ++i) sums[i] += sums[half + i];
  return sums[0];
}

inline void gelu(float* values, size_t count) {
  constexpr float kSlope = 1.5957691f, kCubic = 0.044715f;  // the first is 2 * sqrt(2 / pi)
  for (size_t i = 0; i < count; ++i) {
    const float x = values[i];
    values[i] = times_sigmoid(x, kSlope * x * fmaf(kCubic * x, x, 1.0f));
  }
}

inline float capped(float value, float limit) {
  const float decay = exp_nonpositive(-2.0f * fabsf(value) / limit);
  const float size = limit * (1.0f - decay) / (1.0f + decay);
  return is_nan(value) ? value : copysignf(size, value);
}

inline void cap(float* values, size_t count, float limit) {
  for (size_t i = 0; i < count; ++i) values[i] = capped(values[i], limit);
}

inline void rank(const float* logits, size_t count, size_t wanted, int32_t* columns,
                 float* probabilities) {
  constexpr size_t kStretch = 128;  // few hold a logit that beats those found so far
  size_t found = 0;
  bool has_nan = false;
  float least = NAN;  // which every logit beats, until enough are found
  for (size_t begin = 0, end; begin < count; begin = end) {
    end = smaller(begin + kStretch, count);
    int32_t better = 0;
    for (size_t i = begin; i < end; ++i) better += !(logits[i] <= least);
    for (size_t i = begin; better && i < end; ++i) {
      if (logits[i] <= least) continue;
      has_nan |= is_nan(logits[i]);
      size_t place = found < wanted ? found++ : wanted - 1;
      for (; place && logits[columns[place - 1]] < logits[i]; --place)
        columns[place] = columns[place - 1];
      columns[place] = static_cast<int32_t>(i);
      if (found == wanted) least = logits[columns[wanted - 1]];
    }
  }
  if (!probabilities) return;
  const float peak = logits[columns[0]];
  int64_t total = 0;
  for (size_t i = 0; i < count; ++i) total += fixed_weight(exp_nonpositive(logits[i] - peak));
  const float sum = has_nan || is_nan(peak - peak) ? NAN : float_weight(total);
  for (size_t i = 0; i < wanted; ++i)
    probabilities[i] = exp_nonpositive(logits[columns[i]] - peak) / sum;
}

}  // namespace
}  // namespace intel_spec
