// Runs a checked program over one pass.
#include <cstring>
#include <numeric>

#include "../operations/checks.hpp"
#include "../operations/linear.hpp"
#include "../operations/parallel.hpp"
#include "indexed_attention.hpp"
#include "portable.hpp"
#include "program.hpp"

namespace intel_spec {

class Execution {
 public:
  Execution(const Program& program, const Pass& pass, const TeamTurn& turn)
      : program_(program), kernels_(program.kernels_), pass_(pass), turn_(turn) {
    thread_local std::vector<float> scratch;
    const auto own_floats = [&](size_t buffer) {
      return pass.results[buffer] ? 0 : round_up(rows(buffer) * width(buffer), kLanes);
    };
    size_t total = 0;
    for (size_t i = 0; i < program.buffers_.size(); ++i) total += own_floats(i);
    float* next = aligned(scratch, total);
    for (size_t i = 0; i < program.buffers_.size(); next += own_floats(i++))
      data_.push_back(pass.results[i] ? pass.results[i] : next);
  }

  void run() {
    while (next_ < end_) run_one(*next_++);
  }

 private:
  size_t width(size_t buffer) const { return program_.buffers_[buffer].width; }
  size_t rows(size_t buffer) const {
    return program_.buffers_[buffer].is_picked ? pass_.picked_count : pass_.batch.tokens;
  }
  float* at(size_t buffer, size_t row) const { return data_[buffer] + row * width(buffer); }
  const float* head_of(const Operation& op, size_t buffer, size_t row, size_t head) const {
    return at(buffer, row) + head * width(buffer) / op.count;
  }
  const float* floats(int64_t offset) const {
    return offset == kNone ? nullptr : reinterpret_cast<const float*>(program_.weights(offset));
  }

