// Attention to the few groups of earlier tokens that a small indexer rates best, as in Qwen4.
#pragma once

#include "../operations/attention.hpp"

namespace intel_spec {

struct Indexer {
  size_t heads, head_size;
  size_t group;          // tokens, for all of which the key of their last one stands
  size_t chosen;         // groups. A query also sees the tokens after the last whole group
  LayerCache cache;      // with one head
  const float* queries;  // [token][head][head_size]
};

// Both caches must hold the pass's own tokens already. Throws if the batch points outside them.
void attend_by_index(const Kernels& kernels, const AttentionShape& shape, const Batch& batch,
                     const LayerCache& cache, const Indexer& indexer, const float* queries,
                     float* output);

}  // namespace intel_spec
