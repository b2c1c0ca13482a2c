// The definition of every weight and product, in plain loops.
#include "kernels.hpp"
#include "scalar.hpp"

namespace intel_spec {
namespace {

template <class Number>
Number of_row(const uint8_t* numbers, size_t row) {
  Number number;
  memcpy(&number, numbers + row * sizeof number, sizeof number);
  return number;
}

float from_fp8(uint8_t byte) {
  return from_half(static_cast<Half>((byte & 0x80) << 8 | (byte & 0x7f) << 7));
}

// A weight, or the sum of a group, is (integer - zero point) * scale - offset.
struct IntegerHeader {
  float scale, zero_point, offset;

  IntegerHeader(const WeightFormat& format, const uint8_t* header, size_t row) {
    const bool has_offsets = format.type.has_offsets;
    scale = has_offsets ? of_row<float>(header, row) : from_half(of_row<Half>(header, row));
    zero_point = has_offsets ? 0 : of_row<uint8_t>(header + kZeroPointsOffset, row);
    offset = has_offsets ? of_row<float>(header, kLanes + row) : 0;
  }
};

int integer_at(const WeightFormat& format, const uint8_t* header, size_t row, size_t input) {
  const uint8_t byte = header[format.header_bytes() + format.weight_offset(row, input)];
  return format.type.bits == 8 ? byte : byte >> format.nibble_shift(input) & 15;
}

float integer_product(const WeightFormat& format, const uint8_t* panel, size_t row,
                      const Activations& slab, size_t token) {
  const size_t size = format.block(), blocks = format.group / size;
  float total = 0;
  for (size_t group = 0; group < format.groups(); ++group) {
    const uint8_t* header = panel + group * format.group_bytes();
    float sum = 0;
    for (size_t block = 0; block < blocks; ++block) {
      const size_t place = (group * blocks + block) * slab.tokens + token;
      const uint8_t* values = slab.values + place * format.activation_bytes();
      int32_t product = 0;
      for (size_t i = 0; i < size; ++i)
        product += integer_at(format, header, row, block * size + i) *
                   (format.type.bits == 8 ? of_row<int16_t>(values, i) : of_row<int8_t>(values, i));
      sum = fmaf(static_cast<float>(product), slab.scales[place], sum);
    }
    const IntegerHeader own(format, header, row);
    const float inputs = slab.sums[group * slab.tokens + token];
    total = format.type.has_offsets ? fmaf(own.offset, -inputs, fmaf(sum, own.scale, total))
                                    : fmaf(fmaf(own.zero_point, -inputs, sum), own.scale, total);
  }
  return total;
}

float float_at(const WeightFormat& format, const uint8_t* header, size_t row, size_t input) {
  const uint8_t* weights = header + format.header_bytes();
  const size_t at = input * kLanes + row;
  switch (format.type.floats) {
    case Float::kF16:
      return from_half(of_row<Half>(weights, at));
    case Float::kBf16:
      return bit_cast<float>(uint32_t{of_row<uint16_t>(weights, at)} << 16);
    case Float::kFp8:
      return from_fp8(weights[at]);
    case Float::kF32:
      break;
  }
  return of_row<float>(weights, at);
}

float float_product(const WeightFormat& format, const uint8_t* panel, size_t row,
                    const Activations& slab, size_t token) {
  float total = 0;
  for (size_t group = 0, at = 0; group < format.groups(); ++group) {
    const uint8_t* header = panel + group * format.group_bytes();
    float sum = 0;
    for (size_t i = 0; i < format.group; ++i, ++at) {
      const size_t place = (at / kMinBlock * slab.tokens + token) * kMinBlock + at % kMinBlock;
      sum = fmaf(float_at(format, header, row, i), of_row<float>(slab.values, place), sum);
    }
    total = fmaf(sum, of_row<float>(header, row), total);
  }
  return total;
}

// A row's values of one field.
void read_field(const uint8_t* field, size_t count, size_t bits, size_t row, uint16_t* values) {
  memset(values, 0, count * sizeof *values);
  for (size_t done = 0, width; done < bits; done += width, field += field_bytes(count, width)) {
    width = first_plane(bits - done);
    for (size_t i = 0; i < count; ++i) {
      const size_t bit = i / 4 * width;
      const uint8_t byte = field[bit / 8 * kLineBytes + 4 * row + i % 4];
      values[i] |= (byte >> bit % 8 & ((1 << width) - 1)) << done;
    }
  }
}

void read_grid_codes(const WeightFormat& format, const uint8_t* field, size_t row,
                     uint16_t* codes) {
  const Coding& coding = *format.type.coding;
  const size_t vector = coding.vector(), mask = (1 << coding.low_bits()) - 1;
  uint16_t indices[kMostGroup];
  read_field(field, coding.group / vector, coding.index_bits, row, indices);
  for (size_t i = 0; i < coding.group; ++i) {
    constexpr size_t kNibbleOf[] = {0, 2, 1, 3};
    const size_t shift = 4 * kNibbleOf[i % 4] + i % vector / 4 * 2;
    codes[i] = format.grid[indices[i / vector]] >> shift & mask;
  }
}

void read_trits(const uint8_t* lines, size_t row, uint16_t* codes) {
  for (size_t half = 0; half < 2; ++half)
    for (size_t at = 0, word = 0; at < kMostGroup / 4; ++at) {
      if (at % kPairsInWord == 0)
        word = of_row<uint16_t>(lines + at / kPairsInWord * kLineBytes, 2 * row + half);
      word = word % 65536 * 9;
      const size_t input = at / 4 * 16 + at % 2 * 8 + 2 * half + at / 2 % 2;
      codes[input] = word / 65536 % 3;
      codes[input + 4] = word / 65536 / 3;
    }
}

// One group of one row of a coded type.
struct CodedRow {
  uint16_t codes[kMostGroup];
  float scales[kMostParts], offsets[kMostParts];

