// Panels times a slab. Each weight is read from memory once, and unpacked once for a tile of
// tokens, so that a few tokens cost about as much as one.
#pragma once

#include "simd.hpp"

namespace intel_spec {
namespace {

constexpr size_t kPrefetchBytes = 4096;
constexpr size_t kLineBytes = 64;

// Adds one block of inputs to sums[panel][first token and on]. Panels are `stride` bytes apart.
template <class Simd, size_t Bits, size_t Tokens, size_t Block>
INTEL_SPEC_INLINE void add_block(const uint8_t* weights, size_t stride, size_t ahead,
                                 const uint8_t* values, const float* scales, PanelResult* sums,
                                 size_t first) {
  constexpr size_t kPanels = Simd::kTilePanels, kTokenBytes = Block * Bits / 4;
  constexpr size_t kLines = kLanes * Block * Bits / 8 / kLineBytes;
  // With few tokens, two chains for each hide the latency of a multiply-add.
  constexpr size_t kChains = Tokens <= 3 ? 2 : 1;
  typename Simd::Ints products[Tokens * kPanels][kChains];
  unrolled<Tokens * kPanels * kChains>(
      [&](auto i) { products[i / kChains][i % kChains] = Simd::no_ints(); });

  // A line of weights is two steps, and a step meets four bytes of each token.
  values += first * kTokenBytes;
  for (size_t line = 0; line < kLines; ++line, weights += kLineBytes, values += 8) {
    unrolled<2>([&](auto step) {
      typename Simd::Ints unpacked[kPanels];
      unrolled<kPanels>([&](auto panel) {
        const uint8_t* from = weights + panel * stride;
        if (step == 0) prefetch(from + ahead);
        unpacked[panel] =
            Bits == 8 ? Simd::load_words(from + 32 * step) : Simd::load_nibbles(from, step);
      });
      unrolled<Tokens * kPanels>([&](auto i) {
        auto& product = products[i][step % kChains];
        const int32_t inputs = load_int32(values + i / kPanels * kTokenBytes + 4 * step);
        product = Bits == 8 ? Simd::dot_words(product, unpacked[i % kPanels], inputs)
                            : Simd::dot_bytes(product, unpacked[i % kPanels], inputs);
      });
    });
  }
  unrolled<Tokens * kPanels>([&](auto i) {
    const auto whole = [](auto product) { return Bits == 8 ? product : Simd::byte_dots(product); };
    auto product = whole(products[i][0]);
    if constexpr (kChains == 2) product = Simd::add(product, whole(products[i][1]));
    const size_t token = first + i / kPanels;
    float* sum = sums[i % kPanels][token];
    Simd::store(sum,
                Simd::fma(Simd::to_floats(product), Simd::splat(scales[token]), Simd::load(sum)));
  });
}

// Applies a group's zero points and scales to its sums, and clears the sums for the next group.
template <class Simd>
INTEL_SPEC_INLINE void close_group(const uint8_t* header, const float* input_sums, size_t tokens,
                                   PanelResult& sums, PanelResult& result) {
  const auto scales = Simd::load_halves(reinterpret_cast<const Half*>(header));
  const auto zero_points = Simd::load_signed_bytes(header + kZeroPointsOffset);
  for (size_t token = 0; token < tokens; ++token) {
    const auto sum =
        Simd::fma(zero_points, Simd::splat(-input_sums[token]), Simd::load(sums[token]));
    Simd::store(result[token], Simd::fma(sum, scales, Simd::load(result[token])));
    Simd::store(sums[token], Simd::splat(0));
  }
}

template <class Simd>
INTEL_SPEC_INLINE void close_wide_group(const uint8_t* header, const float* input_sums,
                                        size_t tokens, PanelResult& sums, PanelResult& result) {
  const float* floats = reinterpret_cast<const float*>(header);
  const auto scales = Simd::load(floats), offsets = Simd::load(floats + kLanes);
  for (size_t token = 0; token < tokens; ++token) {
    const auto scaled = Simd::fma(Simd::load(sums[token]), scales, Simd::load(result[token]));
    Simd::store(result[token], Simd::fma(offsets, Simd::splat(-input_sums[token]), scaled));
    Simd::store(sums[token], Simd::splat(0));
  }
}

// The slab is whole tiles of Simd::kTileTokens tokens, then one tile of Last tokens.
template <class Simd, size_t Bits, size_t Block, size_t Last>
INTEL_SPEC_FLATTEN void multiply_tiles(const WeightFormat format, const uint8_t* weights,
                                       size_t stride, const Activations slab,
                                       PanelResult* results) {
  constexpr size_t kTile = Simd::kTileTokens, kPanels = Simd::kTilePanels;
  alignas(64) PanelResult sums[kPanels];
  for (size_t panel = 0; panel < kPanels; ++panel)
    for (size_t token = 0; token < slab.tokens; ++token) {
      Simd::store(sums[panel][token], Simd::splat(0));
      Simd::store(results[panel][token], Simd::splat(0));
    }
  const uint8_t* values = slab.values;
  const float* scales = slab.scales;
  const size_t tiled = slab.tokens - Last;
  // Past its panel's end, a stream's prefetches skip to its panel of the next band.
  const uint8_t* end = weights + format.panel_bytes();
  const auto lead = [&] {
    return kPrefetchBytes + (weights + kPrefetchBytes < end ? 0 : (kPanels - 1) * stride);
  };
  for (size_t group = 0, groups = format.groups(); group < groups; ++group) {
    const uint8_t* header = weights;
    unrolled<kPanels>([&](auto panel) { prefetch(header + panel * stride + lead()); });
    weights += format.header_bytes();
    for (size_t done = 0; done < format.group; done += Block) {
      const size_t ahead = lead();
      for (size_t token = 0; token < tiled; token += kTile)
        add_block<Simd, Bits, kTile, Block>(weights, stride, ahead, values, scales, sums, token);
      add_block<Simd, Bits, Last, Block>(weights, stride, ahead, values, scales, sums, tiled);
      weights += kLanes * Block * Bits / 8;
      values += slab.tokens * Block * Bits / 4;
      scales += slab.tokens;
    }
    const float* input_sums = slab.sums + group * slab.tokens;
    for (size_t panel = 0; panel < kPanels; ++panel, header += stride)
      if (format.is_wide)
        close_wide_group<Simd>(header, input_sums, slab.tokens, sums[panel], results[panel]);
      else
        close_group<Simd>(header, input_sums, slab.tokens, sums[panel], results[panel]);
  }
}

template <class Simd, size_t Last>
auto kernel_for(const WeightFormat& format) {
  if (format.bits == 4) return multiply_tiles<Simd, 4, 32, Last>;
  if (format.block() == 128) return multiply_tiles<Simd, 8, 128, Last>;
  if (format.block() == 64) return multiply_tiles<Simd, 8, 64, Last>;
  if (format.block() == kHalfBlock) return multiply_tiles<Simd, 8, kHalfBlock, Last>;
  return multiply_tiles<Simd, 8, 32, Last>;
}

template <class Simd>
void multiply(const WeightFormat& format, const uint8_t* panels, size_t count,
              const Activations& slab, PanelResult* results) {
  // A lone panel stands in for its missing neighbour.
  const size_t stride = count == 1 ? 0 : format.panel_bytes();
  with_constant<Simd::kTileTokens>((slab.tokens - 1) % Simd::kTileTokens + 1, [&](auto last) {
    for (size_t panel = 0; panel < count; panel += Simd::kTilePanels)
      kernel_for<Simd, last>(format)(format, panels + panel * stride, stride, slab,
                                     results + panel);
  });
}

}  // namespace
}  // namespace intel_spec
