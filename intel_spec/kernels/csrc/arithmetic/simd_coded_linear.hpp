// Panels of a coded type times a slab. A few tokens meet the weights as they are decoded. For more,
// a span of weights is decoded once, into the first cache, and all types share the products.
#pragma once

#include "simd_codes.hpp"

namespace intel_spec {
namespace {

// Without VNNI, products of bytes are summed in pairs as int16, which only small weights allow.
enum class Sums { kFused, kShortForPart, kShortForStep, kSigned };

template <class Simd>
constexpr Sums sums_for(const Coding& coding) {
  const int steps = INT16_MAX / (2 * 127 * coding.largest_byte());
  if (Simd::kFusesDots) return Sums::kFused;
  if (steps >= static_cast<int>(coding.parts.inputs / 4)) return Sums::kShortForPart;
  return steps ? Sums::kShortForStep : Sums::kSigned;
}

// All that the products need to know of a type.
template <size_t PartInputs, bool HasOffsets, Sums How>
struct Shape {
  static constexpr size_t kParts = kMinBlock / PartInputs, kSteps = PartInputs / 4;
  static constexpr bool kHasOffsets = HasOffsets;
  static constexpr Sums kSums = How;
};

template <class Simd, size_t Type>
using ShapeOf = Shape<kCodings[Type].parts.inputs, kCodings[Type].parts.has_offsets,
                      sums_for<Simd>(kCodings[Type])>;

template <class Simd, size_t Type>
using GroupOf = CodedGroup<Simd, Type, ShapeOf<Simd, Type>::kSums == Sums::kSigned>;

template <class Simd, Sums How>
INTEL_SPEC_INLINE auto add_step(typename Simd::Ints sums, typename Simd::Ints weights,
                                int32_t inputs) {
  if constexpr (How == Sums::kSigned) return Simd::dot_signed_bytes(sums, weights, inputs);
  if constexpr (How == Sums::kShortForStep) return Simd::dot_bytes_widely(sums, weights, inputs);
  return Simd::dot_bytes(sums, weights, inputs);
}

// Adds one block's products to totals[token * panels + panel].
template <class Simd, class Shape, class Source, size_t Panels, size_t Cells>
INTEL_SPEC_INLINE void add_block(const Source (&sources)[Panels], size_t block,
                                 const CodedInputs* inputs,
                                 typename Simd::Floats (&totals)[Cells]) {
  constexpr Sums kSums = Shape::kSums;
  constexpr bool kStartsFirst = kSums == Sums::kFused || kSums == Sums::kShortForStep;
  typename Simd::Ints sums[Cells];
  unrolled<kBlockSteps>([&](auto step) {
    constexpr size_t kPart = step / Shape::kSteps;
    typename Simd::Ints weights[Panels];
    INTEL_SPEC_UNROLLED
    for (size_t at = 0; at < Panels; ++at) weights[at] = sources[at].template weights<step>(block);
    INTEL_SPEC_UNROLLED
    for (size_t i = 0; i < Cells; ++i) {
      const CodedInputs& own = inputs[i / Panels];
      if constexpr (step % Shape::kSteps == 0)
        sums[i] = Simd::splat_int(kStartsFirst ? own.starts[kPart] : 0);
      sums[i] =
          add_step<Simd, kSums>(sums[i], weights[i % Panels], load_int32(own.values + 4 * step));
      if constexpr ((step + 1) % Shape::kSteps == 0) {
        const Source& source = sources[i % Panels];
        const size_t place = block * Shape::kParts + kPart;
        if constexpr (kSums == Sums::kShortForPart)
          sums[i] = Simd::add(Simd::byte_dots(sums[i]), Simd::splat_int(own.starts[kPart]));
        const auto scale = Simd::multiply(source.scale(place), Simd::splat(own.scale));
        totals[i] = Simd::fma(Simd::to_floats(sums[i]), scale, totals[i]);
        if constexpr (Shape::kHasOffsets)
          totals[i] =
              Simd::less_product(source.offset(place), Simd::splat(own.sums[kPart]), totals[i]);
      }
    }
  });
}

// Neighbouring panels, which are read side by side.
struct CodedPanels {
  const uint8_t* first;
  size_t stride, bytes;
  const uint16_t* grid;

