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

// A pair is a token and one of its experts. `sharers` neighbouring pairs read each row of inputs.
struct Routing {
  const int32_t* experts;  // [pair]
  size_t pairs, sharers;
};

// Likewise for stacks of matrices and biases of one size, one for each expert, with a row of
// outputs for each pair. The pairs of an expert meet it together, so that it is read once. Each
// matrix starts a new cache line.
void multiply_experts(const Kernels& kernels, const float* input, const Routing& routing,
                      const Product* products, size_t count);

// The output holds estimates. This puts the product itself in place of each token's `count`
// largest, and of their neighbours.
void refine(const Kernels& kernels, const float* input, size_t tokens, const Product& product,
            size_t count);

}  // namespace intel_spec
