// Matrix products, shared out among threads.
#pragma once

#include "../arithmetic/kernels.hpp"

namespace intel_spec {

// output = matrix * input + bias + residual, for each token. The last two may be null.
struct Product {
  WeightFormat format;
  size_t rows;
  const uint8_t* panels;
  float* output = nullptr;  // [token][rows]
  const float* bias = nullptr;
  const float* residual = nullptr;  // [token][rows]; it may be the output

  size_t panel_count() const { return ceil_div(rows, kLanes); }
  size_t band_count() const { return ceil_div(panel_count(), kBandPanels); }
  size_t bytes() const { return panel_count() * format.panel_bytes(); }
};

// Products of one input, [token][inputs]. Neighbours of one format share its quantization.
void multiply(const Kernels& kernels, const float* input, size_t tokens, const Product* products,
              size_t count);

// The output holds estimates. This puts the product itself in place of each token's `count`
// largest, and of their neighbours.
void refine(const Kernels& kernels, const float* input, size_t tokens, const Product& product,
            size_t count);

}  // namespace intel_spec