  // Fetches what a block that lies this far ahead of `at` will read.
  template <size_t Panels, size_t Bytes>
  INTEL_SPEC_INLINE void prefetch_after(size_t at) const {
    constexpr size_t kAhead = 4096;
    // Past its panel's end, a stream's prefetches skip to its panel of the next band.
    const uint8_t* place = first + at + kAhead + (at + kAhead < bytes ? 0 : (Panels - 1) * stride);
    // No lambda, since GCC drops the call of one that only prefetches.
    for (size_t panel = 0; panel < Panels; ++panel)
      for (size_t line = 0; line < Bytes; line += kLineBytes)
        prefetch(place + panel * stride + line);
  }
};

// Calls body(groups, block) for each block of the groups from byte `begin` of a panel up to `end`.
template <class Simd, size_t Type, size_t Panels, class Body>
INTEL_SPEC_INLINE void walk_blocks(const CodedPanels& panels, size_t begin, size_t end,
                                   const Body& body) {
  constexpr size_t kBytes = kCodings[Type].group_bytes();
  constexpr size_t kBlocks = kCodings[Type].group / kMinBlock;
  for (size_t at = begin; at < end; at += kBytes) {
    GroupOf<Simd, Type> groups[Panels];
    INTEL_SPEC_UNROLLED
    for (size_t index = 0; index < Panels; ++index) {
      const uint8_t* panel = panels.first + index * panels.stride;
      groups[index].open(panel, panel + at, panels.grid);
    }
    INTEL_SPEC_ROLLED
    for (size_t block = 0; block < kBlocks; ++block) {
      panels.prefetch_after<Panels, kBytes / kBlocks>(at + block * (kBytes / kBlocks));
      body(groups, block);
    }
  }
}

// Multiplies one panel by Tokens tokens, from the `first` on. Panels follow each other, so a thread
// reads one stream, which memory serves faster than two.
template <class Simd, size_t Type, size_t Tokens>
INTEL_SPEC_FLATTEN void multiply_as_decoded(const CodedPanels panel, const Activations slab,
                                            size_t first, PanelResult& result) {
  const CodedInputs* inputs = reinterpret_cast<const CodedInputs*>(slab.values) + first;
  typename Simd::Floats totals[Tokens];
  INTEL_SPEC_UNROLLED
  for (size_t i = 0; i < Tokens; ++i) totals[i] = Simd::splat(0);
  walk_blocks<Simd, Type, 1>(panel, kCodings[Type].groups_at(), panel.bytes,
                             [&](const auto& groups, size_t block) {
                               add_block<Simd, ShapeOf<Simd, Type>>(groups, block, inputs, totals);
                               inputs += slab.tokens;
                             });
  INTEL_SPEC_UNROLLED
  for (size_t i = 0; i < Tokens; ++i) Simd::store(result[first + i], totals[i]);
}

// Decodes the span that begins at this input.
template <class Simd, size_t Type>
INTEL_SPEC_FLATTEN void decode_spans(const CodedPanels panels, size_t input, Span* spans) {
  using Shape = ShapeOf<Simd, Type>;
  constexpr Coding kCoding = kCodings[Type];
  constexpr size_t kBytes = kMostGroup / kCoding.group * kCoding.group_bytes();
  constexpr size_t kPanels = Simd::kTilePanels;
  const size_t begin = kCoding.groups_at() + input / kMostGroup * kBytes;
  size_t done = 0;
  const auto store = [&](const auto& groups, size_t block) {
    INTEL_SPEC_UNROLLED
    for (size_t panel = 0; panel < kPanels; ++panel) {
      Span& span = spans[panel];
      unrolled<kBlockSteps>([&](auto step) {
        Simd::store_ints(span.bytes[done][step], groups[panel].template weights<step>(block));
      });
      for (size_t part = 0; part < Shape::kParts; ++part) {
        const size_t from = block * Shape::kParts + part, to = done * Shape::kParts + part;
        Simd::store(span.scales[to], groups[panel].scale(from));
        if constexpr (Shape::kHasOffsets) Simd::store(span.offsets[to], groups[panel].offset(from));
      }
    }
    ++done;
  };
  walk_blocks<Simd, Type, kPanels>(panels, begin, smaller(begin + kBytes, panels.bytes), store);
  for (size_t panel = 0; panel < kPanels; ++panel) {
    spans[panel].blocks = done;
    spans[panel].is_signed = Shape::kSums == Sums::kSigned;
  }
}

// Reads a span as a CodedGroup is read.
template <class Simd>
struct SpanReader {
  const Span* span;

