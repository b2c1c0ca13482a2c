// Each token's choice is copied into a cache of its own, in the text's order. So the usual kernels
// attend to it, and a token gets the same bits in any pass.
#include "indexed_attention.hpp"

#include <cstring>
#include <numeric>

#include "../operations/parallel.hpp"
#include "../operations/sequence.hpp"

namespace intel_spec {
namespace {

using Places = std::vector<size_t>;  // in a sequence's cache

HeadCache head_of(const LayerCache& cache, const int32_t* pages, size_t heads, size_t head,
                  size_t size) {
  return {cache.keys, cache.values, cache.scales, pages, heads, head, size};
}

// `first` is the token's first query in a tile that has been scored.
Places choose(const Indexer& indexer, const QueryTile& tile, size_t first) {
  const Query& query = tile.queries[first];
  const size_t past = query.tree_start, group = indexer.group;
  Places path;
  for (size_t token = past; token < query.end; ++token)
    if (query.sees(token)) path.push_back(token);
  const auto place = [&](size_t index) { return index < past ? index : path[index - past]; };
  const size_t length = past + path.size(), whole = length / group;

  std::vector<float> ratings(whole);
  for (size_t head = first; head < first + indexer.heads; ++head)
    for (size_t i = 0; i < whole; ++i) {
      const float score = tile.row(head)[place((i + 1) * group - 1)];
      ratings[i] += score > 0 ? score : 0;
    }
  Places groups(whole), places;
  std::iota(groups.begin(), groups.end(), 0);
  const auto last = groups.begin() + std::min(indexer.chosen, whole);
  std::nth_element(groups.begin(), last, groups.end(), [&](size_t a, size_t b) {
    return ratings[a] != ratings[b] ? ratings[a] > ratings[b] : a < b;
  });
  groups.erase(last, groups.end());
  std::sort(groups.begin(), groups.end());
  groups.push_back(whole);
  for (const size_t each : groups)
    for (size_t i = each * group; i < std::min(length, (each + 1) * group); ++i)
      places.push_back(place(i));
  return places;
}

std::vector<Places> choose_all(const Kernels& kernels, const Indexer& indexer,
                               const Sequence& sequence, size_t first, size_t count) {
  constexpr size_t kGrainPages = 16;
  const size_t heads = indexer.heads, size = indexer.head_size;
  const HeadCache cache = head_of(indexer.cache, sequence.pages, 1, 0, size);
  QueryTile tile{cache, {}, count * heads, 0, sequence.past + first + count, nullptr, {}};
  const float* vectors = indexer.queries + (sequence.first + first) * heads * size;
  for (size_t i = 0; i < tile.count; ++i)
    tile.queries[i] = sequence.query(first + i / heads, vectors + i * size, nullptr);
  thread_local std::vector<float> scratch;
  give_scratch(tile, aligned(scratch, tile.scratch_floats()));
  parallel_ranges(tile.padded_end() / kPageTokens, kGrainPages, [&](size_t begin, size_t end) {
    kernels.score(tile, 1, begin * kPageTokens, end * kPageTokens);
  });
  std::vector<Places> choices(count);
  parallel_for(count, [&](size_t token) { choices[token] = choose(indexer, tile, token * heads); });
  return choices;
}

template <class Element>
void copy_page(const HeadCache& from, const Places& places, size_t first, const HeadCache& to) {
  constexpr size_t kRun = 4;  // neighbours whose keys move as one word
  const size_t end = std::min(places.size(), first + kPageTokens);
  for (size_t i = first; i < end; ++i) {
    std::copy_n(from.value<Element>(places[i]), to.value_stride(), to.value<Element>(i));
    if (!from.scales) continue;
    *to.key_scale(i) = *from.key_scale(places[i]);
    *to.value_scale(i) = *from.value_scale(places[i]);
  }
  for (size_t i = first; i < end;) {
    const Element* source = from.key<Element>(places[i]);
    Element* key = to.key<Element>(i);
    const bool is_run = i + kRun <= end && places[i + kRun - 1] == places[i] + kRun - 1 &&
                        places[i] % kPageTokens + kRun <= kPageTokens;
    for (size_t at = 0; at < to.head_size * kPageTokens; at += kPageTokens)
      if (is_run)
        std::memcpy(key + at, source + at, kRun * sizeof(Element));
      else
        key[at] = source[at];
    i += is_run ? kRun : 1;
  }
}

void attend_to(const Kernels& kernels, AttentionShape shape, const LayerCache& cache,
               const Sequence& sequence, const std::vector<Places>& choices, const float* queries,
               float* output) {
  const size_t tokens = choices.size(), heads = shape.kv_heads, size = shape.head_size;
  size_t each = 0;  // a token's pages
  for (const Places& places : choices) each = std::max(each, ceil_div(places.size(), kPageTokens));
  std::vector<int32_t> pages(tokens * each), lengths, begins{0}, page_begins{0};
  std::iota(pages.begin(), pages.end(), 0);
  for (const Places& places : choices) {
    lengths.push_back(int32_t(places.size()));
    begins.push_back(begins.back() + 1);
    page_begins.push_back(page_begins.back() + int32_t(each));
  }
  thread_local std::vector<float> keys, values, scales;
  const size_t rows = pages.size() * heads * kPageTokens;
  const size_t floats = rows * round_up(size, kLanes) * sizeof(Half) / sizeof(float);
  const LayerCache own{aligned(keys, floats), aligned(values, floats),
                       cache.scales ? aligned(scales, 2 * rows) : nullptr, pages.size()};
  parallel_for(pages.size() * heads, [&](size_t job) {
    const size_t head = job % heads, page = job / heads % each, token = job / heads / each;
    (cache.scales ? copy_page<int8_t>
                  : copy_page<Half>)(head_of(cache, sequence.pages, heads, head, size),
                                     choices[token], page * kPageTokens,
                                     head_of(own, &pages[token * each], heads, head, size));
  });
  const std::vector<int32_t> parents(tokens, -1);
  const Batch batch{tokens,        tokens,       pages.size(),       lengths.data(),
                    begins.data(), pages.data(), page_begins.data(), parents.data()};
  shape.reads_only = true;
  attend(kernels, shape, batch, own, queries, nullptr, nullptr, output);
}

}  // namespace

void attend_by_index(const Kernels& kernels, const AttentionShape& shape, const Batch& batch,
                     const LayerCache& cache, const Indexer& indexer, const float* queries,
                     float* output) {
  std::vector<Sequence> sequences;
  bool sees_all = true;
  for (size_t i = 0; i < batch.sequences; ++i) {
    const Sequence& sequence =
        sequences.emplace_back(batch, i, shape, std::min(cache.pages, indexer.cache.pages));
    sees_all &= (sequence.past + sequence.count) / indexer.group <= indexer.chosen;
  }
  if (sees_all) return attend(kernels, shape, batch, cache, queries, nullptr, nullptr, output);
  const size_t step = kMaxQueries / indexer.heads, width = shape.heads * shape.head_size;
  for (const Sequence& sequence : sequences)
    for (size_t first = 0; first < sequence.count; first += step) {
      const auto choices =
          choose_all(kernels, indexer, sequence, first, std::min(step, sequence.count - first));
      const size_t at = (sequence.first + first) * width;
      attend_to(kernels, shape, cache, sequence, choices, queries + at, output + at);
    }
}

}  // namespace intel_spec
