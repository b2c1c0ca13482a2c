// Proves, before a program runs, that none of its operations can leave its memory.
#include <string>
#include <utility>

#include "../operations/checks.hpp"
#include "program.hpp"

namespace intel_spec {

class Checker {
 public:
  Checker(const Program& program, const Operation& operation) : program_(program), op_(operation) {}

  // No product of two or three such sizes can overflow.
  static constexpr int64_t kMostSize = 1 << 20;
  static bool is_size(int64_t value) { return value > 0 && value <= kMostSize; }

  void check() const {
    const Buffer& output = buffer(op_.output);
    switch (op_.kind) {
      case OpCode::kEmbed:
        require(!output.is_picked, "it needs a row for each token");
        return check_matrix(output.width);
      case OpCode::kAngles:
        require(!output.is_picked && output.width % 4 == 0, "its output does not fit");
        require(op_.size == 0 || is_size(op_.size), "its size does not fit");
        check_optional_floats(op_.bias, output.width / 4);
        return check_floats(op_.weights, output.width / 4);
      case OpCode::kLayerNorm:
        check_floats(op_.bias, op_.size);
        [[fallthrough]];
      case OpCode::kRmsNorm:
        require(is_size(op_.size) && output.width % op_.size == 0 && is_size(op_.count),
                "its size does not fit");
        check_alike(op_.input);
        return check_floats(op_.weights, op_.count * op_.size);
      case OpCode::kRefine:
        require(is_size(op_.size) && op_.size <= op_.rows, "its size does not fit");
        [[fallthrough]];
      case OpCode::kProduct:
        require(op_.rows == output.width, "its output does not fit");
        if (op_.other != kNone) check_alike(op_.other);
        check_optional_floats(op_.bias, op_.rows);
        return check_matrix(apart(op_.input).width);
      case OpCode::kRotate:
        require(is_size(op_.size) && output.width % op_.size == 0, "its size does not fit");
        return require(apart(op_.input).width <= 2 * op_.size, "it has too many angles");
      case OpCode::kAttend:
        return check_attention();
      case OpCode::kAttendByIndex:
        return check_indexer();
      case OpCode::kEmbedNgrams:
        require(!output.is_picked && is_size(op_.size) && output.width % op_.size == 0 &&
                    is_size(op_.count) && (op_.state == 0 || is_size(op_.state)),
                "its size does not fit");
        return check_matrix(op_.size, op_.count, INT32_MAX / op_.count);
      case OpCode::kAgree:
        return require(is_size(op_.size) && apart(op_.input).width == op_.size * output.width &&
                           apart(op_.other).width == op_.size * output.width,
                       "its input does not fit");
      case OpCode::kGate:
      case OpCode::kLimitedGate:
      case OpCode::kMultiply:
      case OpCode::kAdd:
        apart(op_.input);
        [[fallthrough]];
      case OpCode::kScale:
        return check_alike(op_.input);
      case OpCode::kGelu:
      case OpCode::kSquaredRelu:
      case OpCode::kCap:
      case OpCode::kCount:
        return;
      case OpCode::kSharpen:
        return require(!output.is_picked && op_.size > 0, "its size does not fit");
      case OpCode::kWeigh:
        head_size(output);
        return check_floats(op_.weights, op_.count);
      case OpCode::kPick:
        require(output.is_picked && !buffer(op_.input).is_picked, "its rows do not fit");
        return require(buffer(op_.input).width == output.width, "its output does not fit");
      case OpCode::kInsert:
        return require(!output.is_picked, "it needs a row for each token");
      case OpCode::kSlice:
        return require(op_.size >= 0 && op_.size <= head_size(apart(op_.input)) - head_size(output),
                       "its input does not fit");
      case OpCode::kReorder:
        require(is_size(op_.size) && output.width % op_.size == 0, "its size does not fit");
        require(apart(op_.input).width == output.width, "its input does not fit");
        check_optional_floats(op_.bias, op_.size);
        return check_floats(op_.weights, op_.size);
      case OpCode::kHadamard:
        return require(
            is_size(op_.size) && output.width % op_.size == 0 && !(op_.size & (op_.size - 1)),
            "its size does not fit");
      case OpCode::kSigmoidGate:
        return require(op_.input == op_.output || output.width % apart(op_.input).width == 0,
                       "its input does not fit");
      case OpCode::kConvolve:
        require(!output.is_picked && is_size(op_.size), "its size does not fit");
        require(apart(op_.input).width == output.width, "its input does not fit");
        check_optional_floats(op_.bias, output.width);
        return check_floats(op_.weights, op_.size * output.width);
      case OpCode::kRecur:
        require(apart(op_.third).width == apart(op_.other).width, "its heads do not fit");
        [[fallthrough]];
      case OpCode::kScan:
        return check_recurrence();
      case OpCode::kRouteBySigmoid:
        check_optional_floats(op_.bias, buffer(op_.input).width);
        [[fallthrough]];
      case OpCode::kRoute:
        require(
            is_size(op_.size) && output.width == 2 * op_.size && op_.size <= apart(op_.input).width,
            "its size does not fit");
        return check_optional_floats(op_.weights, buffer(op_.input).width);
      case OpCode::kExperts:
        return check_experts();
      case OpCode::kJoin:
        return require(
            head_size(apart(op_.input)) + head_size(apart(op_.other)) == head_size(output),
            "its input does not fit");
      case OpCode::kRemember:
        require(!output.is_picked && output.width == cache().kv_heads * cache().head_size,
                "its heads do not fit");
        return check_alike(op_.input);
      case OpCode::kCombine:
        return require(apart(op_.input).width == chosen() * output.width, "its input does not fit");
    }
    require(false, "its kind is unknown");
  }

