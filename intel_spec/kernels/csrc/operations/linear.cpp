#include "linear.hpp"

#include <cstring>
#include <numeric>

#include "parallel.hpp"

#ifdef _MSC_VER
#include <intrin.h>
#endif

namespace intel_spec {
namespace {

// The least work that is worth waking a thread for.
constexpr size_t kGrainBytes = 16 * 1024;
// A long pass is cut so that a slab stays in a core's own cache while it meets a stretch of
// weights, and that stretch stays in the shared cache while it meets every slab. So memory is read
// once.
constexpr size_t kSlabBytes = 400 * 1024, kStretchBytes = 1024 * 1024;
constexpr size_t kSlabStep = 12;     // every instruction set's tiles divide it
constexpr size_t kMostTokens = 384;  // that are quantized at once
// As a type, so that the compiler unrolls what it counts.
constexpr std::integral_constant<size_t, kLanes> kWholePanel;

// Room for some tokens, as slabs. It lasts until this thread asks for the next.
class Slabs {
 public:
  Slabs(const WeightFormat& format, size_t tokens)
      : tokens_(tokens),
        blocks_(format.blocks()),
        groups_(format.groups()),
        token_bytes_(blocks_ * format.activation_bytes()) {
    size_ =
        std::clamp(kSlabBytes / token_bytes_ / kSlabStep * kSlabStep, 2 * kSlabStep, kSlabTokens);
    thread_local std::vector<uint8_t> bytes;
    thread_local std::vector<float> floats;
    bytes_ = aligned(bytes, tokens * token_bytes_ + kSlackTokens * format.activation_bytes());
    floats_ = at_least(floats, tokens * (blocks_ + groups_));
  }

  size_t size() const { return size_; }
  // The slab whose first token is `first`, a multiple of the size.
  Activations at(size_t first) const { return at(first, std::min(size_, tokens_ - first)); }
  Activations at(size_t first, size_t tokens) const {
    float* scales = floats_ + first * (blocks_ + groups_);
    return {tokens, bytes_ + first * token_bytes_, scales, scales + blocks_ * tokens};
  }

 private:
  size_t tokens_, blocks_, groups_, token_bytes_, size_;
  uint8_t* bytes_;
  float* floats_;
};

// Numbers the bands of some matrices, so that the threads of a NUMA node get its part of each.
class Jobs {
 public:
  template <class BandsOf>
  Jobs(size_t matrices, const BandsOf& bands_of) {
    const std::vector<size_t>& nodes = division().node_begins;
    const auto edge = [&](size_t bands, size_t node) {
      return nodes.empty() ? node * bands : share_begin(bands, nodes.back(), nodes[node]);
    };
    for (size_t node = 0; node + 1 < std::max<size_t>(nodes.size(), 2); ++node)
      for (size_t matrix = 0; matrix < matrices; ++matrix) {
        const size_t bands = bands_of(matrix), end = edge(bands, node + 1);
        count_ += end - edge(bands, node);
        parts_.push_back({matrix, end, count_});
      }
  }

  size_t count() const { return count_; }

  // Calls body(matrix, band) for these jobs.
  template <class Body>
  void run(size_t begin, size_t end, const Body& body) const {
    auto part = std::partition_point(parts_.begin(), parts_.end(),
                                     [&](const Part& each) { return each.end_job <= begin; });
    for (size_t job = begin; job < end; ++job) {
      while (part->end_job <= job) ++part;
      body(part->matrix, part->end_band - (part->end_job - job));
    }
  }

 private:
  struct Part {
    size_t matrix, end_band, end_job;
  };

