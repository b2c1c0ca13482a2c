// Attention over a paged f16 cache, shared out among threads.
#pragma once

#include <openvino/core/node.hpp>
#include <vector>

#include "../arithmetic/kernels.hpp"

namespace intel_spec {

// The first inputs of an op that attends. All but the parents are as in OpenVINO's paged attention.
enum CacheInput {
  kKeyCache,     // u8 [page, bytes]: the plugin would convert, and so copy, an f16 input
  kValueCache,   // likewise
  kPastLengths,  // i32 [sequence]
  kTokenBegins,  // i32 [sequence + 1]
  kPages,        // i32, the sequences' page tables, one after another
  kPageBegins,   // i32 [sequence + 1]
  kParents,      // i32 [token]: an earlier index among its sequence's new tokens, or -1
  kCacheInputs
};

struct AttentionShape {
  int64_t heads = 0, kv_heads = 0, head_size = 0;
  int64_t window = 0;  // how many tokens a query sees, itself among them; 0 for all
  float scale = 1;
  int64_t layers = 1;  // that share the cache: a page holds the heads of one after another
  // Cross-attention: every query sees all the cached tokens, and nothing is written.
  bool reads_only = false;
  std::vector<float> distance_biases;  // [head][distance], as in T5; for chains only

  void visit(ov::AttributeVisitor& visitor);
  void validate(const ov::Node& node) const;
};

// Writes the new keys and values into the cache, then attends. All are [token][head][head_size].
void attend(const Kernels& kernels, const AttentionShape& shape, size_t layer,
            const ov::Tensor* cache_inputs, const float* queries, const float* keys,
            const float* values, float* output);

}  // namespace intel_spec
