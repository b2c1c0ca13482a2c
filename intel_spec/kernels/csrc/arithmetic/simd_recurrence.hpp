// The gated delta rule, with a lane for each column of a strip.
#pragma once

#include "simd.hpp"

namespace intel_spec {
namespace {

template <class Simd>
INTEL_SPEC_FLATTEN void advance(const DeltaStep& given, const float* before, float* after,
                                float* outputs) {
  constexpr size_t kVectors = kStripColumns / kLanes;
  const DeltaStep step = given;
  const auto decay = Simd::splat(step.decay);
  typename Simd::Floats sums[kVectors], changes[kVectors];
  unrolled<kVectors>([&](auto v) { sums[v] = Simd::splat(0); });
  for (size_t d = 0; step.corrects && d < step.key_size; ++d)
    unrolled<kVectors>([&](auto v) {
      const auto held = Simd::load(before + d * kStripColumns + v * kLanes);
      sums[v] = Simd::fma(held, Simd::splat(step.key[d]), sums[v]);
    });
  unrolled<kVectors>([&](auto v) {
    const auto missing = Simd::less_product(sums[v], decay, Simd::load(step.values + v * kLanes));
    changes[v] = Simd::multiply(missing, Simd::splat(step.strength));
    sums[v] = Simd::splat(0);
  });
  for (size_t d = 0; d < step.key_size; ++d) {
    const auto key = Simd::splat(step.key[d]), query = Simd::splat(step.query[d]);
    unrolled<kVectors>([&](auto v) {
      const size_t at = d * kStripColumns + v * kLanes;
      const auto held = Simd::fma(changes[v], key, Simd::multiply(Simd::load(before + at), decay));
      Simd::store(after + at, held);
      sums[v] = Simd::fma(held, query, sums[v]);
    });
  }
  unrolled<kVectors>([&](auto v) { Simd::store(outputs + v * kLanes, sums[v]); });
}

}  // namespace
}  // namespace intel_spec
