// Gathers an instruction set's kernels.
#pragma once

#include "kernels.hpp"
#include "simd_attention.hpp"
#include "simd_linear.hpp"
#include "simd_recurrence.hpp"

namespace intel_spec {
namespace {

template <class Simd, bool AsBytes>
INTEL_SPEC_FLATTEN size_t multiply_in_registers(size_t rounds) {
  // Numbers come from a volatile and go to it, so that the compiler can skip no product.
  constexpr size_t kLines = 16;
  volatile uint8_t unknown = 1;
  alignas(64) uint8_t lines[kLines][kLineBytes];
  for (auto& line : lines)
    for (uint8_t& byte : line) byte = unknown;
  typename Simd::Ints sums[Simd::kAccumulators], weights[Simd::kTilePanels];
  unrolled<Simd::kTilePanels>([&](auto panel) { weights[panel] = Simd::load_ints(lines[panel]); });
  unrolled<Simd::kAccumulators>([&](auto i) { sums[i] = Simd::no_ints(); });
  for (size_t round = 0; round < rounds; ++round)
    unrolled<Simd::kAccumulators>([&](auto i) {
      const int32_t inputs = load_int32(lines[round % kLines] + i / Simd::kTilePanels * 4);
      sums[i] = AsBytes ? Simd::dot_bytes(sums[i], weights[i % Simd::kTilePanels], inputs)
                        : Simd::dot_words(sums[i], weights[i % Simd::kTilePanels], inputs);
    });
  unrolled<Simd::kAccumulators>([&](auto i) {
    Simd::store_ints(lines[0], sums[i]);
    for (const uint8_t byte : lines[0]) unknown = byte;
  });
  return rounds * Simd::kAccumulators * kLanes * (AsBytes ? 4 : 2);
}

template <class Simd>
size_t multiply_idly(bool as_bytes, size_t rounds) {
  return (as_bytes ? multiply_in_registers<Simd, true>
                   : multiply_in_registers<Simd, false>)(rounds);
}

template <class Simd>
constexpr Kernels kernels_of() {
  return {quantize,      multiply<Simd>,
          decode<Simd>,  remember<to_half>,
          score<Simd>,   weigh<Simd>,
          mix<Simd>,     normalize,
          rotate,        gate,
          sigmoid_gate,  limited_gate,
          add_products,  dot,
          advance<Simd>, gelu,
          cap,           hadamard,
          rank,          multiply_idly<Simd>};
}

}  // namespace
}  // namespace intel_spec
