// How weights, activations and the attention cache lie in memory.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>

namespace intel_spec {

using std::size_t;
using Half = uint16_t;  // the bits of an IEEE binary16

constexpr size_t ceil_div(size_t value, size_t step) { return (value + step - 1) / step; }
constexpr size_t round_up(size_t value, size_t step) { return ceil_div(value, step) * step; }

constexpr size_t kLineBytes = 64;

// Every instruction set computes on vectors of this many lanes.
constexpr size_t kLanes = 16;

// A matrix is a run of panels, each of 16 output rows, one row to a lane. A panel is a run of
// groups, so that a product reads memory as one forward stream. A group is:
//
//   16 scales (f16) | 16 zero points (i8) | weights
//
//   8 bits: [inputs / 2][16 rows][2]  signed bytes
//   4 bits: [inputs / 8][16 rows][4]  unsigned; byte j has input j low and input j + 4 high
//
// In a type with offsets, a group begins with 16 scales and 16 offsets, all f32. Its weights stand
// for weight * scale - offset, as the K-quants of GGUF do.
constexpr size_t kZeroPointsOffset = kLanes * sizeof(Half);
constexpr size_t kMinBlock = 32;
constexpr size_t kHalfBlock = 16;  // for groups of that many 8-bit weights
// Twice each value, plus a zero point of 12.
alignas(16) constexpr uint8_t kFp4Weights[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                 12, 11, 10, 9,  8,  6,  4,  0};

// What a weight's bits stand for: themselves, or their entry in kFp4Weights.
enum class Coding { kInteger, kFp4 };

struct WeightType {
  const char* name;  // by which kernels/weight_types.py finds it
  size_t bits;
  Coding coding;
  bool has_offsets;
};

constexpr WeightType kInt8{"INT8", 8, Coding::kInteger, false};
constexpr WeightType kInt4{"INT4", 4, Coding::kInteger, false};
// A type's code is its place here.
constexpr WeightType kWeightTypes[] = {
    kInt8,
    kInt4,
    {"OFFSET_INT8", 8, Coding::kInteger, true},
    {"OFFSET_INT4", 4, Coding::kInteger, true},
    {"MXFP4", 4, Coding::kFp4, false},
};
constexpr bool is_weight_type(size_t code) { return code < std::size(kWeightTypes); }

struct WeightFormat {
  WeightType type;
  size_t inputs;  // the length of a row
  size_t group;   // inputs that share a weight scale: a multiple of 32, and the last is padded
  bool has_byte_inputs = false;  // 8-bit weights then meet activations that are rounded to 8 bits

  // Inputs that share an activation scale. 4-bit weights meet 8-bit activations, which need short
  // blocks to stay accurate. 8-bit weights meet 16-bit ones, and 128 such products fit an int32.
  constexpr size_t block() const {
    if (group == kHalfBlock) return kHalfBlock;
    if (type.bits == 4 || has_byte_inputs) return kMinBlock;
    return group % 128 == 0 ? 128 : group % 64 == 0 ? 64 : kMinBlock;
  }
  constexpr float largest_input() const { return type.bits == 4 || has_byte_inputs ? 127 : 32767; }
  constexpr size_t groups() const { return ceil_div(inputs, group); }
  constexpr size_t blocks() const { return groups() * group / block(); }
  constexpr size_t block_bytes() const { return kLanes * block() * type.bits / 8; }
  constexpr size_t header_bytes() const {
    return type.has_offsets ? 2 * kLanes * sizeof(float) : kZeroPointsOffset + kLanes;
  }
  constexpr size_t group_bytes() const { return header_bytes() + kLanes * group * type.bits / 8; }
  constexpr size_t panel_bytes() const { return groups() * group_bytes(); }
  constexpr size_t activation_bytes() const { return block() * type.bits / 4; }

