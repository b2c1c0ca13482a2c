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
  // Writes one token's key and value into the cache.
  void (*remember)(const HeadCache& cache, size_t token, const float* key, const float* value);
  // Softmax attention. The scratch holds count * round_up(the largest end, 32) floats.
  void (*attend)(const HeadCache& cache, const Query* queries, size_t count, float scale,
                 float* scratch);
  // RMS normalization. The result may be the input.
  void (*normalize)(const float* input, const float* weights, float epsilon, size_t count,
                    float* result);
  // RoPE on one head, in place, pairing each element with the one half a head away.
  void (*rotate)(float* head, const float* cosines, const float* sines, size_t head_size);
  // values *= silu(gates)
  void (*gate)(const float* gates, float* values, size_t count);
  // GELU in its tanh form, in place.
  void (*gelu)(float* values, size_t count);
  // values = limit * tanh(values / limit)
  void (*cap)(float* values, size_t count, float limit);
};

extern const Kernels kReference, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni;

// "reference", "avx2", "avx_vnni", "avx512" or "avx512_vnni". Null if the CPU or build lacks it.
const Kernels* find_kernels(const char* instruction_set);

// A matrix as NNCF stores it: row-major, with the low nibble first. For wide groups, 8-bit weights
// must be signed and 4-bit ones unsigned.
struct SourceMatrix {
  const uint8_t* weights;
  bool is_signed;
  const void* scales;       // [row][group]: f16, or for wide groups f32
  const void* zero_points;  // [row][group]: i16, or for wide groups their offsets in f32
};

// Lays the given rows out as panels, into zeroed memory. Every value is kept exactly.
void pack(const WeightFormat& format, const SourceMatrix& source, const int64_t* rows, size_t count,
          uint8_t* panels);

// The weights of one row of a packed matrix, as floats.
void unpack_row(const WeightFormat& format, const uint8_t* panels, size_t row, float* result);

}  // namespace intel_spec
