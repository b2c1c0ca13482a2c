// 8-bit weights times 8-bit activations, for CPUs that sum products of bytes straight into int32.
// The others multiply the same integers as int16, and so give the same bits.
#pragma once

#include "kernels.hpp"
#include "simd_linear.hpp"

namespace intel_spec {
namespace {

// In the place of a block's int16. The instruction wants unsigned weights, so each gets 128 more,
// and each sum starts at minus what that adds.
struct ByteBlock {
  int8_t values[kMinBlock];
  int32_t start;
  uint8_t unused[kMinBlock - sizeof(int32_t)];
};

constexpr bool meets_bytes(const WeightFormat& format) {
  return format.holds_integers(8) && format.has_byte_inputs;
}

inline void quantize_to_bytes(const WeightFormat& format, const float* inputs,
                              const Activations& slab, size_t token) {
  quantize(format, inputs, slab, token);
  if (!meets_bytes(format)) return;
  for (size_t i = 0, blocks = format.blocks(); i < blocks; ++i) {
    uint8_t* place = slab.values + (i * slab.tokens + token) * sizeof(ByteBlock);
    int16_t words[kMinBlock];
    memcpy(words, place, sizeof words);
    ByteBlock block{};
    for (size_t j = 0; j < kMinBlock; ++j) block.values[j] = static_cast<int8_t>(words[j]);
    for (size_t j = 0; j < kMinBlock; ++j) block.start -= 128 * block.values[j];
    memcpy(place, &block, sizeof block);
  }
}

template <class Simd>
struct Bytes {
  using Ints = typename Simd::Ints;
  static constexpr size_t kBits = 8, kBlock = kMinBlock, kLineSteps = 1;
  static Ints unpack(const uint8_t* line, size_t) { return Simd::load_raised_quads(line); }
  static Ints start(const uint8_t* block) {
    return Simd::splat_int(load_int32(block + offsetof(ByteBlock, start)));
  }
  static Ints dot(Ints sums, Ints weights, int32_t inputs) {
    return Simd::dot_bytes(sums, weights, inputs);
  }
  static Ints finish(Ints sums) { return sums; }
};

template <class Simd>
void multiply_by_bytes(const WeightFormat& format, const uint8_t* panels, size_t count,
                       const Activations& slab, PanelResult* results) {
  if (!meets_bytes(format)) return multiply<Simd>(format, panels, count, slab, results);
  multiply_as<Simd, Bytes<Simd>>(format, panels, count, slab, results);
}

template <class Simd>
constexpr Kernels with_byte_inputs(Kernels kernels) {
  kernels.quantize = quantize_to_bytes;
  kernels.multiply = multiply_by_bytes<Simd>;
  return kernels;
}

}  // namespace
}  // namespace intel_spec
