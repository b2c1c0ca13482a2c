// A quick comparison with the reference, for kernels that a user's CPU may be the first to run.
#include <cstring>
#include <random>
#include <vector>

#include "kernels.hpp"

namespace intel_spec {
namespace {

constexpr size_t kInputs = 384, kTokens = 21;

// The same arbitrary product each time.
void multiply_sample(const Kernels& kernels, const WeightFormat& format, PanelResult* results) {
  std::minstd_rand random;
  const size_t groups = kBandPanels * kLanes * format.groups();
  std::vector<uint8_t> weights(kBandPanels * kLanes * kInputs),
      panels(kBandPanels * format.panel_bytes());
  std::vector<int64_t> rows(kBandPanels * kLanes);
  for (uint8_t& weight : weights) weight = static_cast<uint8_t>(random() >> 8);
  for (size_t row = 0; row < rows.size(); ++row) rows[row] = static_cast<int64_t>(row);
  constexpr Half kOne = 0x3c00;
  const std::vector<Half> scales(groups, kOne);
  const std::vector<int16_t> zero_points(groups, 3);
  pack(format, {weights.data(), true, scales.data(), zero_points.data()}, rows.data(), rows.size(),
       panels.data());

  std::vector<int16_t> values((kTokens + kSlackTokens) * kInputs);
  std::vector<float> inputs(kInputs), floats(2 * kTokens * format.blocks());
  const Activations slab{kTokens, reinterpret_cast<uint8_t*>(values.data()), floats.data(),
                         floats.data() + floats.size() / 2};
  for (size_t token = 0; token < kTokens; ++token) {
    for (float& input : inputs) input = static_cast<float>(random() % 2001) - 1000;
    kernels.quantize(format, inputs.data(), slab, token);
  }
  kernels.multiply(format, panels.data(), kBandPanels, slab, results);
}

}  // namespace

bool multiplies_as_the_reference(const Kernels& kernels) {
  for (const auto& [type, group] :
       {std::pair<WeightType, size_t>{kInt4, 64}, {kInt8, 32}, {kInt8, 64}, {kInt8, 384}}) {
    PanelResult due[kBandPanels] = {}, found[kBandPanels] = {};
    multiply_sample(kReference, {type, kInputs, group}, due);
    multiply_sample(kernels, {type, kInputs, group}, found);
    if (std::memcmp(due, found, sizeof due)) return false;
  }
  return true;
}

}  // namespace intel_spec