  CodedRow(const WeightFormat& format, const uint8_t* panel, size_t number, size_t row) {
    const Coding& coding = *format.type.coding;
    const uint8_t* group = panel + coding.groups_at() + number * coding.group_bytes();
    read_scales(coding, panel, group, row);
    switch (coding.codes) {
      case Codes::kPlain:
        read_field(group + coding.codes_at(), coding.group, coding.bits, row, codes);
        break;
      case Codes::kGrid:
        read_grid_codes(format, group + coding.codes_at(), row, codes);
        break;
      case Codes::kTrits:
        read_trits(group + coding.codes_at(), row, codes);
    }
    if (!coding.top_sharers) return;
    uint16_t top_bits[kMostGroup];
    read_field(group + coding.top_bits_at(), coding.group / coding.top_sharers, 1, row, top_bits);
    for (size_t i = 0; i < coding.group; ++i)
      codes[i] |= top_bits[i / coding.top_sharers] << (coding.bits - 1);
  }

  void read_scales(const Coding& coding, const uint8_t* panel, const uint8_t* group, size_t row) {
    const Parts& parts = coding.parts;
    const size_t count = coding.part_count();
    const auto half = [&](size_t which) {
      return from_half(of_row<Half>(group, which * kLanes + row));
    };
    uint16_t values[2 * kMostParts];
    read_field(group + coding.scales_at(), coding.scale_count(), parts.bits, row, values);
    for (size_t part = 0; part < count; ++part) {
      offsets[part] = parts.has_offsets ? half(1) * (parts.bits ? values[count + part] : 1) : 0;
      switch (parts.factor) {
        case Factor::kHalf:
          scales[part] =
              parts.bits ? fmaf(values[part], half(0) * parts.step, half(0) * parts.base) : half(0);
          break;
        case Factor::kExponent:
          scales[part] = bit_cast<float>(uint32_t{group[row]} << 23) * parts.base;
          break;
        case Factor::kFp8:
          scales[part] =
              from_fp8(group[part * kLanes + row]) * (of_row<float>(panel, row) * parts.base);
      }
    }
  }
};

// For all the slab's tokens, so that the row is decoded once.
void coded_products(const WeightFormat& format, const uint8_t* panel, size_t row,
                    const Activations& slab, PanelResult& results) {
  const Coding& coding = *format.type.coding;
  const size_t size = coding.parts.inputs;
  const CodedInputs* inputs = reinterpret_cast<const CodedInputs*>(slab.values);
  for (size_t token = 0; token < slab.tokens; ++token) results[token][row] = 0;
  for (size_t group = 0; group < format.groups(); ++group) {
    const CodedRow own(format, panel, group, row);
    for (size_t first = 0, part = 0; first < coding.group; first += size, ++part)
      for (size_t token = 0; token < slab.tokens; ++token) {
        const CodedInputs& block =
            inputs[(group * coding.group + first) / kMinBlock * slab.tokens + token];
        int32_t sum = 0;
        for (size_t i = first; i < first + size; ++i)
          sum += coding.level(own.codes[i]) * block.values[i % kMinBlock];
        float& total = results[token][row];
        total = fmaf(static_cast<float>(sum), own.scales[part] * block.scale, total);
        if (coding.parts.has_offsets)
          total = fmaf(own.offsets[part], -block.sums[first % kMinBlock / size], total);
      }
  }
}

void unpack_group(const WeightFormat& format, const uint8_t* panel, size_t group, size_t row,
                  float* weights) {
  const size_t count = smaller(format.group, format.inputs - group * format.group);
  const uint8_t* header = panel + group * format.group_bytes();
  switch (format.type.family) {
    case Family::kIntegers: {
      const IntegerHeader own(format, header, row);
      for (size_t i = 0; i < count; ++i)
        weights[i] = (integer_at(format, header, row, i) - own.zero_point) * own.scale - own.offset;
      return;
    }
    case Family::kFloats:
      for (size_t i = 0; i < count; ++i)
        weights[i] = float_at(format, header, row, i) * of_row<float>(header, row);
      return;
    case Family::kCoded: {
      const Coding& coding = *format.type.coding;
      const CodedRow own(format, panel, group, row);
      for (size_t part = 0, i = 0; i < count; ++part)
        for (const size_t end = i + coding.parts.inputs; i < end; ++i)
          weights[i] = coding.level(own.codes[i]) * own.scales[part] - own.offsets[part];
    }
  }
}

}  // namespace

void multiply_plainly(const WeightFormat& format, const uint8_t* panels, size_t count,
                      const Activations& slab, PanelResult* results) {
  const auto product = format.type.family == Family::kFloats ? float_product : integer_product;
  for (size_t panel = 0; panel < count; ++panel, panels += format.panel_bytes())
    for (size_t row = 0; row < kLanes; ++row)
      if (format.type.family == Family::kCoded)
        coded_products(format, panels, row, slab, results[panel]);
      else
        for (size_t token = 0; token < slab.tokens; ++token)
          results[panel][token][row] = product(format, panels, row, slab, token);
}

void unpack_row(const WeightFormat& format, const uint8_t* panels, size_t row, float* result) {
  const uint8_t* panel = panels + row / kLanes * format.panel_bytes();
  for (size_t group = 0; group < format.groups(); ++group)
    unpack_group(format, panel, group, row % kLanes, result + group * format.group);
}

}  // namespace intel_spec
