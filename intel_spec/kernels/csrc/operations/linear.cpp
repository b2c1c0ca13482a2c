#include "linear.hpp"

#include <cstring>

#include "parallel.hpp"

namespace intel_spec {
namespace {

// The least work that is worth waking a thread for.
constexpr size_t kGrainBytes = 16 * 1024;
// As a type, so that the compiler unrolls what it counts.
constexpr std::integral_constant<size_t, kLanes> kWholePanel;

// Room for a slab, which lasts until this thread asks for the next one.
Activations allocate_slab(const WeightFormat& format, size_t tokens) {
  thread_local std::vector<uint8_t> bytes;
  thread_local std::vector<float> floats;
  const size_t blocks = format.blocks() * tokens;
  float* scales = at_least(floats, blocks + format.groups() * tokens);
  return {tokens, at_least(bytes, blocks * format.activation_bytes()), scales, scales + blocks};
}

// Writes `count` rows of one token's result, which is changed on the way.
template <class Count>
void deliver(const Product& product, size_t token, size_t row, Count count,
             float* __restrict result) {
  const size_t at = token * product.rows + row;
  if (product.bias)
    for (size_t i = 0; i < count; ++i) result[i] += product.bias[row + i];
  if (product.residual)
    for (size_t i = 0; i < count; ++i) result[i] += product.residual[at + i];
  std::memcpy(product.output + at, result, count * sizeof(float));
}

void multiply_band(const Kernels& kernels, const Activations& slab, size_t first_token,
                   const Product& product, size_t band) {
  alignas(64) PanelResult results[kBandPanels];
  const size_t first = band * kBandPanels;
  const size_t count = std::min(kBandPanels, product.panel_count() - first);
  kernels.multiply(product.format, product.panels + first * product.format.panel_bytes(), count,
                   slab, results);
  for (size_t token = 0; token < slab.tokens; ++token)
    for (size_t panel = 0, row = first * kLanes; panel < count; ++panel, row += kLanes)
      if (row + kLanes <= product.rows)
        deliver(product, first_token + token, row, kWholePanel, results[panel][token]);
      else
        deliver(product, first_token + token, row, product.rows - row, results[panel][token]);
}

void multiply_slab(const Kernels& kernels, const Activations& slab, size_t first_token,
                   const Product* products, size_t count) {
  size_t bands = 0;
  for (size_t i = 0; i < count; ++i) bands += products[i].band_count();
  const size_t grain = ceil_div(kGrainBytes, kBandPanels * products->format.panel_bytes());
  parallel_ranges(bands, grain, [&](size_t begin, size_t end) {
    const Product* product = products;
    for (size_t band = begin, first = 0; band < end; ++band) {
      while (band >= first + product->band_count()) first += product++->band_count();
      multiply_band(kernels, slab, first_token, *product, band - first);
    }
  });
}

void multiply_alike(const Kernels& kernels, const float* input, size_t tokens,
                    const Product* products, size_t count) {
  const WeightFormat& format = products->format;
  for (size_t first = 0; first < tokens; first += kSlabTokens) {
    const Activations slab = allocate_slab(format, std::min(kSlabTokens, tokens - first));
    for_each_token(slab.tokens, format.inputs, [&](size_t token) {
      kernels.quantize(format, input + (first + token) * format.inputs, slab, token);
    });
    multiply_slab(kernels, slab, first, products, count);
  }
}

}  // namespace

void multiply(const Kernels& kernels, const float* input, size_t tokens, const Product* products,
              size_t count) {
  for (const Product* end = products + count; products < end;) {
    const Product* unlike = std::find_if(products, end, [&](const Product& other) {
      return other.format.bits != products->format.bits ||
             other.format.group != products->format.group;
    });
    multiply_alike(kernels, input, tokens, products, unlike - products);
    products = unlike;
  }
}

}  // namespace intel_spec