  template <size_t Step>
  auto weights(size_t block) const {
    return Simd::load_ints(span->bytes[block][Step]);
  }
  auto scale(size_t part) const { return Simd::load(span->scales[part]); }
  auto offset(size_t part) const { return Simd::load(span->offsets[part]); }
};

template <class Simd, class Shape, size_t Tokens>
INTEL_SPEC_FLATTEN void add_tile(const Span* spans, const CodedInputs* inputs, size_t first,
                                 size_t tokens, PanelResult* results) {
  constexpr size_t kPanels = Simd::kTilePanels, kCells = Tokens * kPanels;
  SpanReader<Simd> readers[kPanels];
  for (size_t panel = 0; panel < kPanels; ++panel) readers[panel].span = spans + panel;
  const auto result = [&](size_t i) { return results[i % kPanels][first + i / kPanels]; };
  typename Simd::Floats totals[kCells];
  INTEL_SPEC_UNROLLED
  for (size_t i = 0; i < kCells; ++i) totals[i] = Simd::load(result(i));
  INTEL_SPEC_ROLLED
  for (size_t block = 0; block < spans->blocks; ++block)
    add_block<Simd, Shape>(readers, block, inputs + block * tokens + first, totals);
  INTEL_SPEC_UNROLLED
  for (size_t i = 0; i < kCells; ++i) Simd::store(result(i), totals[i]);
}

// The slab's blocks from this input on.
inline const CodedInputs* inputs_from(const Activations& slab, size_t input) {
  return reinterpret_cast<const CodedInputs*>(slab.values) + input / kMinBlock * slab.tokens;
}

// Calls body(Size<place in kCodings>).
template <class Body>
inline void with_coding(const WeightFormat& format, const Body& body) {
  with_constant<std::size(kCodings)>(static_cast<size_t>(format.type.coding - kCodings) + 1,
                                     [&](auto number) { body(Size<number - 1>{}); });
}

// A lone panel stands in for its missing neighbour.
inline CodedPanels panels_from(const WeightFormat& format, const uint8_t* panels, size_t count,
                               size_t first) {
  const size_t bytes = format.panel_bytes();
  return {panels + first * bytes, count == 1 ? 0 : bytes, bytes, format.grid};
}

template <class Simd, size_t Type>
void multiply_through_spans(const CodedPanels& panels, size_t inputs, const Activations& slab,
                            PanelResult* results) {
  // Half the accumulators hold integers, and half floats.
  constexpr size_t kTile = Simd::kAccumulators / 2 / Simd::kTilePanels;
  for (size_t panel = 0; panel < Simd::kTilePanels; ++panel)
    memset(results[panel], 0, slab.tokens * sizeof results[panel][0]);
  Span spans[Simd::kTilePanels];
  for (size_t input = 0; input < inputs; input += kMostGroup) {
    decode_spans<Simd, Type>(panels, input, spans);
    for_tiles<kTile>(slab.tokens, kTile, [&](size_t first, auto tokens) {
      add_tile<Simd, ShapeOf<Simd, Type>, tokens>(spans, inputs_from(slab, input), first,
                                                  slab.tokens, results);
    });
  }
}

template <class Simd>
void multiply_coded(const WeightFormat& format, const uint8_t* panels, size_t count,
                    const Activations& slab, PanelResult* results) {
  // Where a product takes several instructions, fewer tokens are enough to share the decoding.
  constexpr size_t kTile = smaller<size_t>(Simd::kAccumulators / 2, Simd::kFusesDots ? 8 : 4);
  // Decoding planes twice costs less than storing them. Expanding codes twice does not.
  const size_t tiles = ceil_div(slab.tokens, kTile);
  const bool is_short = tiles <= (format.type.coding->codes == Codes::kPlain ? 2 : 1);
  with_coding(format, [&](auto type) {
    constexpr size_t kType = type;
    for (size_t panel = 0; panel < count; panel += is_short ? 1 : Simd::kTilePanels) {
      const CodedPanels own = panels_from(format, panels, count, panel);
      if (is_short)
        for_tiles<kTile>(slab.tokens, ceil_div(slab.tokens, tiles), [&](size_t first, auto tokens) {
          multiply_as_decoded<Simd, kType, tokens>(own, slab, first, results[panel]);
        });
      else
        multiply_through_spans<Simd, kType>(own, format.inputs, slab, results + panel);
    }
  });
}

template <class Simd>
void decode(const WeightFormat& format, const uint8_t* panels, size_t count, size_t input,
            Span* spans) {
  with_coding(format, [&](auto type) {
    for (size_t panel = 0; panel < count; panel += Simd::kTilePanels)
      decode_spans<Simd, type>(panels_from(format, panels, count, panel), input, spans + panel);
  });
}

}  // namespace
}  // namespace intel_spec
