// Products on AMX tiles, as on Xeons from Sapphire Rapids on. Their integer sums are exact and the
// float steps are those of the vector kernels, so the bits are the same.
#include <atomic>

#include "avx512.hpp"
#include "kernels.hpp"
#include "simd_linear.hpp"

namespace intel_spec {
namespace {

using Simd = Avx512;
const Kernels& kVectors = kAvx512Vnni;

constexpr size_t kTileRows = 16, kTileBytes = 64;
// Fewer tokens wait for memory on the vector kernels too, which need not unpack into a buffer.
constexpr size_t kLeastTileTokens = 7;

// As LDTILECFG reads it.
struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// Tiles 0 to 3 are sums, 4 and 5 are tokens, and 6 and 7 are the weights of two panels.
constexpr TileConfig tiles_for(size_t inputs) {
  TileConfig config;
  for (size_t tile = 0; tile < 8; ++tile) {
    config.rows[tile] = static_cast<uint8_t>(tile < 6 ? kTileRows : inputs / 4);
    config.row_bytes[tile] = static_cast<uint16_t>(tile == 4 || tile == 5 ? inputs : kTileBytes);
  }
  return config;
}

// GCC's tile instructions do not declare the memory that they read.
inline void finish_stores() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// Tiles multiply bytes. So each block of int16 becomes its signed high bytes, then its low bytes,
// both in the order of the weights.
inline void split_words(const WeightFormat& format, const Activations& slab, size_t token) {
  const size_t block = format.block();
  for (size_t i = 0; i < format.blocks(); ++i) {
    uint8_t* bytes = slab.values + (i * slab.tokens + token) * 2 * block;
    uint16_t words[128];
    memcpy(words, bytes, 2 * block);
    for (size_t quad = 0; quad < block; quad += 4)
      for (size_t j = 0; j < 4; ++j) {
        bytes[quad + place_in_quad(j)] = static_cast<uint8_t>(words[quad + j] >> 8);
        bytes[block + quad + place_in_quad(j)] = static_cast<uint8_t>(words[quad + j]);
      }
  }
}

using Quads = uint32_t[kMinBlock / 4][kLanes];

// Gives a block of one panel as tiles want it, [inputs / 4][16 rows][4 bytes]. 8-bit weights lie
// so.
template <size_t Bits, size_t Block>
INTEL_SPEC_INLINE const uint8_t* unpack_block(const uint8_t* weights, size_t ahead, Quads& quads) {
  for (size_t line = 0; line < Block * Bits / 32; ++line) {
    prefetch(weights + line * kLineBytes + ahead);
    if constexpr (Bits == 4) {
      uint32_t packed[kLanes];
      memcpy(packed, weights + line * kLineBytes, kLineBytes);
      for (size_t row = 0; row < kLanes; ++row) {
        quads[2 * line][row] = packed[row] & 0x0f0f0f0f;
        quads[2 * line + 1][row] = packed[row] >> 4 & 0x0f0f0f0f;
      }
    }
  }
  return Bits == 4 ? reinterpret_cast<const uint8_t*>(quads) : weights;
}

// Gives [high or low bytes][panel][token][row]. 4-bit weights meet 8-bit tokens, which are all
// high.
template <size_t Bits, size_t Block>
INTEL_SPEC_INLINE void multiply_sixteen(const uint8_t* values,
                                        const uint8_t* const (&weights)[kBandPanels],
                                        int32_t (&products)[2][2][kTileRows][kLanes]) {
  constexpr size_t kTokenBytes = Block * Bits / 4;
  _tile_zero(0);
  _tile_zero(1);
  if constexpr (Bits == 8) {
    _tile_zero(2);
    _tile_zero(3);
  }
  for (size_t input = 0; input < Block; input += kTileBytes) {
    _tile_loadd(4, values + input, kTokenBytes);
    _tile_loadd(6, weights[0] + input * kLanes, kTileBytes);
    _tile_loadd(7, weights[1] + input * kLanes, kTileBytes);
    _tile_dpbsud(0, 4, 6);
    _tile_dpbsud(1, 4, 7);
    if constexpr (Bits == 8) {
      _tile_loadd(5, values + Block + input, kTokenBytes);
      _tile_dpbuud(2, 5, 6);
      _tile_dpbuud(3, 5, 7);
    }
  }
  _tile_stored(0, products[0][0], kTileBytes);
  _tile_stored(1, products[0][1], kTileBytes);
  if constexpr (Bits == 8) {
    _tile_stored(2, products[1][0], kTileBytes);
    _tile_stored(3, products[1][1], kTileBytes);
  }
}

// The run is one block.
template <size_t Bits, size_t Block>
INTEL_SPEC_INLINE void multiply_run_on_tiles(const Band& band, const Run& run) {
  alignas(64) Quads quads[kBandPanels];
  const uint8_t* weights[kBandPanels];
  for (size_t panel = 0; panel < kBandPanels; ++panel)
    weights[panel] =
        unpack_block<Bits, Block>(run.weights + panel * band.stride, run.ahead, quads[panel]);
  finish_stores();
  for (size_t first = 0; first < band.tokens; first += kTileRows) {
    alignas(64) int32_t products[2][kBandPanels][kTileRows][kLanes];
    multiply_sixteen<Bits, Block>(run.values + first * Block * Bits / 4, weights, products);
    for (size_t panel = 0; panel < kBandPanels; ++panel)
      end_run<Simd>(band, run, panel, 0, [&](const auto& body) {
        for (size_t token = first; token < smaller(band.tokens, first + kTileRows); ++token) {
          const int32_t *high = products[0][panel][token - first],
                        *low = products[1][panel][token - first];
          float whole[kLanes];
          for (size_t row = 0; row < kLanes; ++row)
            whole[row] = static_cast<float>(Bits == 8 ? high[row] * 256 + low[row] : high[row]);
          const auto before = Simd::load(run.sums_before[panel][token]);
          body(token, Simd::fma(Simd::load(whole), Simd::splat(run.scales[token]), before));
        }
      });
  }
}

// Adds the products of one part of a span, for sixteen tokens from the `first` on.
INTEL_SPEC_INLINE void add_part_on_tiles(const Coding& coding, const Span& span, size_t part,
                                         const CodedInputs* inputs, size_t first, size_t tokens,
                                         PanelResult& result) {
  const size_t input = part * coding.parts.inputs, block = input / kMinBlock;
  const size_t within = input % kMinBlock, half = within / coding.parts.inputs;
  inputs += block * tokens;
  alignas(64) uint8_t sums[kTileRows][kLineBytes];
  _tile_zero(0);
  _tile_loadd(4, inputs[first].values + within, sizeof(CodedInputs));
  _tile_loadd(6, span.bytes[block][within / 4], kTileBytes);
  if (span.is_signed)
    _tile_dpbssd(0, 4, 6);
  else
    _tile_dpbsud(0, 4, 6);
  _tile_stored(0, sums, kTileBytes);
  for (size_t token = first; token < smaller(tokens, first + kTileRows); ++token) {
    const CodedInputs& own = inputs[token];
    const auto sum = Simd::add(Simd::load_ints(sums[token - first]),
                               Simd::splat_int(span.is_signed ? 0 : own.starts[half]));
    const auto scale = Simd::multiply(Simd::load(span.scales[part]), Simd::splat(own.scale));
    auto total = Simd::fma(Simd::to_floats(sum), scale, Simd::load(result[token]));
    if (coding.parts.has_offsets)
      total =
          Simd::less_product(Simd::load(span.offsets[part]), Simd::splat(own.sums[half]), total);
    Simd::store(result[token], total);
  }
}

void multiply_coded_on_tiles(const WeightFormat& format, const uint8_t* panels, size_t count,
                             const Activations& slab, PanelResult* results) {
  static constexpr TileConfig kForHalves = tiles_for(kMinBlock / 2),
                              kForBlocks = tiles_for(kMinBlock);
  const Coding& coding = *format.type.coding;
  _tile_loadconfig(coding.parts.inputs == kMinBlock ? &kForBlocks : &kForHalves);
  for (size_t panel = 0; panel < count; ++panel)
    memset(results[panel], 0, slab.tokens * sizeof results[panel][0]);
  Span spans[kBandPanels];
  for (size_t input = 0; input < format.inputs; input += kMostGroup) {
    kVectors.decode(format, panels, count, input, spans);
    finish_stores();
    for (size_t panel = 0; panel < count; ++panel)
      for (size_t first = 0; first < slab.tokens; first += kTileRows)
        for (size_t part = 0; part < spans->blocks * kMinBlock / coding.parts.inputs; ++part)
          add_part_on_tiles(coding, spans[panel], part, inputs_from(slab, input), first,
                            slab.tokens, results[panel]);
  }
  _tile_release();
}

void multiply_on_tiles(const WeightFormat& format, const uint8_t* panels, size_t count,
                       const Activations& slab, PanelResult* results) {
  if (slab.tokens < kLeastTileTokens || format.type.family == Family::kFloats)
    return kVectors.multiply(format, panels, count, slab, results);
  if (format.type.coding) return multiply_coded_on_tiles(format, panels, count, slab, results);
  const size_t stride = count == 1 ? 0 : format.panel_bytes();
  with_pairing<Simd>(format, [&](auto pairing) {
    using Pairing = decltype(pairing);
    static constexpr TileConfig kConfig = tiles_for(smaller(Pairing::kBlock, kTileBytes));
    _tile_loadconfig(&kConfig);  // each time, since other libraries on this thread have theirs
    walk_runs<Simd, Pairing, kBandPanels, 1>(
        format, panels, stride, slab, results, [](const Band& band, const Run& run) {
          multiply_run_on_tiles<Pairing::kBits, Pairing::kBlock>(band, run);
        });
    _tile_release();
  });
}

// A word takes two products of bytes.
inline size_t multiply_tiles_idly(bool as_bytes, size_t rounds) {
  static constexpr TileConfig kConfig = tiles_for(kTileBytes);
  _tile_loadconfig(&kConfig);
  for (size_t round = 0; round < rounds; ++round) {
    _tile_dpbsud(0, 4, 6);
    _tile_dpbsud(1, 4, 7);
    _tile_dpbsud(2, 5, 6);
    _tile_dpbsud(3, 5, 7);
  }
  _tile_release();
  return rounds * (as_bytes ? 4 : 2) * kTileRows * kLanes * kTileBytes;
}

// The vector kernels, with tiles for their products.
Kernels with_tiles() {
  Kernels kernels = kVectors;
  kernels.multiply = multiply_on_tiles;
  kernels.multiply_idly = multiply_tiles_idly;
  kernels.quantize = [](const WeightFormat& format, const float* inputs, const Activations& slab,
                        size_t token) {
    if (slab.tokens < kLeastTileTokens) return kVectors.quantize(format, inputs, slab, token);
    quantize(format, inputs, slab, token);
    if (format.holds_integers(8)) split_words(format, slab, token);
  };
  return kernels;
}

}  // namespace

const Kernels& amx_kernels() {
  static const Kernels kernels = with_tiles();
  return kernels;
}

}  // namespace intel_spec
