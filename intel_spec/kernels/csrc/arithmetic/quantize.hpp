// Rounds one token's inputs for a product. Every instruction set shares this.
#pragma once

#include <type_traits>

#include "scalar.hpp"

namespace intel_spec {
namespace {

enum class Range { kByte, kMostlyByte, kWord };

template <Range Kind>
using IntegerFor = std::conditional_t<Kind == Range::kByte, int8_t, int16_t>;

// Magnitudes order as their bits do, with NaN on top, so a NaN reaches the result.
inline int32_t magnitude(float value) { return bit_cast<int32_t>(value) & 0x7fffffff; }

template <size_t Block>
inline float peak_of(const float* inputs) {
  int32_t peak = 0;
  for (size_t i = 0; i < Block; ++i) peak = larger(peak, magnitude(inputs[i]));
  return bit_cast<float>(peak);
}

// The magnitude that becomes 127: the largest outside of the outlier quads, unless those would then
// exceed a signed high byte and a signed low one.
template <size_t Block>
inline float peak_without_outliers(const float* inputs) {
  // A quad's number takes the place of its peak's last bits, so that no two keys are equal.
  constexpr int32_t kQuads = Block / 4, kKept = -32;
  int32_t pairs[Block / 2], keys[kQuads];
  INTEL_SPEC_ROLLED
  for (size_t i = 0; i < Block / 2; ++i)
    pairs[i] = larger(magnitude(inputs[2 * i]), magnitude(inputs[2 * i + 1]));
  INTEL_SPEC_ROLLED
  for (int32_t i = 0; i < kQuads; ++i)
    keys[i] = (larger(pairs[2 * i], pairs[2 * i + 1]) & kKept) | i;
  const auto largest_up_to = [&](int32_t bound) {
    int32_t found = 0;
    INTEL_SPEC_ROLLED
    for (const int32_t key : keys) found = larger(found, key & -int32_t{key <= bound});
    return found;
  };
  const int32_t peak = largest_up_to(INT32_MAX);
  int32_t rest = peak;
  for (size_t i = 0; i < outlier_quads(Block); ++i) rest = largest_up_to(rest - 1);
  return larger(bit_cast<float>(rest & kKept), bit_cast<float>(peak & kKept) / 257);
}

// Returns the scale, and adds to the group's sum.
template <Range Kind, size_t Block>
inline float quantize_block(const float* inputs, IntegerFor<Kind>* __restrict values,
                            float& group_sum) {
  constexpr float kLargest = Kind == Range::kWord ? 32767 : 127;
  const float peak =
      Kind == Range::kMostlyByte ? peak_without_outliers<Block>(inputs) : peak_of<Block>(inputs);
  const float inverse = peak > 1e-30f ? kLargest / peak : 0.0f;
  uint32_t sum = 0;
  for (size_t i = 0; i < Block; ++i) {
    const int32_t value = nearest_integer(inputs[i] * inverse);
    values[i] = static_cast<IntegerFor<Kind>>(value);
    sum += static_cast<uint32_t>(value);
  }
  const float scale = peak / kLargest;
  group_sum = fmaf(static_cast<float>(static_cast<int32_t>(sum)), scale, group_sum);
  return scale;
}

template <Range Kind, size_t Block>
inline void quantize_as(const WeightFormat& format, const float* inputs, const Activations& slab,
                        size_t token) {
  size_t start = 0, place = token;
  for (size_t group = 0, groups = format.groups(); group < groups; ++group) {
    float sum = 0, padded[Block];
    for (size_t done = 0; done < format.group; done += Block, start += Block) {
      const float* own = inputs + start;
      if (const size_t count = format.inputs - start; count < Block) {
        for (size_t i = 0; i < Block; ++i) padded[i] = i < count ? own[i] : 0;
        own = padded;
      }
      auto* values = reinterpret_cast<IntegerFor<Kind>*>(slab.values) + place * Block;
      slab.scales[place] = quantize_block<Kind, Block>(own, values, sum);
      place += slab.tokens;
    }
    slab.sums[group * slab.tokens + token] = sum;
  }
}

// Calls body(Size<block>) for a format of 8-bit integers.
template <class Body>
inline void with_block(const WeightFormat& format, const Body& body) {
  if (format.block() == 128) return body(Size<128>{});
  if (format.block() == 64) return body(Size<64>{});
  body(Size<kMinBlock>{});
}

inline void quantize_for_codes(const WeightFormat& format, const float* inputs,
                               const Activations& slab, size_t token) {
  const Coding& coding = *format.type.coding;
  CodedInputs* block = reinterpret_cast<CodedInputs*>(slab.values) + token;
  for (size_t start = 0; start < format.inputs; start += kMinBlock, block += slab.tokens) {
    float unused = 0;
    block->scale = quantize_block<Range::kByte, kMinBlock>(inputs + start, block->values, unused);
    int32_t sums[2] = {};
    for (size_t half = 0; half < 2; ++half)
      for (size_t i = 0; i < kMinBlock / 2; ++i)
        sums[half] += block->values[half * kMinBlock / 2 + i];
    if (coding.parts.inputs == kMinBlock) sums[0] += sums[1];
    for (size_t part = 0; part < 2; ++part) {
      block->starts[part] = -coding.levels.zero * sums[part];
      block->sums[part] = static_cast<float>(sums[part]) * block->scale;
    }
  }
}

inline void copy_floats(const WeightFormat& format, const float* inputs, const Activations& slab,
                        size_t token) {
  float* block = reinterpret_cast<float*>(slab.values) + token * kMinBlock;
  for (size_t start = 0, end = format.blocks() * kMinBlock; start < end; start += kMinBlock) {
    for (size_t i = 0; i < kMinBlock; ++i)
      block[i] = start + i < format.inputs ? inputs[start + i] : 0;
    block += slab.tokens * kMinBlock;
  }
}

inline void quantize(const WeightFormat& format, const float* inputs, const Activations& slab,
                     size_t token) {
  switch (format.type.family) {
    case Family::kFloats:
      return copy_floats(format, inputs, slab, token);
    case Family::kCoded:
      return quantize_for_codes(format, inputs, slab, token);
    case Family::kIntegers:
      break;
  }
  if (format.type.bits == 4)
    return quantize_as<Range::kByte, kMinBlock>(format, inputs, slab, token);
  with_block(format, [&](auto block) {
    constexpr size_t kBlock = block;
    if (format.has_byte_inputs)
      return quantize_as<Range::kMostlyByte, kBlock>(format, inputs, slab, token);
    quantize_as<Range::kWord, kBlock>(format, inputs, slab, token);
  });
}

}  // namespace
}  // namespace intel_spec
