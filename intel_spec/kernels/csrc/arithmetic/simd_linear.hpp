// A panel times a slab. Each weight is read from memory once, and unpacked once for a tile of
// tokens, so that a few tokens cost about as much as one.
#pragma once

#include "simd.hpp"

namespace intel_spec {
namespace {

constexpr size_t kPrefetchBytes = 2048;
constexpr size_t kLineBytes = 64;

// Adds one block of inputs, for Tokens tokens, to sums[token][16 rows].
template <class Simd, size_t Bits, size_t Tokens, size_t Block>
INTEL_SPEC_INLINE void add_block(const uint8_t* weights, const uint8_t* values, const float* scales,
                                 float* sums) {
  constexpr size_t kTokenBytes = Block * Bits / 4;
  constexpr size_t kLines = kLanes * Block * Bits / 8 / kLineBytes;
  // With few tokens, two chains for each hide the latency of a multiply-add.
  constexpr size_t kChains = 2 * Tokens <= Simd::kAccumulators ? 2 : 1;
  typename Simd::Ints products[Tokens][kChains];
  unrolled<Tokens * kChains>([&](auto i) { products[i / kChains][i % kChains] = Simd::no_ints(); });

  // A line of weights is two steps, and a step meets four bytes of each token.
  for (size_t line = 0; line < kLines; ++line, weights += kLineBytes, values += 8) {
    prefetch(weights + kPrefetchBytes);
    unrolled<2>([&](auto step) {
      const auto unpacked =
          Bits == 8 ? Simd::load_words(weights + 32 * step) : Simd::load_nibbles(weights, step);
      unrolled<Tokens>([&](auto token) {
        auto& product = products[token][step % kChains];
        const int32_t inputs = load_int32(values + token * kTokenBytes + 4 * step);
        product = Bits == 8 ? Simd::dot_words(product, unpacked, inputs)
                            : Simd::dot_bytes(product, unpacked, inputs);
      });
    });
  }
  unrolled<Tokens>([&](auto token) {
    const auto whole = [](auto product) { return Bits == 8 ? product : Simd::byte_dots(product); };
    auto product = whole(products[token][0]);
    if constexpr (kChains == 2) product = Simd::add(product, whole(products[token][1]));
    float* sum = sums + token * kLanes;
    Simd::store(sum,
                Simd::fma(Simd::to_floats(product), Simd::splat(scales[token]), Simd::load(sum)));
  });
}

// Applies a group's zero points and scales to its sums, and clears the sums for the next group.
template <class Simd>
INTEL_SPEC_INLINE void close_group(const uint8_t* header, const float* input_sums, size_t tokens,
                                   float* sums, float* result) {
  const auto scales = Simd::load_halves(reinterpret_cast<const Half*>(header));
  const auto zero_points = Simd::load_signed_bytes(header + kZeroPointsOffset);
  for (size_t token = 0; token < tokens; ++token, sums += kLanes, result += kLanes) {
    const auto sum = Simd::fma(zero_points, Simd::splat(-input_sums[token]), Simd::load(sums));
    Simd::store(result, Simd::fma(sum, scales, Simd::load(result)));
    Simd::store(sums, Simd::splat(0));
  }
}

// The slab is whole tiles of Simd::kTileTokens tokens, then one tile of Last tokens.
template <class Simd, size_t Bits, size_t Block, size_t Last>
INTEL_SPEC_FLATTEN void multiply_tiles(const WeightFormat format, const uint8_t* weights,
                                       const Activations slab, float* result) {
  constexpr size_t kTile = Simd::kTileTokens, kTokenBytes = Block * Bits / 4;
  alignas(64) float sums[kSlabTokens * kLanes];
  for (size_t token = 0; token < slab.tokens; ++token) {
    Simd::store(sums + token * kLanes, Simd::splat(0));
    Simd::store(result + token * kLanes, Simd::splat(0));
  }
  const uint8_t* values = slab.values;
  const float* scales = slab.scales;
  const size_t tiled = slab.tokens - Last;
  for (size_t group = 0, groups = format.groups(); group < groups; ++group) {
    const uint8_t* header = weights;
    prefetch(header + kPrefetchBytes);
    weights += kGroupHeaderBytes;
    for (size_t done = 0; done < format.group; done += Block) {
      for (size_t token = 0; token < tiled; token += kTile)
        add_block<Simd, Bits, kTile, Block>(weights, values + token * kTokenBytes, scales + token,
                                            sums + token * kLanes);
      add_block<Simd, Bits, Last, Block>(weights, values + tiled * kTokenBytes, scales + tiled,
                                         sums + tiled * kLanes);
      weights += kLanes * Block * Bits / 8;
      values += slab.tokens * kTokenBytes;
      scales += slab.tokens;
    }
    close_group<Simd>(header, slab.sums + group * slab.tokens, slab.tokens, sums, result);
  }
}

template <class Simd>
void multiply(const WeightFormat& format, const uint8_t* panel, const Activations& slab,
              float* result) {
  with_constant<Simd::kTileTokens>((slab.tokens - 1) % Simd::kTileTokens + 1, [&](auto last) {
    if (format.bits == 4) return multiply_tiles<Simd, 4, 32, last>(format, panel, slab, result);
    switch (format.block()) {
      case 128:
        return multiply_tiles<Simd, 8, 128, last>(format, panel, slab, result);
      case 64:
        return multiply_tiles<Simd, 8, 64, last>(format, panel, slab, result);
      default:
        return multiply_tiles<Simd, 8, 32, last>(format, panel, slab, result);
    }
  });
}

}  // namespace
}  // namespace intel_spec