 private:
  const Buffer& buffer(int64_t index) const {
    require(static_cast<size_t>(index) < program_.buffers_.size(), "a buffer does not exist");
    return program_.buffers_[index];
  }

  // Another buffer than the output, with as many rows.
  const Buffer& apart(int64_t index) const {
    require(index != op_.output, "it cannot work in place");
    require(buffer(index).is_picked == buffer(op_.output).is_picked, "its rows do not fit");
    return buffer(index);
  }

  // Of a buffer that has `count` heads.
  int64_t head_size(const Buffer& whole) const {
    require(op_.count > 0 && whole.width % op_.count == 0, "its heads do not fit");
    return whole.width / op_.count;
  }

  void check_alike(int64_t index) const {
    if (index != op_.output)
      require(apart(index).width == buffer(op_.output).width, "its input does not fit");
  }

  void check_bytes(int64_t offset, size_t bytes) const {
    const size_t start = Program::start_of(offset), total = program_.blob_of(offset).bytes;
    require(start <= total && bytes <= total - start, "its weights lie outside the blob");
    require(start % alignof(float) == 0, "its weights are not aligned");
  }

  void check_floats(int64_t offset, int64_t count) const {
    require(count > 0 && count <= kMostSize * kMostSize, "its size does not fit");
    check_bytes(offset, count * sizeof(float));
  }

  void check_optional_floats(int64_t offset, int64_t count) const {
    if (offset != kNone) check_floats(offset, count);
  }

  // How many experts each token has.
  int64_t chosen() const {
    require(apart(op_.third).width % 2 == 0, "its routes do not fit");
    return buffer(op_.third).width / 2;
  }

  // `size` is a matrix's inputs, of which a token has one row for all its experts, or one for each.
  void check_experts() const {
    const int64_t width = apart(op_.input).width;
    require(is_size(op_.size) && is_size(op_.count) && is_size(op_.rows) && op_.other == kNone,
            "its size does not fit");
    require(width == op_.size || width == chosen() * op_.size, "its input does not fit");
    require(buffer(op_.output).width == chosen() * op_.rows, "its output does not fit");
    check_optional_floats(op_.bias, op_.count * op_.rows);
    check_matrix(op_.size, op_.count);
  }

