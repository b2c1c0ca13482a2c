// Runs a checked program over one pass.
#include <cmath>
#include <cstring>

#include "../operations/checks.hpp"
#include "../operations/linear.hpp"
#include "../operations/parallel.hpp"
#include "program.hpp"
#include "team.hpp"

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
    float* next = at_least(scratch, total);
    for (size_t i = 0; i < program.buffers_.size(); next += own_floats(i++))
      data_.push_back(pass.results[i] ? pass.results[i] : next);
  }

  void run() {
    const std::vector<Operation>& operations = program_.operations_;
    for (const Operation *op = operations.data(), *end = op + operations.size(); op < end;) {
      if (op->kind == Kind::kProduct) {
        op = multiply_siblings(op, end);
      } else if (op->kind == Kind::kRefine) {
        refine(kernels_, data_[op->input], rows(op->input), product(*op), op->size);
        ++op;
      } else if (op->kind == Kind::kAttend) {
        attend(*op++);
      } else {
        for_each_token(rows(op->output), width(op->output), [&](size_t row) { apply(*op, row); });
        ++op;
      }
    }
  }

 private:
  size_t width(size_t buffer) const { return program_.buffers_[buffer].width; }
  size_t rows(size_t buffer) const {
    return program_.buffers_[buffer].is_picked ? pass_.picked_count : pass_.batch.tokens;
  }
  float* at(size_t buffer, size_t row) const { return data_[buffer] + row * width(buffer); }
  const float* floats(int64_t offset) const {
    return offset == kNone ? nullptr : reinterpret_cast<const float*>(program_.blob_ + offset);
  }

  Product product(const Operation& op) const {
    return {op.format(width(op.input)),
            width(op.output),
            program_.blob_ + op.weights,
            data_[op.output],
            floats(op.bias),
            op.other == kNone ? nullptr : data_[op.other]};
  }

  // Neighbours that read one input, such as queries, keys and values, run as one.
  static const Operation* past_siblings(const Operation* first, const Operation* end) {
    return std::find_if(first + 1, end, [&](const Operation& op) {
      return op.kind != Kind::kProduct || op.input != first->input || op.other != kNone;
    });
  }

  const Operation* multiply_siblings(const Operation* first, const Operation* end) {
    const Operation* past = past_siblings(first, end);
    products_.clear();
    for (const Operation* op = first; op < past; ++op) products_.push_back(product(*op));
    announce_next_weights(past, end);
    multiply(kernels_, data_[first->input], rows(first->input), products_.data(), products_.size());
    return past;
  }

  void announce_next_weights(const Operation* from, const Operation* end) const {
    const auto next = std::find_if(from, end, [](auto& op) { return op.kind == Kind::kProduct; });
    if (next == end) return;
    const Product first = product(*next), last = product(past_siblings(next, end)[-1]);
    turn_.announce(first.panels, last.panels + last.bytes());
  }

  void attend(const Operation& op) const {
    const auto [kv_heads, head_size] = program_.caches_[op.cache];
    const int64_t heads = program_.buffers_[op.input].width / head_size;
    const AttentionShape shape{heads, kv_heads, head_size, op.window, op.factor, op.cap, false, {}};
    intel_spec::attend(kernels_, shape, pass_.batch, pass_.caches[op.cache], data_[op.input],
                       data_[op.other], data_[op.third], data_[op.output]);
  }

  // The operations that make each row from one row.
  void apply(const Operation& op, size_t row) const {
    const size_t count = width(op.output), size = op.size;
    float* output = at(op.output, row);
    const auto input = [&] { return at(op.input, row); };
    const auto combine = [&](auto formula) {
      const float* values = input();
      for (size_t i = 0; i < count; ++i) output[i] = formula(output[i], values[i]);
    };
    switch (op.kind) {
      case Kind::kEmbed:
        require(pass_.token_ids[row] >= 0 && pass_.token_ids[row] < op.rows,
                "a token lies outside the vocabulary");
        return unpack_row(op.format(count), program_.blob_ + op.weights, pass_.token_ids[row],
                          output);
      case Kind::kAngles:
        return write_angles(op, static_cast<float>(pass_.positions[row]), count / 4, output);
      case Kind::kRmsNorm:
        for (size_t i = 0; i < count; i += size)
          kernels_.normalize(input() + i, floats(op.weights), op.factor, size, output + i);
        return;
      case Kind::kLayerNorm:
        for (size_t i = 0; i < count; i += size) layer_norm(op, input() + i, output + i);
        return;
      case Kind::kRotate:
        for (size_t i = 0, turned = width(op.input) / 2; i < count; i += size)
          kernels_.rotate(output + i, input(), input() + turned, turned / 2 * 2);
        return;
      case Kind::kGate:
        return kernels_.gate(input(), output, count);
      case Kind::kGelu:
        return kernels_.gelu(output, count);
      case Kind::kMultiply:
        return combine([](float own, float given) { return own * given; });
      case Kind::kAdd:
        return combine([&](float own, float given) { return own + op.factor * given; });
      case Kind::kScale:
        return combine([&](float, float given) { return op.factor * given; });
      case Kind::kCap:
        return kernels_.cap(output, count, op.cap);
      case Kind::kPick:
        std::memcpy(output, at(op.input, pass_.picked[row]), count * sizeof(float));
        return;
      case Kind::kProduct:
      case Kind::kRefine:
      case Kind::kAttend:
        return;
    }
  }

  void write_angles(const Operation& op, float position, size_t pairs, float* output) const {
    for (size_t i = 0; i < pairs; ++i) {
      const float angle = position * floats(op.weights)[i];
      output[i] = output[pairs + i] = op.factor * std::cos(angle);
      output[2 * pairs + i] = output[3 * pairs + i] = op.factor * std::sin(angle);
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
  std::vector<float*> data_;  // [buffer]
  std::vector<Product> products_;
};

void Program::run(const Pass& pass) const {
  for (size_t i = 0; i < pass.picked_count; ++i)
    require(static_cast<size_t>(pass.picked[i]) < pass.batch.tokens,
            "a picked token lies outside the pass");
  const TeamTurn turn(std::max<size_t>(pass.threads, 1));
  Execution(*this, pass, turn).run();
}

}  // namespace intel_spec
