// A quick comparison with the reference, for kernels that a user's CPU may be the first to run.
#include <cstring>
#include <random>
#include <vector>

#include "kernels.hpp"

namespace intel_spec {
namespace {

constexpr size_t kInputs = 256, kTokens = 21;

// Arbitrary panels. No byte has the top bit of an f16's exponent, so all factors are finite.
std::vector<uint8_t> sample_panels(const WeightFormat& format, std::minstd_rand& random) {
  std::vector<uint8_t> panels(kBandPanels * format.panel_bytes());
  for (uint8_t& byte : panels) byte = static_cast<uint8_t>(random() >> 8 & 0xbf);
  return panels;
}

// The same arbitrary product each time.
void multiply_sample(const Kernels& kernels, const WeightFormat& format, size_t tokens,
                     PanelResult* results) {
  std::minstd_rand random;
  const std::vector<uint8_t> panels = sample_panels(format, random);
  std::vector<int16_t> values((tokens + kSlackTokens) * format.inputs);
  std::vector<float> inputs(format.inputs), floats(2 * tokens * format.blocks());
  const Activations slab{tokens, reinterpret_cast<uint8_t*>(values.data()), floats.data(),
                         floats.data() + floats.size() / 2};
  for (size_t token = 0; token < tokens; ++token) {
    for (float& input : inputs) input = static_cast<float>(random() % 2001) - 1000;
    kernels.quantize(format, inputs.data(), slab, token);
  }
  kernels.multiply(format, panels.data(), kBandPanels, slab, results);
}

}  // namespace

bool multiplies_alike(const Kernels& one, const Kernels& other, const WeightFormat& format,
                      size_t tokens) {
  PanelResult results[2][kBandPanels] = {};
  multiply_sample(one, format, tokens, results[0]);
  multiply_sample(other, format, tokens, results[1]);
  return !std::memcmp(results[0], results[1], sizeof results[0]);
}

bool multiplies_as_the_reference(const Kernels& kernels) {
  std::vector<WeightFormat> formats = {{kInt4, kInputs, 64},
                                       {kInt8, kInputs, 32},
                                       {kInt8, kInputs, 64},
                                       {kInt8, kInputs, 256},
                                       {kInt8, kInputs, 256, true}};
  for (size_t number = 0; is_weight_type(number); ++number)
    if (const Coding* coding = weight_type(number).coding; coding && coding->parts.bits == 6)
      formats.push_back({weight_type(number), kInputs, coding->group});  // Q3_K, Q4_K and Q5_K
  for (const WeightFormat& format : formats)
    if (!multiplies_alike(kernels, kReference, format, kTokens)) return false;
  return true;
}

}  // namespace intel_spec
