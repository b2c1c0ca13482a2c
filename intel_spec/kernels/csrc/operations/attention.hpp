// Attention over a paged cache, shared out among threads.
#pragma once

#include <vector>

#include "../arithmetic/kernels.hpp"

namespace intel_spec {

// The sequences of a pass. All but the parents are as in OpenVINO's paged attention.
struct Batch {
  size_t sequences, tokens, table_length;
  const int32_t* past_lengths;  // [sequence]
  const int32_t* token_begins;  // [sequence + 1]
  const int32_t* pages;         // [table_length]: the sequences' page tables, one after another
  const int32_t* page_begins;   // [sequence + 1]
  const int32_t* parents;       // [token]: an earlier index among its sequence's new tokens, or -1
  // [sequence][new token][new token]: whether the one sees the other. Where it is null, or a
  // sequence's is, a token sees its ancestors.
  const uint8_t* const* masks = nullptr;
};

// One layer's keys and values, as HeadCache lays them out.
struct LayerCache {
  void* keys;
  void* values;
  float* scales;
  size_t pages;
};

struct AttentionShape {
  int64_t heads = 0, kv_heads = 0, head_size = 0;
  int64_t window = 0;  // how many tokens a query sees, itself among them; 0 for all
  float scale = 1;
  float cap = 0;  // the soft limit of the scores; 0 for none
  // Cross-attention: every query sees the cached tokens alone, and nothing is written.
  bool reads_only = false;
  std::vector<float> distance_biases;  // [head][distance], as in T5; for chains only
  const float* sinks = nullptr;        // [head]
  bool sees_block = false;             // whether a query also sees the later tokens of its pass
};

// Writes the new keys and values into the cache, then attends. All are [token][head][head_size].
// Null keys say that another layer has written them, and null queries that it only writes.
// Pages before the window are never read.
// Throws, before it touches the cache, if the batch points outside it.
void attend(const Kernels& kernels, const AttentionShape& shape, const Batch& batch,
            const LayerCache& cache, const float* queries, const float* keys, const float* values,
            float* output);

}  // namespace intel_spec