  // It has no default, so the compiler refuses an operation that is left out.
  void run_one(const Operation& op) {
    const size_t count = width(op.output), size = op.size;
    const auto input = [&](size_t row) { return at(op.input, row); };
    const auto each_row = [&](auto body) {
      for_each_token(rows(op.output), count, [&](size_t row) { body(row, at(op.output, row)); });
    };
    const auto combine = [&](auto formula) {
      each_row([&](size_t row, float* output) {
        const float* values = input(row);
        for (size_t i = 0; i < count; ++i) output[i] = formula(output[i], values[i]);
      });
    };
    switch (op.kind) {
      case OpCode::kProduct:
        return multiply_siblings(&op);
      case OpCode::kExperts:
        return multiply_sibling_experts(&op);
      case OpCode::kRefine:
        return refine(kernels_, data_[op.input], rows(op.input), product(op), op.size);
      case OpCode::kAttend:
        return attend(op);
      case OpCode::kAttendByIndex:
        return attend_by_index(op);
      case OpCode::kEmbedNgrams:
        return each_row([&](size_t row, float* output) { embed_ngrams(op, row, output); });
      case OpCode::kAgree:
        return each_row([&](size_t row, float* output) {
          for (size_t i = 0; i < count; ++i)
            output[i] = agreement(input(row) + i * size, at(op.other, row) + i * size, size);
        });
      case OpCode::kRemember:
        return remember(op);
      case OpCode::kConvolve:
        return convolve(kernels_, {count, size, floats(op.weights), floats(op.bias)}, offsets(op),
                        pass_.batch, pass_.histories, data_[op.input], data_[op.output]);
      case OpCode::kRecur:
        return recur(kernels_, delta_net(op), offsets(op), pass_.batch, pass_.histories,
                     data_[op.input], data_[op.other], data_[op.third], data_[op.output]);
      case OpCode::kScan:
        return recur(kernels_, delta_net(op), offsets(op), pass_.batch, pass_.histories,
                     data_[op.input], data_[op.other], nullptr, data_[op.output]);
      case OpCode::kEmbed:
        return each_row([&](size_t row, float* output) {
          require(pass_.token_ids[row] >= 0 && pass_.token_ids[row] < op.rows,
                  "a token lies outside the vocabulary");
          unpack_row(program_.format(op, count), program_.weights(op.weights), pass_.token_ids[row],
                     output);
        });
      case OpCode::kAngles:
        return each_row([&](size_t row, float* output) {
          write_angles(op, pass_.positions + row * kAxes, count / 4, output);
        });
      case OpCode::kRmsNorm:
        return each_row([&](size_t row, float* output) {
          for (size_t i = 0; i < count; i += size)
            kernels_.normalize(input(row) + i, floats(op.weights) + i % (op.count * size),
                               op.factor, size, output + i);
        });
      case OpCode::kLayerNorm:
        return each_row([&](size_t row, float* output) {
          for (size_t i = 0; i < count; i += size) layer_norm(op, input(row) + i, output + i);
        });
      case OpCode::kRotate:
        return each_row([&](size_t row, float* output) {
          for (size_t i = 0, turned = width(op.input) / 2; i < count; i += size)
            kernels_.rotate(output + i, input(row), input(row) + turned, turned / 2 * 2);
        });
      case OpCode::kGate:
        return each_row(
            [&](size_t row, float* output) { kernels_.gate(input(row), output, count); });
      case OpCode::kGelu:
        return each_row([&](size_t, float* output) { kernels_.gelu(output, count); });
      case OpCode::kSquaredRelu:
        return each_row([&](size_t, float* output) {
          for (size_t i = 0; i < count; ++i) output[i] *= std::max(output[i], 0.0f);
        });
      case OpCode::kSharpen:
        return each_row([&](size_t row, float* output) {
          const float growth = portable::log1p(pass_.positions[row * kAxes] / op.size);
          scale(output, count, 1 + op.factor * growth);
        });
      case OpCode::kWeigh:
        return each_row([&](size_t, float* output) {
          for (size_t i = 0, run = count / op.count; i < size_t(op.count); ++i)
            scale(output + i * run, run, floats(op.weights)[i]);
        });
      case OpCode::kCount:
        return each_row([&](size_t, float* output) { std::iota(output, output + count, 0.0f); });
      case OpCode::kMultiply:
        return combine([](float own, float given) { return own * given; });
      case OpCode::kAdd:
        return combine([&](float own, float given) { return own + op.factor * given; });
      case OpCode::kScale:
        return combine([&](float, float given) { return op.factor * given; });
      case OpCode::kCap:
        return each_row([&](size_t, float* output) { kernels_.cap(output, count, op.cap); });
      case OpCode::kPick:
        return each_row([&](size_t row, float* output) {
          std::memcpy(output, input(pass_.picked[row]), count * sizeof(float));
        });
      case OpCode::kInsert:
        return each_row([&](size_t row, float* output) {
          if (!pass_.embedding_floats || !pass_.embeddings[row]) return;
          require(pass_.embedding_floats == count, "an embedding has another width than the model");
          std::copy_n(pass_.embeddings[row], count, output);
        });
      case OpCode::kSlice:
        return each_row([&](size_t row, float* output) {
          for (int64_t head = 0; head < op.count; ++head)
            output = std::copy_n(head_of(op, op.input, row, head) + size, count / op.count, output);
        });
      case OpCode::kReorder:
        return each_row([&](size_t row, float* output) {
          for (size_t i = 0; i < count; i += size) reorder(op, input(row) + i, output + i);
        });
      case OpCode::kHadamard:
        return each_row([&](size_t, float* output) {
          for (size_t i = 0; i < count; i += size) kernels_.hadamard(output + i, size);
        });
      case OpCode::kJoin:
        return each_row([&](size_t row, float* output) {
          for (int64_t head = 0; head < op.count; ++head)
            for (const int64_t part : {op.input, op.other})
              output = std::copy_n(head_of(op, part, row, head), width(part) / op.count, output);
        });
      case OpCode::kSigmoidGate:
        return each_row([&](size_t row, float* output) {
          sigmoid_gate(input(row), width(op.input), output, count);
        });
      case OpCode::kLimitedGate:
        return each_row([&](size_t row, float* output) {
          kernels_.limited_gate(input(row), output, count, op.factor, op.cap);
        });
      case OpCode::kRoute:
      case OpCode::kRouteBySigmoid:
        return each_row([&](size_t row, float* output) { route(op, input(row), output); });
      case OpCode::kCombine:
        return each_row([&](size_t row, float* output) {
          sum_experts(input(row), at(op.third, row), width(op.third) / 2, count, output);
        });
    }
  }

  void reorder(const Operation& op, const float* input, float* output) const {
    const uint32_t* places = reinterpret_cast<const uint32_t*>(floats(op.weights));
    const uint32_t last = static_cast<uint32_t>(op.size - 1);
    for (size_t i = 0; i <= last; ++i) output[i] = input[std::min(places[i], last)];
    if (const float* signs = floats(op.bias))
      for (size_t i = 0; i <= last; ++i) output[i] *= signs[i];
  }

  void embed_ngrams(const Operation& op, size_t token, float* output) const {
    const size_t columns = width(op.output) / op.size;
    require(op.state + columns <= pass_.ngram_columns, "the rows of the n-grams are missing");
    const WeightFormat format = program_.format(op, op.size);
    const size_t stride = round_up(ceil_div(op.rows, kLanes) * format.panel_bytes(), kLineBytes);
    for (size_t i = 0; i < columns; ++i) {
      const int64_t row = pass_.ngram_rows[token * pass_.ngram_columns + op.state + i];
      require(row >= 0 && row < op.count * op.rows, "an n-gram lies outside its table");
      unpack_row(format, program_.weights(op.weights) + row / op.rows * stride, row % op.rows,
                 output + i * op.size);
    }
  }

