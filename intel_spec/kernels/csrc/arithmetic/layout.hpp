// How weights, activations and the attention cache lie in memory.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>

#include "codings.hpp"

namespace intel_spec {

using Half = uint16_t;  // the bits of an IEEE binary16

constexpr size_t ceil_div(size_t value, size_t step) { return (value + step - 1) / step; }
constexpr size_t round_up(size_t value, size_t step) { return ceil_div(value, step) * step; }

// A matrix is a run of panels, each of 16 output rows, one row to a lane. A panel is a run of
// groups, so that a product reads memory as one forward stream. There are three families of types.
//
// A group of integers is 16 scales (f16) | 16 zero points (u8) | unsigned weights:
//
//   8 bits: [inputs / 4][16 rows][2]  words, of which j has input j low and input j + 2 high
//   4 bits: [inputs / 8][16 rows][4]  bytes, of which j has input j low and input j + 4 high
//
// In a type with offsets, it begins with 16 scales and 16 offsets, all f32, and its weights stand
// for weight * scale - offset.
//
// A group of floats is 16 scales (f32) | [input][16 rows]. codings.hpp has the coded types.
enum class Family { kIntegers, kFloats, kCoded };

constexpr size_t kZeroPointsOffset = kLanes * sizeof(Half);

enum class Float { kF32, kF16, kBf16, kFp8 };  // an E4M3 stands for kFp8Share of its value
constexpr size_t kFloatKinds = 4;
constexpr size_t bits_of(Float kind) {
  return kind == Float::kF32 ? 32 : kind == Float::kFp8 ? 8 : 16;
}

struct WeightType {
  const char* name;  // by which kernels/weight_types.py finds it
  Family family;
  size_t bits;
  bool has_offsets = false;  // of integers
  Float floats = Float::kF32;
  const Coding* coding = nullptr;
};

constexpr WeightType float_type(const char* name, Float kind) {
  return {name, Family::kFloats, bits_of(kind), false, kind};
}

constexpr WeightType kInt8{"INT8", Family::kIntegers, 8};
constexpr WeightType kInt4{"INT4", Family::kIntegers, 4};
constexpr WeightType kUncodedTypes[] = {
    kInt8,
    kInt4,
    {"OFFSET_INT8", Family::kIntegers, 8, true},
    {"OFFSET_INT4", Family::kIntegers, 4, true},
    float_type("F32", Float::kF32),
    float_type("F16", Float::kF16),
    float_type("BF16", Float::kBf16),
    float_type("FP8", Float::kFp8),
};

// A type's number is its place there, and the codings follow.
constexpr bool is_weight_type(size_t number) {
  return number < std::size(kUncodedTypes) + std::size(kCodings);
}
constexpr WeightType weight_type(size_t number) {
  if (number < std::size(kUncodedTypes)) return kUncodedTypes[number];
  const Coding& coding = kCodings[number - std::size(kUncodedTypes)];
  return {coding.name, Family::kCoded, coding.bits, false, Float::kF32, &coding};
}

// Which of a row's four bytes in a line holds an 8-bit weight.
constexpr size_t place_in_quad(size_t input) { return input % 2 * 2 + input / 2 % 2; }

// A few activations are far larger than the rest. A block's scale lets them exceed a byte, in this
// many of its quads of four inputs, which leaves the rest of them eight useful bits.
constexpr size_t outlier_quads(size_t block) { return block / 32; }

struct WeightFormat {
  WeightType type;
  size_t inputs;  // the length of a row
  size_t group;   // inputs that share a weight scale: a multiple of 32, and the last is padded
  bool has_byte_inputs = false;    // 8-bit integers then meet words that mostly fit a byte
  const uint16_t* grid = nullptr;  // of a coding that has one

  constexpr bool holds_integers(size_t bits) const {
    return type.family == Family::kIntegers && type.bits == bits;
  }
  // Inputs that share an activation scale. Bytes with no outliers need short blocks to stay
  // accurate, and 128 products of words fit an int32.
  constexpr size_t block() const {
    if (!holds_integers(8)) return kMinBlock;
    return group % 128 == 0 ? 128 : group % 64 == 0 ? 64 : kMinBlock;
  }
  constexpr size_t groups() const { return ceil_div(inputs, group); }
  constexpr size_t blocks() const { return groups() * group / block(); }
  constexpr size_t header_bytes() const {
    if (type.family == Family::kFloats) return kLanes * sizeof(float);
    return type.has_offsets ? 2 * kLanes * sizeof(float) : kZeroPointsOffset + kLanes;
  }
  constexpr size_t group_bytes() const {
    return type.coding ? type.coding->group_bytes()
                       : header_bytes() + field_bytes(group, type.bits);
  }
  constexpr size_t panel_bytes() const {
    return (type.coding ? type.coding->groups_at() : 0) + groups() * group_bytes();
  }
  // Of one token's block.
  constexpr size_t activation_bytes() const {
    switch (type.family) {
      case Family::kFloats:
        return kMinBlock * sizeof(float);
      case Family::kCoded:
        return sizeof(CodedInputs);
      case Family::kIntegers:
        break;
    }
    return block() * type.bits / 4;
  }
  // Whether a slab that was written for the other serves this too.
  constexpr bool shares_inputs(const WeightFormat& other) const {
    return type.family == other.type.family && type.bits == other.type.bits &&
           type.coding == other.type.coding && group == other.group &&
           has_byte_inputs == other.has_byte_inputs;
  }

  // The byte, from the start of a group's integers, that holds a row's input.
  constexpr size_t weight_offset(size_t row, size_t input) const {
    if (type.bits == 8) return (input / 4 * kLanes + row) * 4 + place_in_quad(input);
    return (input / 8 * kLanes + row) * 4 + input % 4;
  }
  static constexpr unsigned nibble_shift(size_t input) { return input % 8 < 4 ? 0 : 4; }
};

// The most tokens and the most panels that meet at once.
constexpr size_t kSlabTokens = 48;
constexpr size_t kBandPanels = 2;

// Room that follows a slab's values, since AMX loads tokens sixteen at a time.
constexpr size_t kSlackTokens = 15;

using PanelResult = float[kSlabTokens][kLanes];

// A slab of tokens. Floats meet floats, coded types meet CodedInputs, and only integers need more.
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
constexpr size_t kMaxQueries = 36;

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
  float* scratch;             // of scratch_floats()
  float totals[kMaxQueries];  // of each one's softmax weights

  constexpr size_t padded_begin() const { return begin / kPageTokens * kPageTokens; }
  constexpr size_t padded_end() const { return round_up(end, kPageTokens); }
  // An odd number of lines, so that the rows fall into different sets of a cache.
  constexpr size_t row_floats() const { return padded_end() + kLanes; }
  constexpr size_t scratch_floats() const {
    return count * (2 * cache.value_stride() + row_floats());
  }
  // The queries' vectors, as [element][query].
  constexpr float* vectors() const { return scratch; }
  // A query's weighted values so far.
  constexpr float* sums(size_t query) const {
    return scratch + (count + query) * cache.value_stride();
  }
  // A query's scores, from token 0 on.
  constexpr float* row(size_t query) const { return sums(count) + query * row_floats(); }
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
  bool corrects;  // what the state recalls for the key, or else only adds to it
};

}  // namespace intel_spec