  std::vector<Part> parts_;
  size_t count_ = 0;
};

// Writes `count` rows of one token's result, which is changed on the way.
template <class Count>
void deliver(const Product& product, size_t token, size_t row, Count count,
             float* __restrict result) {
  const size_t at = token * product.rows + row;
  if (product.bias)
    for (size_t i = 0; i < count; ++i) result[i] += product.bias[row + i];
  if (product.residual)
    for (size_t i = 0; i < count; ++i) result[i] += product.residual[at + i];
  std::memcpy(product.output + at, result, count * sizeof(float));
}

// Another core has often read an output's line last, and a store would wait for it.
void claim_line(const float* address) {
#ifdef _MSC_VER
  _m_prefetchw(address);
#else
  asm("prefetchw (%0)" : : "r"(address));
#endif
}

// `tokens` has the output's token for each of the slab's.
void multiply_band(const Kernels& kernels, const Activations& slab, const size_t* tokens,
                   const Product& product, size_t band) {
  alignas(64) PanelResult results[kBandPanels];
  const size_t first = band * kBandPanels;
  const size_t count = std::min(kBandPanels, product.panel_count() - first);
  for (size_t token = 0; token < slab.tokens; ++token)
    for (size_t panel = 0; panel < count; ++panel)
      claim_line(product.output + tokens[token] * product.rows + (first + panel) * kLanes);
  kernels.multiply(product.format, product.panels + first * product.format.panel_bytes(), count,
                   slab, results);
  for (size_t token = 0; token < slab.tokens; ++token)
    for (size_t panel = 0, row = first * kLanes; panel < count; ++panel, row += kLanes)
      if (row + kLanes <= product.rows)
        deliver(product, tokens[token], row, kWholePanel, results[panel][token]);
      else
        deliver(product, tokens[token], row, product.rows - row, results[panel][token]);
}

// `first` is the number of the tokens before these.
void multiply_alike(const Kernels& kernels, const float* input, size_t first, size_t tokens,
                    const Product* products, size_t count) {
  const WeightFormat& format = products->format;
  const Slabs slabs(format, tokens);
  for_each_token(tokens, format.inputs, [&](size_t token) {
    const size_t place = token % slabs.size();
    kernels.quantize(format, input + (first + token) * format.inputs, slabs.at(token - place),
                     place);
  });
  const Jobs jobs(count, [&](size_t i) { return products[i].band_count(); });
  const size_t bands = jobs.count(), band_bytes = kBandPanels * format.panel_bytes();
  size_t grain = ceil_div(kGrainBytes, band_bytes);
  if (tokens > slabs.size())
    grain = std::max(grain, std::min(kStretchBytes / band_bytes, bands / (8 * thread_count())));
  const auto multiply_range = [&](size_t begin, size_t end) {
    for (size_t token = 0; token < tokens; token += slabs.size()) {
      size_t places[kSlabTokens];
      std::iota(places, places + kSlabTokens, first + token);
      jobs.run(begin, end, [&](size_t matrix, size_t band) {
        multiply_band(kernels, slabs.at(token), places, products[matrix], band);
      });
    }
  };
  parallel_ranges(bands, grain, multiply_range, kStretchBytes / band_bytes);
}

// `order` lists the pairs by expert, and each run of it is a slab for one expert.
void multiply_alike_experts(const Kernels& kernels, const float* input, const Routing& routing,
                            const std::vector<size_t>& order, const Product* products,
                            size_t count) {
  const WeightFormat& format = products->format;
  const Slabs slabs(format, routing.pairs);
  const auto expert = [&](size_t place) { return routing.experts[order[place]]; };
  std::vector<size_t> begins, run_of;
  for (size_t place = 0; place < routing.pairs; ++place) {
    if (!place || expert(place) != expert(place - 1) || place - begins.back() == slabs.size())
      begins.push_back(place);
    run_of.push_back(begins.size() - 1);
  }
  begins.push_back(routing.pairs);
  const auto slab = [&](size_t run) {
    return slabs.at(begins[run], begins[run + 1] - begins[run]);
  };
  for_each_token(routing.pairs, format.inputs, [&](size_t place) {
    kernels.quantize(format, input + order[place] / routing.sharers * format.inputs,
                     slab(run_of[place]), place - begins[run_of[place]]);
  });
  const Jobs jobs((begins.size() - 1) * count, [&](size_t) { return products->band_count(); });
  const size_t grain = ceil_div(kGrainBytes, kBandPanels * format.panel_bytes());
  parallel_ranges(jobs.count(), grain, [&](size_t begin, size_t end) {
    jobs.run(begin, end, [&](size_t matrix, size_t band) {
      const size_t run = matrix / count;
      Product own = products[matrix % count];
      own.panels += expert(begins[run]) * round_up(own.bytes(), kLineBytes);
      if (own.bias) own.bias += expert(begins[run]) * own.rows;
      multiply_band(kernels, slab(run), &order[begins[run]], own, band);
    });
  });
}

// Calls body(first, count) on each run of products whose inputs are quantized alike.
template <class Body>
void for_alike(const Product* products, size_t count, const Body& body) {
  for (const Product* end = products + count; products < end;) {
    const Product* unlike = std::find_if(products, end, [&](const Product& other) {
      return !other.format.shares_inputs(products->format);
    });
    body(products, static_cast<size_t>(unlike - products));
    products = unlike;
  }
}

}  // namespace

void multiply(const Kernels& kernels, const float* input, size_t tokens, const Product* products,
              size_t count) {
  for_alike(products, count, [&](const Product* alike, size_t size) {
    for (size_t first = 0; first < tokens; first += kMostTokens)
      multiply_alike(kernels, input, first, std::min(kMostTokens, tokens - first), alike, size);
  });
}

void multiply_experts(const Kernels& kernels, const float* input, const Routing& routing,
                      const Product* products, size_t count) {
  std::vector<size_t> order(routing.pairs);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return routing.experts[a] < routing.experts[b]; });
  for_alike(products, count, [&](const Product* alike, size_t size) {
    multiply_alike_experts(kernels, input, routing, order, alike, size);
  });
}

void refine(const Kernels& kernels, const float* input, size_t tokens, const Product& product,
            size_t count) {
  parallel_for(tokens, [&](size_t token) {
    const Activations slab = Slabs(product.format, 1).at(0);
    kernels.quantize(product.format, input + token * product.format.inputs, slab, 0);
    std::vector<int32_t> bands(count);
    kernels.rank(product.output + token * product.rows, product.rows, count, bands.data(), nullptr);
    for (int32_t& each : bands) each /= kBandPanels * kLanes;
    std::sort(bands.begin(), bands.end());
    bands.erase(std::unique(bands.begin(), bands.end()), bands.end());
    for (const int32_t band : bands) multiply_band(kernels, slab, &token, product, band);
  });
}

}  // namespace intel_spec