  // The byte, from the start of a group's weights, that holds a row's input.
  constexpr size_t weight_offset(size_t row, size_t input) const {
    if (type.bits == 8) return (input / 2 * kLanes + row) * 2 + input % 2;
    return (input / 8 * kLanes + row) * 4 + input % 4;
  }
  static constexpr unsigned nibble_shift(size_t input) { return input % 8 < 4 ? 0 : 4; }
  // An input's weight, from the byte that holds it.
  constexpr int weight(uint8_t byte, size_t input) const {
    if (type.bits == 8) return static_cast<int8_t>(byte);
    const int nibble = byte >> nibble_shift(input) & 15;
    switch (type.coding) {
      case Coding::kFp4:
        return kFp4Weights[nibble];
      case Coding::kInteger:
        break;
    }
    return nibble;
  }
};

// The most tokens and the most panels that meet at once.
constexpr size_t kSlabTokens = 48;
constexpr size_t kBandPanels = 2;

// Room that follows a slab's values, since AMX loads tokens sixteen at a time.
constexpr size_t kSlackTokens = 15;

using PanelResult = float[kSlabTokens][kLanes];

// A slab of quantized tokens.
struct Activations {
  size_t tokens;
  uint8_t* values;  // [block][token][input], int8 for 4-bit weights and int16 for 8-bit ones
  float* scales;    // [block][token]
  float* sums;      // [group][token], the dequantized sum that a zero point multiplies
};

constexpr size_t kPageTokens = 32;

// One key-value head of one sequence. Keys are transposed, so that a lane is a token. An element is
// an f16, or with `scales` an int8 that stands for itself times the scale of its key or value.
struct HeadCache {
  void* keys;            // [page][kv head][head_size][32 tokens]
  void* values;          // [page][kv head][32 tokens][head_size, padded to 16]
  float* scales;         // [page][kv head][of keys, of values][32 tokens], or null
  const int32_t* pages;  // the sequence's page table
  size_t kv_heads;
  size_t head;
  size_t head_size;

  constexpr size_t value_stride() const { return round_up(head_size, kLanes); }
  constexpr size_t page_of(size_t token) const {
    return static_cast<size_t>(pages[token / kPageTokens]) * kv_heads + head;
  }
  // Element d of the key is at [d * kPageTokens].
  template <class Element>
  constexpr Element* key(size_t token) const {
    const size_t page = page_of(token) * head_size * kPageTokens;
    return static_cast<Element*>(keys) + page + token % kPageTokens;
  }
  template <class Element>
  constexpr Element* value(size_t token) const {
    const size_t row = page_of(token) * kPageTokens + token % kPageTokens;
    return static_cast<Element*>(values) + row * value_stride();
  }
  constexpr float* key_scale(size_t token) const {
    return scales + page_of(token) * 2 * kPageTokens + token % kPageTokens;
  }
  constexpr float* value_scale(size_t token) const { return key_scale(token) + kPageTokens; }
};

// The most queries that share one reading of a head's cache.
constexpr size_t kMaxQueries = 12;

// One head of one token, and the cached tokens that it attends to.
struct Query {
  const float* vector;
  float* output;
  size_t begin, end;
  // In a tree, the tokens from tree_start on count only where ancestors[token - tree_start] is set.
  size_t tree_start;
  const uint8_t* ancestors;  // null in a chain
  // Added to each score, by how far back its token lies. The last entry serves for all beyond.
  const float* biases = nullptr;
  size_t bias_count = 0;
  float cap = 0;           // if not 0, the soft limit of its scores, as in Gemma 2
  float sink = -INFINITY;  // one more score, which has no value, as in gpt-oss

  constexpr float bias(size_t token) const {
    const size_t distance = end - 1 - token;
    return biases[distance < bias_count ? distance : bias_count - 1];
  }

  constexpr bool sees(size_t token) const {
    if (token < begin || token >= end) return false;
    return !ancestors || token < tree_start || ancestors[token - tree_start];
  }
};

// Queries that read one head's cache together, and what their attention has come to so far.
struct QueryTile {
  HeadCache cache;
  Query queries[kMaxQueries];
  size_t count;
  size_t begin, end;          // the cached tokens that any of them sees
  float* scores;              // a row for each query, which starts at token 0
  float totals[kMaxQueries];  // of each one's softmax weights

  constexpr size_t padded_begin() const { return begin / kPageTokens * kPageTokens; }
  constexpr size_t padded_end() const { return round_up(end, kPageTokens); }
  constexpr float* row(size_t query) const { return scores + query * padded_end(); }
};

// A delta net's state is a matrix for each head. Its columns never meet, so it is stored and
// advanced in strips of this many, each [key element][column], which fit a core's first cache.
constexpr size_t kStripColumns = 2 * kLanes;

// What one token does to one strip.
struct DeltaStep {
  size_t key_size;
  const float *key, *query;  // normalized
  const float* values;       // [column]
  float decay, strength;
};

}  // namespace intel_spec
