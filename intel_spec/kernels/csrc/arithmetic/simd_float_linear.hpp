// Panels of floats times a slab, whose inputs are not rounded.
#pragma once

#include "simd.hpp"

namespace intel_spec {
namespace {

template <class Simd, Float Kind>
INTEL_SPEC_INLINE auto load_weights(const uint8_t* from) {
  if constexpr (Kind == Float::kF32) return Simd::load(reinterpret_cast<const float*>(from));
  if constexpr (Kind == Float::kF16) return Simd::load_halves(reinterpret_cast<const Half*>(from));
  if constexpr (Kind == Float::kBf16) return Simd::load_bfloats(from);
  if constexpr (Kind == Float::kFp8) return Simd::load_fp8(from);
}

// Multiplies by Tokens tokens, from the `first` on. Panels are `stride` bytes apart.
template <class Simd, Float Kind, size_t Tokens>
INTEL_SPEC_FLATTEN void multiply_float_tile(const WeightFormat& format, const uint8_t* weights,
                                            size_t stride, const Activations slab, size_t first,
                                            PanelResult* results) {
  constexpr size_t kPanels = Simd::kTilePanels, kCells = Tokens * kPanels, kAhead = 4096;
  constexpr size_t kInputBytes = kLanes * bits_of(Kind) / 8, kLineInputs = kLineBytes / kInputBytes;
  const auto result = [&](size_t i) { return results[i % kPanels][first + i / kPanels]; };
  for (size_t i = 0; i < kCells; ++i) Simd::store(result(i), Simd::splat(0));
  const float* inputs = reinterpret_cast<const float*>(slab.values) + first * kMinBlock;
  const size_t blocks = format.group / kMinBlock;
  for (const uint8_t* end = weights + format.panel_bytes(); weights < end;) {
    const uint8_t* header = std::exchange(weights, weights + kLineBytes);
    typename Simd::Floats sums[kCells];
    INTEL_SPEC_UNROLLED
    for (size_t i = 0; i < kCells; ++i) sums[i] = Simd::splat(0);
    for (size_t block = 0; block < blocks; ++block, inputs += slab.tokens * kMinBlock) {
      const size_t ahead = kAhead + (weights + kAhead < end ? 0 : (kPanels - 1) * stride);
      INTEL_SPEC_ROLLED
      for (size_t at = 0; at < kMinBlock; at += kLineInputs, weights += kLineBytes) {
        for (size_t panel = 0; panel < kPanels; ++panel) prefetch(weights + panel * stride + ahead);
        INTEL_SPEC_UNROLLED
        for (size_t input = 0; input < kLineInputs; ++input) {
          INTEL_SPEC_UNROLLED
          for (size_t i = 0; i < kCells; ++i) {
            const uint8_t* own = weights + i % kPanels * stride + input * kInputBytes;
            const auto value = Simd::splat(inputs[i / kPanels * kMinBlock + at + input]);
            sums[i] = Simd::fma(load_weights<Simd, Kind>(own), value, sums[i]);
          }
        }
      }
    }
    INTEL_SPEC_UNROLLED
    for (size_t i = 0; i < kCells; ++i) {
      const auto scales = Simd::load(reinterpret_cast<const float*>(header + i % kPanels * stride));
      Simd::store(result(i), Simd::fma(sums[i], scales, Simd::load(result(i))));
    }
  }
}

template <class Simd>
void multiply_floats(const WeightFormat& format, const uint8_t* panels, size_t count,
                     const Activations& slab, PanelResult* results) {
  constexpr size_t kTile = 6;
  const size_t stride = count == 1 ? 0 : format.panel_bytes();
  with_constant<kFloatKinds>(static_cast<size_t>(format.type.floats) + 1, [&](auto number) {
    for (size_t panel = 0; panel < count; panel += Simd::kTilePanels)
      for (size_t first = 0; first < slab.tokens; first += kTile)
        with_constant<kTile>(smaller(slab.tokens - first, kTile), [&](auto tokens) {
          multiply_float_tile<Simd, static_cast<Float>(decltype(number)::value - 1), tokens>(
              format, panels + panel * stride, stride, slab, first, results + panel);
        });
  });
}

}  // namespace
}  // namespace intel_spec
