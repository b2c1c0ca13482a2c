// Panels times a slab. Each weight is read from memory once, and unpacked once for a tile of
// tokens, so that a few tokens cost about as much as one.
#pragma once

#include "quantize.hpp"
#include "simd_coded_linear.hpp"
#include "simd_float_linear.hpp"

namespace intel_spec {
namespace {

// A pairing says how weights meet inputs. A step unpacks part of a line of weights, and multiplies
// it by four bytes of each token. A block's integer sums go from `start` to `finish`.
template <class Simd, size_t Block>
struct Words {
  using Ints = typename Simd::Ints;
  static constexpr size_t kBits = 8, kBlock = Block, kLineSteps = 2;
  static Ints unpack(const uint8_t* line, size_t step) { return Simd::load_words(line, step); }
  static Ints dot(Ints sums, Ints weights, int32_t inputs) {
    return Simd::dot_words(sums, weights, inputs);
  }
  static Ints finish(Ints sums, const uint8_t*, const uint8_t*) { return sums; }
};

template <class Simd>
struct Nibbles {
  using Ints = typename Simd::Ints;
  static constexpr size_t kBits = 4, kBlock = kMinBlock, kLineSteps = 2;
  static Ints unpack(const uint8_t* line, size_t step) { return Simd::load_nibbles(line, step); }
  static Ints dot(Ints sums, Ints weights, int32_t inputs) {
    return Simd::dot_bytes(sums, weights, inputs);
  }
  static Ints finish(Ints sums, const uint8_t*, const uint8_t*) { return Simd::byte_dots(sums); }
};

template <class Simd, class Body>
void with_pairing(const WeightFormat& format, const Body& body) {
  if (format.type.bits == 4) return body(Nibbles<Simd>{});
  with_block(format, [&](auto block) { body(Words<Simd, block>{}); });
}

// Some blocks of one group: of the first panel's weights, and of the slab.
struct Run {
  const uint8_t* weights;
  size_t blocks;
  size_t ahead;  // how far past its weights to prefetch
  const uint8_t* values;
  const float* scales;
  const PanelResult* sums_before;  // of the group's earlier runs
  const uint8_t* header;           // null unless this is the group's last run
  const float* input_sums;
};

// What stays the same along a row. Panels are `stride` bytes apart.
struct Band {
  size_t stride, tokens;
  bool has_offsets;
  PanelResult* sums;
  PanelResult* results;
};

// Keeps the address of the `first` row in a register, so that others are constant offsets from it.
template <class Row>
INTEL_SPEC_INLINE Row* pinned_at(Row* rows, size_t first) {
  rows += first;
  INTEL_SPEC_PIN_ADDRESS(rows);
  return rows;
}

// Puts a group's sums by for its next run, or after its last applies its zero points and scales.
// each(body) calls body(token, sum) for some tokens, which it counts from the `first`.
template <class Simd, class Each>
INTEL_SPEC_INLINE void end_run(const Band& band, const Run& run, size_t panel, size_t first,
                               const Each& each) {
  if (!run.header) {
    auto* sums = pinned_at(band.sums[panel], first);
    return each([&](size_t token, auto sum) { Simd::store(sums[token], sum); });
  }
  const uint8_t* header = run.header + panel * band.stride;
  auto* result = pinned_at(band.results[panel], first);
  const float* input_sums = pinned_at(run.input_sums, first);
  if (band.has_offsets) {
    const float* floats = reinterpret_cast<const float*>(header);
    const auto scales = Simd::load(floats), offsets = Simd::load(floats + kLanes);
    return each([&](size_t token, auto sum) {
      const auto scaled = Simd::fma(sum, scales, Simd::load(result[token]));
      Simd::store(result[token],
                  Simd::less_product(offsets, Simd::splat(input_sums[token]), scaled));
    });
  }
  const auto scales = Simd::load_halves(reinterpret_cast<const Half*>(header));
  const auto zero_points = Simd::load_bytes(header + kZeroPointsOffset);
  each([&](size_t token, auto sum) {
    const auto centred = Simd::less_product(zero_points, Simd::splat(input_sums[token]), sum);
    Simd::store(result[token], Simd::fma(centred, scales, Simd::load(result[token])));
  });
}

// Short blocks end often. Where there are registers enough, a tile of half as many tokens keeps its
// float sums in them for a run of several blocks.
template <class Simd, class Pairing>
struct Tiling {
  static constexpr bool kHolds = Pairing::kBlock <= kMinBlock && Simd::kAccumulators >= 24;
  static constexpr size_t kTokens = Simd::kTileTokens / (kHolds ? 2 : 1);
  static constexpr size_t kRunBlocks = kHolds ? 4 : 1;
  static constexpr size_t kBlockLines = kLanes * Pairing::kBlock * Pairing::kBits / 8 / kLineBytes;
};

// A run's weights where they lie. Each line is unpacked when it is needed.
template <class Simd, class Pairing>
struct PackedLines {
  const uint8_t* first;
  size_t stride, ahead;

