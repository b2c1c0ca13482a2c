// 8-bit weights times activations that mostly fit a byte, for CPUs that sum products of bytes
// straight into int32. The others multiply the same integers as words, and so give the same bits.
#pragma once

#include "kernels.hpp"
#include "simd_linear.hpp"

namespace intel_spec {
namespace {

// In the place of a block's words, each of which is 256 * high + low. The bytes of a quad lie as a
// row's weights do, and only the outlier quads have high ones.
template <size_t Block>
struct ByteBlock {
  uint32_t low[Block / 4];
  struct {
    uint32_t high;
    uint32_t line;  // the offset of its weights
  } outliers[outlier_quads(Block)];
};

constexpr bool meets_bytes(const WeightFormat& format) {
  return format.holds_integers(8) && format.has_byte_inputs;
}

template <size_t Block>
inline void narrow_to_bytes(uint8_t* place) {
  constexpr size_t kQuads = Block / 4;
  uint32_t pairs[Block / 2], high[kQuads + 1];
  memcpy(pairs, place, sizeof pairs);
  ByteBlock<Block> block;
  INTEL_SPEC_ROLLED
  for (size_t quad = 0; quad < kQuads; ++quad) {
    // A low byte is signed, so its top bit carries into the high one.
    const auto lows = [](uint32_t words) { return words & 0x00ff00ff; };
    const auto highs = [&](uint32_t words) {
      return lows(lows(words >> 8) + (words >> 7 & 0x10001));
    };
    const uint32_t first = pairs[2 * quad], second = pairs[2 * quad + 1];
    block.low[quad] = lows(first) | lows(second) << 8;
    high[quad] = highs(first) | highs(second) << 8;
  }
  high[kQuads] = 0;  // it fills the list up
  uint8_t listed[kQuads + 1];
  size_t count = 0;
  for (size_t quad = 0; quad < kQuads; ++quad) {
    listed[count] = static_cast<uint8_t>(quad);
    count += high[quad] != 0;
  }
  for (size_t i = 0; i < outlier_quads(Block); ++i) {
    const size_t quad = i < count ? listed[i] : kQuads;
    block.outliers[i] = {high[quad], uint32_t(quad % kQuads * kLineBytes)};
  }
  memcpy(place, &block, sizeof block);
}

inline void quantize_to_bytes(const WeightFormat& format, const float* inputs,
                              const Activations& slab, size_t token) {
  quantize(format, inputs, slab, token);
  if (!meets_bytes(format)) return;
  with_block(format, [&](auto block) {
    for (size_t i = 0, blocks = format.blocks(); i < blocks; ++i)
      narrow_to_bytes<block>(slab.values + (i * slab.tokens + token) * 2 * block);
  });
}

template <class Simd, size_t Block>
struct Bytes {
  using Ints = typename Simd::Ints;
  static constexpr size_t kBits = 8, kBlock = Block, kLineSteps = 1;
  static Ints unpack(const uint8_t* line, size_t) { return Simd::load_ints(line); }
  static Ints dot(Ints sums, Ints weights, int32_t inputs) {
    return Simd::dot_bytes(sums, weights, inputs);
  }
  static Ints finish(Ints sums, const uint8_t* weights, const uint8_t* block) {
    Ints highs = Simd::no_ints();
    unrolled<outlier_quads(Block)>([&](auto i) {
      const uint8_t* outlier = block + Block + 8 * i;
      const uint32_t line = static_cast<uint32_t>(load_int32(outlier + 4));
      highs = dot(highs, Simd::load_ints(weights + line), load_int32(outlier));
    });
    return Simd::add(sums, Simd::template shift_left<8>(highs));
  }
};

template <class Simd>
void multiply_by_bytes(const WeightFormat& format, const uint8_t* panels, size_t count,
                       const Activations& slab, PanelResult* results) {
  if (!meets_bytes(format)) return multiply<Simd>(format, panels, count, slab, results);
  with_block(format, [&](auto block) {
    multiply_as<Simd, Bytes<Simd, block>>(format, panels, count, slab, results);
  });
}

template <class Simd>
constexpr Kernels with_byte_inputs(Kernels kernels) {
  kernels.quantize = quantize_to_bytes;
  kernels.multiply = multiply_by_bytes<Simd>;
  return kernels;
}

}  // namespace
}  // namespace intel_spec