  float agreement(const float* first, const float* second, size_t size) const {
    const float score = kernels_.dot(first, second, size) / std::sqrt(float(size));
    return std::copysign(std::sqrt(std::fabs(score)), score);
  }

  static Offsets offsets(const Operation& op) { return {size_t(op.state), size_t(op.replay)}; }

  DeltaNet delta_net(const Operation& op) const {
    const size_t heads = width(op.other);
    return {size_t(op.count),   heads,           size_t(op.size), width(op.output) / heads,
            floats(op.weights), floats(op.bias), op.factor};
  }

  // Each row of the input is that of `sharers` products.
  Product product(const Operation& op, size_t sharers = 1) const {
    return {program_.format(op, width(op.input) / sharers),
            size_t(op.rows),
            program_.weights(op.weights),
            data_[op.output],
            floats(op.bias),
            op.other == kNone ? nullptr : data_[op.other]};
  }

  // Neighbours that read one input, such as queries, keys and values, run as one.
  const Operation* past_siblings(const Operation* first) const {
    return std::find_if(first + 1, end_, [&](const Operation& op) {
      return op.kind != first->kind || op.input != first->input || op.other != kNone;
    });
  }

  void multiply_siblings(const Operation* first) {
    next_ = past_siblings(first);
    products_.clear();
    for (const Operation* op = first; op < next_; ++op) products_.push_back(product(*op));
    announce_next_weights();
    multiply(kernels_, data_[first->input], rows(first->input), products_.data(), products_.size());
  }

  void multiply_sibling_experts(const Operation* first) {
    next_ = std::find_if(first + 1, past_siblings(first), [&](auto& op) {
      return op.third != first->third || op.rows != first->rows || op.count != first->count ||
             op.size != first->size;
    });
    const size_t chosen = width(first->third) / 2, parts = width(first->input) / first->size;
    experts_.clear();
    for (size_t row = 0; row < rows(first->third); ++row)
      for (const float *id = at(first->third, row), *last = id + chosen; id < last; ++id) {
        require(*id >= 0 && *id < float(first->count), "an expert lies outside its stack");
        experts_.push_back(static_cast<int32_t>(*id));
      }
    products_.clear();
    for (const Operation* op = first; op < next_; ++op) products_.push_back(product(*op, parts));
    announce_next_weights();
    multiply_experts(kernels_, data_[first->input],
                     {experts_.data(), experts_.size(), chosen / parts}, products_.data(),
                     products_.size());
  }

  void announce_next_weights() const {
    const auto next = std::find_if(next_, end_, [](auto& op) {
      return op.kind == OpCode::kProduct || op.kind == OpCode::kExperts;
    });
    if (next == end_ || next->kind == OpCode::kExperts) return;  // those are yet to be chosen
    const Product first = product(*next), last = product(past_siblings(next)[-1]);
    // Siblings that are split by NUMA node give no thread one stretch to read.
    if (first.panels != last.panels && division().node_begins.size() > 2) return;
    turn_.announce(first.panels, last.panels + last.bytes());
  }

  // The pass's sequences, with the page table of the operation's cache.
  Batch batch_of(const Operation& op) const {
    const int64_t table = program_.caches_[op.cache].table;
    require(static_cast<size_t>(table) < pass_.tables, "a page table is missing");
    Batch batch = pass_.batch;
    batch.pages += table * batch.table_length;
    return batch;
  }

  void attend(const Operation& op) const {
    const CacheShape& cache = program_.caches_[op.cache];
    const int64_t heads = program_.buffers_[op.input].width / cache.head_size;
    const AttentionShape shape{heads,
                               cache.kv_heads,
                               cache.head_size,
                               op.window,
                               op.factor,
                               op.cap,
                               op.mask == Mask::kCache,
                               {},
                               floats(op.bias),
                               op.mask == Mask::kBlock};
    const bool writes = op.other != kNone;
    intel_spec::attend(kernels_, shape, batch_of(op), pass_.caches[op.cache], data_[op.input],
                       writes ? data_[op.other] : nullptr, writes ? data_[op.third] : nullptr,
                       data_[op.output]);
  }

  // The indexer's cache is the next one.
  void attend_by_index(const Operation& op) const {
    const CacheShape& cache = program_.caches_[op.cache];
    AttentionShape shape;
    shape.heads = width(op.input) / cache.head_size, shape.kv_heads = cache.kv_heads;
    shape.head_size = cache.head_size, shape.scale = op.factor;
    const size_t size = program_.caches_[op.cache + 1].head_size;
    const Indexer indexer{
        width(op.other) / size,     size,           size_t(op.size), size_t(op.count),
        pass_.caches[op.cache + 1], data_[op.other]};
    intel_spec::attend_by_index(kernels_, shape, batch_of(op), pass_.caches[op.cache], indexer,
                                data_[op.input], data_[op.output]);
  }

