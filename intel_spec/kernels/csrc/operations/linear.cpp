#include "linear.hpp"

#include <cstring>

#include "parallel.hpp"

namespace intel_spec {
namespace {

// The least work that is worth waking a thread for.
constexpr size_t kGrainBytes = 16 * 1024;
// A long pass is cut so that a slab stays in a core's own cache while it meets a stretch of
// weights, and that stretch stays in the shared cache while it meets every slab. So memory is read
// once.
constexpr size_t kSlabBytes = 400 * 1024, kStretchBytes = 1024 * 1024;
constexpr size_t kSlabStep = 12;     // every instruction set's tiles divide it
constexpr size_t kMostTokens = 384;  // that are quantized at once
// As a type, so that the compiler unrolls what it counts.
constexpr std::integral_constant<size_t, kLanes> kWholePanel;

// Room for some tokens, as slabs. It lasts until this thread asks for the next.
class Slabs {
 public:
  Slabs(const WeightFormat& format, size_t tokens)
      : tokens_(tokens),
        blocks_(format.blocks()),
        groups_(format.groups()),
        token_bytes_(blocks_ * format.activation_bytes()) {
    size_ =
        std::clamp(kSlabBytes / token_bytes_ / kSlabStep * kSlabStep, 2 * kSlabStep, kSlabTokens);
    thread_local std::vector<uint8_t> bytes;
    thread_local std::vector<float> floats;
    bytes_ = at_least(bytes, tokens * token_bytes_ + kSlackTokens * format.activation_bytes());
    floats_ = at_least(floats, tokens * (blocks_ + groups_));
  }

  size_t size() const { return size_; }
  // The slab whose first token is `first`, a multiple of the size.
  Activations at(size_t first) const {
    const size_t tokens = std::min(size_, tokens_ - first);
    float* scales = floats_ + first * (blocks_ + groups_);
    return {tokens, bytes_ + first * token_bytes_, scales, scales + blocks_ * tokens};
  }

 private:
  size_t tokens_, blocks_, groups_, token_bytes_, size_;
  uint8_t* bytes_;
  float* floats_;
};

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

// `first` is the number of the tokens before these.
void multiply_alike(const Kernels& kernels, const float* input, size_t first, size_t tokens,
                    const Product* products, size_t count) {
  const WeightFormat& format = products->format;
  const Slabs slabs(format, tokens);
  for_each_token(tokens, format.inputs, [&](size_t token) {
    const size_t place = token % slabs.size();
    kernels.quantize(format, input + (first + token) * format.inputs, slabs.at(token - place),
                     place);
  });
  size_t bands = 0;
  for (size_t i = 0; i < count; ++i) bands += products[i].band_count();
  const size_t band_bytes = kBandPanels * format.panel_bytes();
  size_t grain = ceil_div(kGrainBytes, band_bytes);
  if (tokens > slabs.size())
    grain = std::max(grain, std::min(kStretchBytes / band_bytes, bands / (8 * thread_count())));
  parallel_ranges(bands, grain, [&](size_t begin, size_t end) {
    for (size_t token = 0; token < tokens; token += slabs.size()) {
      const Product* product = products;
      for (size_t band = begin, before = 0; band < end; ++band) {
        while (band >= before + product->band_count()) before += product++->band_count();
        multiply_band(kernels, slabs.at(token), first + token, *product, band - before);
      }
    }
  });
}

}  // namespace

void multiply(const Kernels& kernels, const float* input, size_t tokens, const Product* products,
              size_t count) {
  for (const Product* end = products + count; products < end;) {
    const Product* unlike = std::find_if(products, end, [&](const Product& other) {
      return other.format.bits != products->format.bits ||
             other.format.group != products->format.group ||
             other.format.has_byte_inputs != products->format.has_byte_inputs;
    });
    for (size_t first = 0; first < tokens; first += kMostTokens)
      multiply_alike(kernels, input, first, std::min(kMostTokens, tokens - first), products,
                     unlike - products);
    products = unlike;
  }
}

void refine(const Kernels& kernels, const float* input, size_t tokens, const Product& product,
            size_t count) {
  parallel_for(tokens, [&](size_t token) {
    const Activations slab = Slabs(product.format, 1).at(0);
    kernels.quantize(product.format, input + token * product.format.inputs, slab, 0);
    std::vector<int32_t> bands(count);
    kernels.rank(product.output + token * product.rows, product.rows, count, bands.data(), nullptr);
    for (int32_t& each : bands) each /= kBandPanels * kLanes;
    std::sort(bands.begin(), bands.end());
    bands.erase(std::unique(bands.begin(), bands.end()), bands.end());
    for (const int32_t band : bands) multiply_band(kernels, slab, token, product, band);
  });
}

}  // namespace intel_spec
