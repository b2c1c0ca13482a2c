// A model as a flat list of operations over numbered buffers. kernels/executor.py mirrors the
// structures, and asks the library for the codes of the operations.
#pragma once

#include <vector>

#include "recurrence.hpp"
#include "team.hpp"

namespace intel_spec {

// Also spells the list out, as kOpCodeNames.
#define INTEL_SPEC_OP_CODES(...)               \
  enum class OpCode : int64_t { __VA_ARGS__ }; \
  constexpr char kOpCodeNames[] = #__VA_ARGS__

// clang-format off
INTEL_SPEC_OP_CODES(
  kEmbed,      // output = each token's row of the matrix
  kAngles,     // output = factor * [cos, cos, sin, sin]((position - size) * weights), by the axes in bias
  kRmsNorm,    // output = each `size` of the input, normalized, * `count` such weights in turn
  kLayerNorm,  // likewise, but centred first, and + bias
  kProduct,    // output = matrix * input + bias + other
  kRotate,     // turns the start of each `size` of the output by the angles in the input
  kAttend,     // output = attention of input, to keys in other and values in third; bias has sinks
  kGate,       // output *= silu(input)
  kGelu,       // output = gelu(output)
  kSquaredRelu,   // output = max(output, 0)^2
  kSharpen,    // output *= 1 + factor * ln(1 + position / size)
  kWeigh,      // output *= weights, of which there are `count`, each for a run of elements
  kMultiply,   // output *= input
  kAdd,        // output += factor * input
  kScale,      // output = factor * input
  kCap,        // output = cap * tanh(output / cap)
  kPick,       // output = those rows of the input for which logits are due
  kRefine,     // output = matrix * input + bias, but only around its `size` largest values
  kInsert,     // output = the embedding that a token brings along, if it does
  kSlice,      // output = each of the input's `count` heads, from its element `size` on
  kReorder,    // output = each `size` of the input, at the places in weights, * bias
  kHadamard,   // transforms each `size` of the output
  kSigmoidGate,   // output *= sigmoid(input), each element of which serves a run
  kLimitedGate,   // output = (output + 1) * input * sigmoid(factor * input), within the cap
  kConvolve,      // output = each channel's last `size` inputs * weights + bias
  kRecur,         // output = a delta net's, of input, times in other and strengths in third
  kScan,          // output = Mamba-2's, of input and times in other
  kRoute,         // output = the input's `size` best experts, then their shares * weights
  kRouteBySigmoid,  // likewise, by sigmoid(input) + bias, with the sigmoids as shares
  kCount,         // output = 0, 1, 2 and so on, as a route to every matrix of a stack
  kExperts,       // output = the matrix of each expert in third * input + bias
  kCombine,       // output = the experts' results in the input, summed by their shares in third
  kJoin,          // output = input, and then other, in each of `count` heads
  kEmbedNgrams,   // output = the stack's rows that each token names, from its column `state` on
  kAgree,         // output = the signed root of input . other / sqrt(size), for each `size` of them
  kAttendByIndex,  // as kAttend, to the `count` groups of `size` that the queries in other choose
  kRemember       // puts the keys in output and the values in input into the cache
);
// clang-format on

// What a query sees of its own pass: the tokens up to itself, all of them, or none.
enum class Mask : int64_t { kPast, kBlock, kCache };

constexpr int64_t kNone = -1;
constexpr int64_t kBorrowed = int64_t{1} << 48;  // is added to an offset into the borrowed blob
constexpr size_t kAxes = 3;  // of a position: time, height and width, which in text are equal

// Floats, [row][width]. It has a row for each token of the pass, or for each picked one.
struct Buffer {
  int64_t width;
  int64_t is_picked;
};

struct Operation {
  OpCode kind;
  int64_t output, input, other, third;  // buffers
  int64_t weights, bias;                // offsets into the blob: of panels or of floats
  int64_t type, group, rows, grid;      // of a matrix; the last is an offset
  int64_t has_byte_inputs;              // of a product
  int64_t size;                         // of a head, or of what a norm covers
  int64_t cache, window;                // of attention
  Mask mask;
  int64_t count;          // of experts, heads, or a recurrent layer's key heads
  int64_t normalizes;     // whether a route's shares sum to 1
  int64_t state, replay;  // a recurrent layer's offsets
  float factor, cap;
};

// What a layer's cache must hold for each token, and which of a pass's page tables finds it.
struct CacheShape {
  int64_t kv_heads, head_size, table;
};

struct Pass {
  Batch batch;  // its pages are [table][table_length]
  size_t tables;
  const int32_t* token_ids;  // [token]
  const int32_t* positions;  // [token][axis]
  size_t ngram_columns;
  const int32_t* ngram_rows;  // [token][column], counted through a stack
  size_t picked_count;
  const int32_t* picked;           // the tokens for which logits are due
  size_t embedding_floats;         // 0 if no token brings one
  const float* const* embeddings;  // [token], or null for a token that brings none
  Histories histories;
  const LayerCache* caches;  // one for each of the program's shapes
  float* const* results;     // [buffer]: the caller's memory for it, or null
  size_t threads;
  const Seat* seats;  // [thread], or null
};

struct Blob {
  const uint8_t* data;
  size_t bytes;
};

class Program {
 public:
  // Throws unless every operation stays within its buffers and the blobs, which must outlive it.
  // The borrowed one is that of a drafting head's target.
  Program(const Kernels& kernels, std::vector<Operation> operations, std::vector<Buffer> buffers,
          std::vector<CacheShape> caches, Blob own, Blob borrowed);

  // Throws if the pass points outside the vocabulary, its own tokens or the cache.
  void run(const Pass& pass) const;

  const Kernels& kernels() const { return kernels_; }

 private:
  friend class Checker;
  friend class Execution;

  const Blob& blob_of(int64_t offset) const { return offset < kBorrowed ? own_ : borrowed_; }
  static size_t start_of(int64_t offset) {
    return offset < kBorrowed ? offset : offset - kBorrowed;
  }
  const uint8_t* weights(int64_t offset) const { return blob_of(offset).data + start_of(offset); }
  WeightFormat format(const Operation& op, size_t inputs) const {
    WeightFormat format{weight_type(op.type), inputs, size_t(op.group), op.has_byte_inputs != 0};
    if (format.type.coding && format.type.coding->has_grid())
      format.grid = reinterpret_cast<const uint16_t*>(weights(op.grid));
    return format;
  }

  const Kernels& kernels_;
  std::vector<Operation> operations_;
  std::vector<Buffer> buffers_;
  std::vector<CacheShape> caches_;
  Blob own_, borrowed_;
};

}  // namespace intel_spec