  // `size` is that of a key.
  void check_recurrence() const {
    const int64_t heads = apart(op_.other).width, values = buffer(op_.output).width;
    require(!buffer(op_.output).is_picked && is_size(op_.size) && is_size(op_.count),
            "its size does not fit");
    require(heads % op_.count == 0 && values % heads == 0 &&
                apart(op_.input).width == 2 * op_.count * op_.size + values,
            "its heads do not fit");
    check_floats(op_.weights, heads);
    check_floats(op_.bias, heads);
  }

  void check_matrix(int64_t inputs, int64_t count = 1, int64_t most_rows = kMostSize) const {
    require(is_weight_type(op_.type), "its weights have an unknown type");
    require(
        op_.rows > 0 && op_.rows <= most_rows && is_size(op_.group) && op_.group % kMinBlock == 0,
        "its matrix has no valid size");
    if (const Coding* coding = weight_type(op_.type).coding) {
      require(size_t(op_.group) == coding->group && inputs % op_.group == 0,
              "its groups are not those of its type");
      if (coding->has_grid()) check_bytes(op_.grid, coding->grid_bytes());
    }
    const WeightFormat format = program_.format(op_, inputs);
    require(format.type.family == Family::kFloats ||
                format.groups() * format.group - format.inputs <= format.block(),
            "its last group has too much padding");
    const size_t bytes = ceil_div(op_.rows, kLanes) * format.panel_bytes();
    check_bytes(op_.weights, (count - 1) * round_up(bytes, kLineBytes) + bytes);
  }

  const CacheShape& cache() const {
    require(static_cast<size_t>(op_.cache) < program_.caches_.size(), "its cache does not exist");
    return program_.caches_[op_.cache];
  }

  void check_attention() const {
    const int64_t width = cache().kv_heads * cache().head_size;
    require(!buffer(op_.output).is_picked && op_.window >= 0, "its rows do not fit");
    require(apart(op_.input).width % width == 0 &&
                (op_.other == kNone ||
                 (apart(op_.other).width == width && apart(op_.third).width == width)),
            "its heads do not fit");
    check_alike(op_.input);
    check_optional_floats(op_.bias, buffer(op_.input).width / cache().head_size);
  }

  void check_indexer() const {
    require(apart(op_.input).width % (cache().kv_heads * cache().head_size) == 0,
            "its heads do not fit");
    check_alike(op_.input);
    require(size_t(op_.cache) + 1 < program_.caches_.size(), "its indexer has no cache");
    const CacheShape& index = program_.caches_[op_.cache + 1];
    const int64_t width = apart(op_.other).width;
    require(index.kv_heads == 1 && index.table == cache().table && width % index.head_size == 0 &&
                size_t(width / index.head_size) <= kMaxQueries,
            "its indexer does not fit");
    require(!buffer(op_.output).is_picked && is_size(op_.size) && is_size(op_.count),
            "its size does not fit");
  }

  const Program& program_;
  const Operation& op_;
};

Program::Program(const Kernels& kernels, std::vector<Operation> operations,
                 std::vector<Buffer> buffers, std::vector<CacheShape> caches, Blob own,
                 Blob borrowed)
    : kernels_(kernels),
      operations_(std::move(operations)),
      buffers_(std::move(buffers)),
      caches_(std::move(caches)),
      own_(own),
      borrowed_(borrowed) {
  for (const Blob& blob : {own, borrowed})
    require(reinterpret_cast<uintptr_t>(blob.data) % alignof(float) == 0,
            "the blob is not aligned");
  for (const Buffer& each : buffers_)
    require(Checker::is_size(each.width), "a buffer has no valid width");
  for (const CacheShape& each : caches_)
    require(Checker::is_size(each.kv_heads) && Checker::is_size(each.head_size),
            "a cache has no valid shape");
  for (size_t i = 0; i < operations_.size(); ++i) try {
      Checker(*this, operations_[i]).check();
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument("operation " + std::to_string(i) + ": " + error.what());
    }
}

}  // namespace intel_spec
