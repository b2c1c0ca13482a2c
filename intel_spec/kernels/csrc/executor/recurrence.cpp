#include "recurrence.hpp"

#include <cmath>

#include "../operations/checks.hpp"
#include "../operations/parallel.hpp"
#include "portable.hpp"

namespace intel_spec {
namespace {

// One sequence's steps. A parent of -1 is the state itself.
struct Walk {
  size_t first_token, replayed, count;
  const float* state;
  float* const* replays;
  float* const* destinations;
  std::vector<ptrdiff_t> parents;

  bool is_new(size_t step) const { return step >= replayed; }
  size_t token(size_t step) const { return first_token + step - replayed; }
};

Walk make_walk(const Batch& batch, const Histories& histories, size_t sequence) {
  const int32_t *tokens = batch.token_begins + sequence, *steps = histories.step_begins + sequence;
  require(0 <= tokens[0] && tokens[0] <= tokens[1] && size_t(tokens[1]) <= batch.tokens &&
              0 <= steps[0] && steps[0] <= steps[1] && size_t(steps[1]) <= histories.steps &&
              tokens[1] - tokens[0] <= steps[1] - steps[0],
          "a history lies outside its batch");
  const size_t count = steps[1] - steps[0], replayed = count - (tokens[1] - tokens[0]);
  Walk walk{size_t(tokens[0]),
            replayed,
            count,
            histories.states[sequence],
            histories.replays + steps[0],
            histories.destinations + steps[0],
            {}};
  for (size_t step = 0; step < count; ++step) {
    if (!walk.is_new(step)) {
      require(walk.replays[step], "a replayed token has no inputs");
      walk.parents.push_back(ptrdiff_t(step) - 1);
      continue;
    }
    const ptrdiff_t parent = batch.parents[walk.token(step)];
    require(parent >= -1 && parent < ptrdiff_t(step - replayed), "a parent must come first");
    walk.parents.push_back(ptrdiff_t(replayed) + parent);
  }
  return walk;
}

template <class Layer>
std::vector<Walk> make_walks(const Layer& layer, Offsets offsets, const Batch& batch,
                             const Histories& histories) {
  const auto fits = [](size_t at, size_t size, size_t all) {
    return at <= all && size <= all - at;
  };
  require(fits(offsets.state, layer.state_floats(), histories.state_floats) &&
              fits(offsets.replay, layer.replay_floats(), histories.replay_floats),
          "a layer lies outside its states");
  require(histories.states, "the states are missing");
  std::vector<Walk> walks;
  for (size_t i = 0; i < batch.sequences; ++i) walks.push_back(make_walk(batch, histories, i));
  return walks;
}

// The memory in which each step leaves its strip, unless it has a destination: the number of a
// scratch strip. A last child takes over its parent's, so that a chain needs only one.
std::vector<size_t> scratch_strips(const Walk& walk) {
  std::vector<size_t> last_children(walk.count), strips(walk.count);
  for (size_t step = 0; step < walk.count; ++step)
    if (walk.parents[step] >= 0) last_children[walk.parents[step]] = step;
  for (size_t step = 0, used = 0; step < walk.count; ++step) {
    const ptrdiff_t parent = walk.parents[step];
    strips[step] = parent >= 0 && last_children[parent] == step ? strips[parent] : used++;
  }
  return strips;
}

}  // namespace

void convolve(const Kernels& kernels, const Convolution& layer, Offsets offsets, const Batch& batch,
              const Histories& histories, const float* input, float* output) {
  constexpr size_t kStretch = 1024;  // channels
  const std::vector<Walk> walks = make_walks(layer, offsets, batch, histories);
  const size_t channels = layer.channels, stretches = ceil_div(channels, kStretch);
  const size_t kept = layer.taps - 1;
  parallel_for(walks.size() * stretches, [&](size_t job) {
    const Walk& walk = walks[job / stretches];
    const size_t first = job % stretches * kStretch, count = std::min(kStretch, channels - first);
    thread_local std::vector<float> scratch;
    float* earlier = at_least(scratch, kept * count);  // since the state may be a destination
    for (size_t row = 0; row < kept; ++row)
      std::copy_n(walk.state + offsets.state + row * channels + first, count,
                  earlier + row * count);
    const auto inputs_of = [&](ptrdiff_t step) -> const float* {
      if (step < 0) return earlier + (kept + step) * count;
      if (walk.is_new(step)) return input + walk.token(step) * channels + first;
      return walk.replays[step] + offsets.replay + first;
    };
    std::vector<const float*> window(layer.taps);
    for (size_t step = 0; step < walk.count; ++step) {
      ptrdiff_t node = step;
      for (size_t tap = layer.taps; tap--; node = node < 0 ? node - 1 : walk.parents[node])
        window[tap] = inputs_of(node);
      if (float* state = walk.destinations[step])
        for (size_t row = 0; row < kept; ++row)
          std::copy_n(window[row + 1], count, state + offsets.state + row * channels + first);
      if (!walk.is_new(step)) continue;
      if (float* replay = walk.replays[step])
        std::copy_n(window[kept], count, replay + offsets.replay + first);
      float* sums = output + walk.token(step) * channels + first;
      layer.bias ? std::copy_n(layer.bias + first, count, sums) : std::fill_n(sums, count, 0.0f);
      for (size_t tap = 0; tap < layer.taps; ++tap)
        kernels.add_products(window[tap], layer.weights + tap * channels + first, sums, count);
    }
  });
}

void recur(const Kernels& kernels, const DeltaNet& layer, Offsets offsets, const Batch& batch,
           const Histories& histories, const float* input, const float* times,
           const float* strengths, float* output) {
  const std::vector<Walk> walks = make_walks(layer, offsets, batch, histories);
  std::vector<std::vector<size_t>> places;
  for (const Walk& walk : walks) places.push_back(scratch_strips(walk));
  const size_t size = layer.key_size, strip_floats = size * kStripColumns;
  const size_t replay_floats = layer.replay_floats() / layer.heads,
               row_floats = replay_floats + size;
  // With these weights, an RMS norm makes a key's length 1 and a query's size^-0.5.
  const std::vector<float> key_weights(size, 1 / std::sqrt(float(size)));
  const std::vector<float> query_weights(size, 1 / float(size));

  // Writes one head's replay inputs for a new token, and after them the query.
  const auto prepare = [&](size_t token, size_t head, float* replay) {
    const float* all = input + token * layer.input_floats();
    const size_t keys = layer.key_heads * size, own = head / (layer.heads / layer.key_heads) * size;
    const size_t at = token * layer.heads + head;
    const float time = portable::softplus(times[at] + layer.biases[head]);
    const float* values = all + head * layer.value_size;
    if (strengths) {
      const float epsilon = layer.epsilon / float(size);
      kernels.normalize(all + keys + own, key_weights.data(), epsilon, size, replay);
      kernels.normalize(all + own, query_weights.data(), epsilon, size, replay + replay_floats);
      values += 2 * keys;
    } else {
      const float* key = all + layer.heads * layer.value_size + own;
      std::copy_n(key, size, replay);
      std::copy_n(key + keys, size, replay + replay_floats);
    }
    std::fill(std::copy_n(values, layer.value_size, replay + size), replay + replay_floats, 0.0f);
    replay[replay_floats - 2] = portable::exp(-layer.rates[head] * time);
    replay[replay_floats - 1] = strengths ? portable::sigmoid(strengths[at]) : time;
  };

  parallel_for(walks.size() * layer.heads, [&](size_t job) {
    const Walk& walk = walks[job / layer.heads];
    const std::vector<size_t>& place = places[job / layer.heads];
    const size_t head = job % layer.heads, replay_at = offsets.replay + head * replay_floats;
    if (!walk.count) return;
    thread_local std::vector<float> row_memory, strip_memory;
    float* rows = at_least(row_memory, walk.count * row_floats);
    float* strips =
        at_least(strip_memory, (*std::max_element(place.begin(), place.end()) + 1) * strip_floats);
    for (size_t step = walk.replayed; step < walk.count; ++step) {
      prepare(walk.token(step), head, rows + step * row_floats);
      if (walk.replays[step])
        std::copy_n(rows + step * row_floats, replay_floats, walk.replays[step] + replay_at);
    }
    for (size_t strip = 0, column = 0; strip < layer.strips(); ++strip, column += kStripColumns) {
      const size_t at = offsets.state + (head * layer.strips() + strip) * strip_floats;
      const auto after = [&](size_t step) {
        return walk.destinations[step] ? walk.destinations[step] + at
                                       : strips + place[step] * strip_floats;
      };
      for (size_t step = 0; step < walk.count; ++step) {
        const bool is_new = walk.is_new(step);
        const float* replay = is_new ? rows + step * row_floats : walk.replays[step] + replay_at;
        const float* query =
            is_new ? replay + replay_floats : replay;  // a replay's output is not used
        const DeltaStep delta{size,
                              replay,
                              query,
                              replay + size + column,
                              replay[replay_floats - 2],
                              replay[replay_floats - 1],
                              strengths != nullptr};
        const ptrdiff_t parent = walk.parents[step];
        float outputs[kStripColumns];
        kernels.advance(delta, parent < 0 ? walk.state + at : after(parent), after(step), outputs);
        if (is_new)
          std::copy_n(outputs, std::min(kStripColumns, layer.value_size - column),
                      output + (walk.token(step) * layer.heads + head) * layer.value_size + column);
      }
    }
  });
}

}  // namespace intel_spec
