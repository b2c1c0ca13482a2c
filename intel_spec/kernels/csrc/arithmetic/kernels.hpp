// The arithmetic, once for each instruction set. All sets give the same bits, and a row's result
// depends on that row alone: integer sums are exact, and float sums run in one fixed order.
#pragma once

#include "layout.hpp"

namespace intel_spec {

struct Kernels {
  // Writes one token's inputs into its place in a slab.
  void (*quantize)(const WeightFormat& format, const float* inputs, const Activations& slab,
                   size_t token);
  // Multiplies up to kBandPanels neighbouring panels by a slab. It may write all those results.
  void (*multiply)(const WeightFormat& format, const uint8_t* panels, size_t count,
                   const Activations& slab, PanelResult* results);
  // Decodes a span of such panels, of a coded type, from an input on. AMX borrows it, and the
  // reference has none.
  void (*decode)(const WeightFormat& format, const uint8_t* panels, size_t count, size_t input,
                 Span* spans);
  // Writes one token's key and value into the cache.
  void (*remember)(const HeadCache& cache, size_t token, const float* key, const float* value);
  // Attention takes three steps, and threads may share each without changing a bit. The first
  // scores whole pages of keys, from token `begin` up to `end`.
  void (*score)(const QueryTile& tile, float scale, size_t begin, size_t end);
  // The second turns one query's scores into softmax weights, and sums them.
  void (*weigh)(QueryTile& tile, size_t query);
  // The third writes the outputs' elements from `begin`, a multiple of 16, up to `end`.
  void (*mix)(const QueryTile& tile, size_t begin, size_t end);
  // RMS normalization. The result may be the input.
  void (*normalize)(const float* input, const float* weights, float epsilon, size_t count,
                    float* result);
  // RoPE on one head, in place, pairing each element with the one half a head away.
  void (*rotate)(float* head, const float* cosines, const float* sines, size_t head_size);
  // values *= silu(gates)
  void (*gate)(const float* gates, float* values, size_t count);
  // values *= sigmoid(gates). The two may be the same.
  void (*sigmoid_gate)(const float* gates, float* values, size_t count);
  // values = (values + 1) * gates * sigmoid(slope * gates), with both first held to the limit.
  void (*limited_gate)(const float* gates, float* values, size_t count, float slope, float limit);
  // sums += first * second, element by element.
  void (*add_products)(const float* first, const float* second, float* sums, size_t count);
  float (*dot)(const float* first, const float* second, size_t count);
  // The gated delta rule on one strip, which may be advanced in place. Writes an output for each
  // of its columns.
  void (*advance)(const DeltaStep& step, const float* before, float* after, float* outputs);
  // GELU in its tanh form, in place.
  void (*gelu)(float* values, size_t count);
  // values = limit * tanh(values / limit)
  void (*cap)(float* values, size_t count, float limit);
  // The orthonormal Walsh-Hadamard transform, in place. The count is a power of two.
  void (*hadamard)(float* values, size_t count);
  // Finds the `wanted` largest logits, the first of equals first, and their softmax probabilities.
  // Those are NaN unless the largest is finite, and are left out if null.
  void (*rank)(const float* logits, size_t count, size_t wanted, int32_t* columns,
               float* probabilities);
  // Multiplies bytes, or else words, with no other work, and returns the number of products. Its
  // time gives the CPU's peak. The reference has none.
  size_t (*multiply_idly)(bool as_bytes, size_t rounds);
};

extern const Kernels kReference, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni;
// It borrows from the others, so it is made on first use, once the CPU is known to have them.
const Kernels& amx_kernels();

// "reference", "avx2", "avx_vnni", "avx512", "avx512_vnni" or "amx". Null if the CPU or build lacks
// it.
const Kernels* find_kernels(const char* instruction_set);

// The reference's.
void multiply_plainly(const WeightFormat& format, const uint8_t* panels, size_t count,
                      const Activations& slab, PanelResult* results);

// Whether both give the same bits for an arbitrary product.
bool multiplies_alike(const Kernels& one, const Kernels& other, const WeightFormat& format,
                      size_t tokens);
bool multiplies_as_the_reference(const Kernels& kernels);

// A matrix as NNCF stores it: row-major, with the low nibble first.
struct SourceMatrix {
  const uint8_t* weights;
  bool is_signed;
  const void* scales;       // [row][group]: f16, or with offsets f32
  const void* zero_points;  // [row][group]: i16, or the offsets in f32
};

// Lays the given rows of integers out as panels, into zeroed memory. Every value is kept exactly.
void pack(const WeightFormat& format, const SourceMatrix& source, const int64_t* rows, size_t count,
          uint8_t* panels);

// The weights of one row of a packed matrix, as floats.
void unpack_row(const WeightFormat& format, const uint8_t* panels, size_t row, float* result);

}  // namespace intel_spec