  PackedLines(const Run& run, size_t stride)
      : first(run.weights), stride(stride), ahead(run.ahead) {}
  const uint8_t* at(size_t panel, size_t line) const {
    return first + panel * stride + line * kLineBytes;
  }
  auto load(size_t panel, size_t line, size_t step) const {
    if (step == 0) prefetch(at(panel, line) + ahead);
    return Pairing::unpack(at(panel, line), step);
  }
};

// The same, unpacked once into the first cache, for a slab of many tiles.
template <class Simd, class Pairing>
struct UnpackedLines {
  using Tile = Tiling<Simd, Pairing>;
  alignas(64) uint8_t steps[Tile::kRunBlocks * Tile::kBlockLines][Simd::kTilePanels]
                           [Pairing::kLineSteps][kLineBytes];

  UnpackedLines(const Run& run, size_t stride) {
    const PackedLines<Simd, Pairing> packed(run, stride);
    for (size_t line = 0; line < (Tile::kHolds ? run.blocks : 1) * Tile::kBlockLines; ++line)
      for (size_t panel = 0; panel < Simd::kTilePanels; ++panel)
        for (size_t step = 0; step < Pairing::kLineSteps; ++step)
          Simd::store_ints(steps[line][panel][step], packed.load(panel, line, step));
  }
  const uint8_t* at(size_t panel, size_t line) const { return steps[line][panel][0]; }
  auto load(size_t panel, size_t line, size_t step) const {
    return Simd::load_ints(steps[line][panel][step]);
  }
};

// Multiplies a run by Tokens tokens, from the `first` on.
template <class Simd, class Pairing, size_t Tokens, class Lines>
INTEL_SPEC_INLINE void multiply_run(const Band& band, const Run& run, const Lines& lines,
                                    size_t first) {
  using Tile = Tiling<Simd, Pairing>;
  constexpr size_t kPanels = Simd::kTilePanels, kCells = Tokens * kPanels;
  constexpr size_t kTokenBytes = Pairing::kBlock * Pairing::kBits / 4, kSteps = Pairing::kLineSteps;
  constexpr size_t kLines = Tile::kBlockLines;
  // With few tokens, two chains for each hide the latency of a fused multiply-add.
  constexpr size_t kChains = Simd::kFusesDots && Tokens <= 3 ? kSteps : 1;
  const auto* sums_before = pinned_at(run.sums_before[0], first);
  const auto before = [&](size_t i) {
    return Simd::load(sums_before[i % kPanels * kSlabTokens + i / kPanels]);
  };
  typename Simd::Floats sums[kCells];
  if constexpr (Tile::kHolds) unrolled<kCells>([&](auto i) { sums[i] = before(i); });

  for (size_t block = 0; block < (Tile::kHolds ? run.blocks : 1); ++block) {
    const size_t place = block * band.tokens + first;
    const uint8_t* values = pinned_at(run.values, place * kTokenBytes);
    const float* scales = pinned_at(run.scales, place);
    typename Simd::Ints products[kChains][kCells];
    unrolled<kChains * kCells>([&](auto i) { products[i / kCells][i % kCells] = Simd::no_ints(); });
    const auto add_line = [&](size_t line) {
      // The next tile's tokens follow, and lie in the second cache.
      if constexpr (Simd::kFusesDots && Pairing::kBlock > kMinBlock &&
                    Tokens == Simd::kTileTokens) {
        constexpr size_t kTileBytes = Tokens * kTokenBytes, kShare = kTileBytes / kLines;
        for (size_t at = 0; at < kShare; at += kLineBytes)
          prefetch(values + kTileBytes + line * kShare + at);
      }
      unrolled<kSteps>([&](auto step) {
        typename Simd::Ints weights[kPanels];
        unrolled<kPanels>(
            [&](auto panel) { weights[panel] = lines.load(panel, block * kLines + line, step); });
        unrolled<kCells>([&](auto i) {
          auto& product = products[step % kChains][i];
          const uint8_t* own = values + i / kPanels * kTokenBytes + 4 * (line * kSteps + step);
          product = Pairing::dot(product, weights[i % kPanels], load_int32(own));
        });
      });
    };
    // Unrolled, the first products need not be added to zeros.
    if constexpr (kLines <= 4) {
      unrolled<kLines>(add_line);
    } else {
      for (size_t line = 0; line < kLines; ++line) add_line(line);
    }
    const uint8_t* starts[kPanels];
    unrolled<kPanels>([&](auto i) { starts[i] = pinned_at(lines.at(i, block * kLines), 0); });
    unrolled<kCells>([&](auto i) {
      const uint8_t* own = values + i / kPanels * kTokenBytes;
      auto product = products[0][i];
      if constexpr (kChains == 2) product = Simd::add(product, products[1][i]);
      product = Pairing::finish(product, starts[i % kPanels], own);
      const auto scale = Simd::splat(scales[i / kPanels]);
      sums[i] = Simd::fma(Simd::to_floats(product), scale, Tile::kHolds ? sums[i] : before(i));
    });
  }
  unrolled<kPanels>([&](auto panel) {
    end_run<Simd>(band, run, panel, first, [&](const auto& body) {
      unrolled<Tokens>([&](auto token) { body(token, sums[token * kPanels + panel]); });
    });
  });
}

// Walks Panels panels in runs of up to RunBlocks blocks, and calls body(band, run) for each.
template <class Simd, class Pairing, size_t Panels, size_t RunBlocks, class Body>
INTEL_SPEC_INLINE void walk_runs(const WeightFormat format, const uint8_t* weights, size_t stride,
                                 const Activations slab, PanelResult* results, const Body& body) {
  constexpr size_t kPrefetchBytes = 4096, kBlockBits = Pairing::kBlock * Pairing::kBits;
  alignas(64) static constexpr PanelResult kZeros[Panels] = {};
  alignas(64) PanelResult sums[Panels];
  const Band band{stride, slab.tokens, format.type.has_offsets, sums, results};
  for (size_t panel = 0; panel < Panels; ++panel)
    for (size_t token = 0; token < slab.tokens; ++token)
      Simd::store(results[panel][token], Simd::splat(0));
  // Past its panel's end, a stream's prefetches skip to its panel of the next band.
  const uint8_t* end = weights + format.panel_bytes();
  const auto lead = [&] {
    return kPrefetchBytes + (weights + kPrefetchBytes < end ? 0 : (Panels - 1) * stride);
  };
  const uint8_t* values = slab.values;
  const float *scales = slab.scales, *input_sums = slab.sums;
  for (; weights < end; input_sums += slab.tokens) {
    const uint8_t* header = weights;
    unrolled<Panels>([&](auto panel) { prefetch(header + panel * stride + lead()); });
    weights += format.header_bytes();
    const PanelResult* before = kZeros;
    for (size_t left = format.group / Pairing::kBlock; left; before = sums) {
      const size_t blocks = smaller(left, RunBlocks);
      left -= blocks;
      body(band, Run{weights, blocks, lead(), values, scales, before, left ? nullptr : header,
                     input_sums});
      weights += blocks * kLanes * kBlockBits / 8;
      values += blocks * slab.tokens * kBlockBits / 4;
      scales += blocks * slab.tokens;
    }
  }
}

// The slab is whole tiles, then one tile of Last tokens.
template <class Simd, class Pairing, size_t Last, template <class, class> class Lines>
INTEL_SPEC_FLATTEN void multiply_tiles(const WeightFormat format, const uint8_t* weights,
                                       size_t stride, const Activations slab,
                                       PanelResult* results) {
  using Tile = Tiling<Simd, Pairing>;
  constexpr bool kIsEven = Last == Tile::kTokens;
  const size_t tiled = kIsEven ? slab.tokens : slab.tokens - Last;
  walk_runs<Simd, Pairing, Simd::kTilePanels, Tile::kRunBlocks>(
      format, weights, stride, slab, results, [&](const Band& band, const Run& run) {
        const Lines<Simd, Pairing> lines(run, stride);
        for (size_t token = 0; token < tiled; token += Tile::kTokens)
          multiply_run<Simd, Pairing, Tile::kTokens>(band, run, lines, token);
        if constexpr (!kIsEven) multiply_run<Simd, Pairing, Last>(band, run, lines, tiled);
      });
}

template <class Simd, class Pairing>
void multiply_as(const WeightFormat& format, const uint8_t* panels, size_t count,
                 const Activations& slab, PanelResult* results) {
  constexpr size_t kTile = Tiling<Simd, Pairing>::kTokens;
  // A lone panel stands in for its missing neighbour.
  const size_t stride = count == 1 ? 0 : format.panel_bytes();
  const auto each_band = [&](auto multiply) {
    for (size_t panel = 0; panel < count; panel += Simd::kTilePanels)
      multiply(format, panels + panel * stride, stride, slab, results + panel);
  };
  // Words gain nothing, since taking them apart costs half as much.
  if constexpr (Pairing::kBits == 4)
    if (slab.tokens % kTile == 0 && slab.tokens >= 3 * kTile)
      return each_band(multiply_tiles<Simd, Pairing, kTile, UnpackedLines>);
  with_constant<kTile>((slab.tokens - 1) % kTile + 1, [&](auto last) {
    each_band(multiply_tiles<Simd, Pairing, last, PackedLines>);
  });
}

template <class Simd>
void multiply(const WeightFormat& format, const uint8_t* panels, size_t count,
              const Activations& slab, PanelResult* results) {
  switch (format.type.family) {
    case Family::kFloats:
      return multiply_floats<Simd>(format, panels, count, slab, results);
    case Family::kCoded:
      return multiply_coded<Simd>(format, panels, count, slab, results);
    case Family::kIntegers:
      return with_pairing<Simd>(format, [&](auto pairing) {
        multiply_as<Simd, decltype(pairing)>(format, panels, count, slab, results);
      });
  }
}

}  // namespace
}  // namespace intel_spec