  void remember(const Operation& op) const {
    AttentionShape shape;
    shape.heads = shape.kv_heads = program_.caches_[op.cache].kv_heads;
    shape.head_size = program_.caches_[op.cache].head_size;
    intel_spec::attend(kernels_, shape, batch_of(op), pass_.caches[op.cache], nullptr,
                       data_[op.output], data_[op.input], nullptr);
  }

  void sigmoid_gate(const float* gates, size_t gate_count, float* output, size_t count) const {
    if (gate_count == count) return kernels_.sigmoid_gate(gates, output, count);
    for (size_t i = 0, run = count / gate_count; i < gate_count; ++i) {
      float factor = 1;
      kernels_.sigmoid_gate(gates + i, &factor, 1);
      scale(output + i * run, run, factor);
    }
  }

  static void scale(float* values, size_t count, float factor) {
    for (size_t i = 0; i < count; ++i) values[i] *= factor;
  }

  void rank_by_sigmoid(const Operation& op, const float* logits, int32_t* experts,
                       float* shares) const {
    const size_t count = width(op.input);
    thread_local std::vector<float> scratch;
    float *sigmoids = at_least(scratch, 2 * count), *scores = sigmoids + count;
    std::fill_n(sigmoids, count, 1.0f);
    kernels_.sigmoid_gate(logits, sigmoids, count);
    for (size_t i = 0; i < count; ++i)
      scores[i] = sigmoids[i] + (op.bias == kNone ? 0 : floats(op.bias)[i]);
    kernels_.rank(scores, count, op.size, experts, nullptr);
    for (int64_t i = 0; i < op.size; ++i) shares[i] = sigmoids[experts[i]];
  }

  void route(const Operation& op, const float* logits, float* output) const {
    const size_t chosen = op.size;
    thread_local std::vector<int32_t> scratch;
    int32_t* experts = at_least(scratch, chosen);
    float *shares = output + chosen, sum = 0;
    if (op.kind == OpCode::kRoute)
      kernels_.rank(logits, width(op.input), chosen, experts, shares);
    else
      rank_by_sigmoid(op, logits, experts, shares);
    for (size_t i = 0; i < chosen; ++i) sum += shares[i];
    for (size_t i = 0; i < chosen; ++i) {
      output[i] = static_cast<float>(experts[i]);
      if (op.normalizes) shares[i] /= sum;
      if (op.weights != kNone) shares[i] *= floats(op.weights)[experts[i]];
    }
  }

  static void sum_experts(const float* results, const float* route, size_t chosen, size_t count,
                          float* __restrict output) {
    std::fill_n(output, count, 0.0f);
    for (size_t expert = 0; expert < chosen; ++expert, results += count)
      for (size_t i = 0; i < count; ++i) output[i] += route[chosen + expert] * results[i];
  }

  void write_angles(const Operation& op, const int32_t* position, size_t pairs,
                    float* output) const {
    for (size_t i = 0; i < pairs; ++i) {
      const float axis = op.bias == kNone ? 0 : floats(op.bias)[i];
      const int64_t place = position[axis == 1 ? 1 : axis == 2 ? 2 : 0];
      const float angle = float(place - op.size) * floats(op.weights)[i];
      output[i] = output[pairs + i] = op.factor * portable::cos(angle);
      output[2 * pairs + i] = output[3 * pairs + i] = op.factor * portable::sin(angle);
    }
  }

  void layer_norm(const Operation& op, const float* input, float* output) const {
    const size_t size = op.size;
    double sum = 0;
    for (size_t i = 0; i < size; ++i) sum += input[i];
    const float mean = static_cast<float>(sum / static_cast<double>(size));
    for (size_t i = 0; i < size; ++i) output[i] = input[i] - mean;
    kernels_.normalize(output, floats(op.weights), op.factor, size, output);
    for (size_t i = 0; i < size; ++i) output[i] += floats(op.bias)[i];
  }

  const Program& program_;
  const Kernels& kernels_;
  const Pass& pass_;
  const TeamTurn& turn_;
  const Operation* next_ = program_.operations_.data();
  const Operation* const end_ = next_ + program_.operations_.size();
  std::vector<float*> data_;  // [buffer]
  std::vector<Product> products_;
  std::vector<int32_t> experts_;
};

void Program::run(const Pass& pass) const {
  for (size_t i = 0; i < pass.picked_count; ++i)
    require(static_cast<size_t>(pass.picked[i]) < pass.batch.tokens,
            "a picked token lies outside the pass");
  const TeamTurn turn(std::max<size_t>(pass.threads, 1), pass.threads ? pass.seats : nullptr);
  Execution(*this, pass, turn).run();
}

}  // namespace intel_spec
