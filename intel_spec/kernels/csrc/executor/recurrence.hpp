// Layers that carry a state from token to token, which cannot be taken back as pages can.
//
// So a state stands at the last settled token, and each later token has left its replay inputs,
// from which its step can be repeated. A pass first replays the tokens that were accepted, and then
// goes on with its own.
#pragma once

#include "../operations/attention.hpp"

namespace intel_spec {

// A sequence's steps are the tokens that it replays, and then its new ones.
struct Histories {
  size_t state_floats, replay_floats, steps;  // the first two are for all layers together
  const int32_t* step_begins;                 // [sequence + 1]
  const float* const* states;                 // [sequence]: before its first step
  float* const* replays;                      // [step]: for a new token they may be null
  float* const* destinations;                 // [step]: null, or where the state after it goes
};

// Where one layer's part of each state and of each token's replay inputs begins.
struct Offsets {
  size_t state, replay;
};

// Each channel's output is a weighted sum of its last `taps` inputs.
struct Convolution {
  size_t channels, taps;
  const float* weights;  // [tap][channel], the oldest first
  const float* bias;     // or null

  size_t state_floats() const { return (taps - 1) * channels; }
  size_t replay_floats() const { return channels; }
};

struct DeltaNet {
  size_t key_heads, heads, key_size, value_size;
  const float* rates;   // [head]: how fast each forgets
  const float* biases;  // [head]: of the time steps
  float epsilon;

  size_t strips() const { return ceil_div(value_size, kStripColumns); }
  size_t input_floats() const { return 2 * key_heads * key_size + heads * value_size; }
  size_t state_floats() const { return heads * strips() * key_size * kStripColumns; }
  // For each head: its key, its values padded to whole strips, its decay and its strength.
  size_t replay_floats() const { return heads * (key_size + strips() * kStripColumns + 2); }
};

// Both throw, before they write, if the histories do not fit the batch or the layer.
void convolve(const Kernels& kernels, const Convolution& layer, Offsets offsets, const Batch& batch,
              const Histories& histories, const float* input, float* output);

// A row of `input` has the queries, keys and values. The two gates have an element for each head.
// With no strengths it is Mamba-2, whose rows have the values, keys and queries.
void recur(const Kernels& kernels, const DeltaNet& layer, Offsets offsets, const Batch& batch,
           const Histories& histories, const float* input, const float* times,
           const float* strengths, float* output);

}  // namespace intel_spec
