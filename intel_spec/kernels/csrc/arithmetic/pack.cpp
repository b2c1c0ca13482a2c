#include "kernels.hpp"
#include "scalar.hpp"

namespace intel_spec {
namespace {

// Panels hold unsigned weights. Flipping the top bit makes a signed one so, and moving the zero
// point by the same amount keeps every difference.
int sign_shift(const WeightFormat& format, bool is_signed) {
  return is_signed ? 1 << (format.type.bits - 1) : 0;
}

// Moves four nibbles into the low halves of four bytes.
uint32_t spread_nibbles(uint32_t nibbles) {
  nibbles = (nibbles | nibbles << 8) & 0x00ff00ff;
  return (nibbles | nibbles << 4) & 0x0f0f0f0f;
}

// Packs as many inputs as go a word at a time, and returns their number.
template <size_t Bits>
size_t pack_words(const uint8_t* source, size_t count, uint8_t flip, size_t lane,
                  uint8_t* weights) {
  constexpr WeightFormat format{Bits == 8 ? kInt8 : kInt4, 0, 0};
  constexpr size_t kInputs = 32 / Bits;
  for (size_t i = 0; i + kInputs <= count; i += kInputs, source += sizeof(uint32_t)) {
    uint32_t word;
    memcpy(&word, source, sizeof word);
    word ^= flip * (Bits == 8 ? 0x01010101u : 0x11111111u);
    word = Bits == 8 ? (word & 0xff0000ff) | (word >> 8 & 0xff00) | (word << 8 & 0xff0000)
                     : spread_nibbles(word & 0xffff) | spread_nibbles(word >> 16) << 4;
    memcpy(weights + format.weight_offset(lane, i), &word, sizeof word);
  }
  return count / kInputs * kInputs;
}

template <size_t Bits>
void pack_weights(const uint8_t* source, size_t first, size_t count, uint8_t flip, size_t lane,
                  uint8_t* weights) {
  constexpr WeightFormat format{Bits == 8 ? kInt8 : kInt4, 0, 0};
  const bool starts_a_byte = first * Bits % 8 == 0;
  const size_t done =
      starts_a_byte ? pack_words<Bits>(source + first * Bits / 8, count, flip, lane, weights) : 0;
  for (size_t i = done, index = first + done; i < count; ++i, ++index) {
    uint8_t& byte = weights[format.weight_offset(lane, i)];
    if constexpr (Bits == 8)
      byte = source[index] ^ flip;
    else
      byte |= ((source[index / 2] >> index % 2 * 4 & 15) ^ flip) << format.nibble_shift(i);
  }
}

void pack_row(const WeightFormat& format, const SourceMatrix& source, size_t row, size_t lane,
              uint8_t* panel) {
  const int shift = sign_shift(format, source.is_signed);
  const auto flip = static_cast<uint8_t>(shift);
  const auto pack_group = format.type.bits == 8 ? pack_weights<8> : pack_weights<4>;
  for (size_t group = 0, groups = format.groups(); group < groups; ++group) {
    uint8_t* header = panel + group * format.group_bytes();
    const size_t at = row * groups + group;
    if (format.type.has_offsets) {
      const float scale = static_cast<const float*>(source.scales)[at];
      reinterpret_cast<float*>(header)[lane] = scale;
      reinterpret_cast<float*>(header)[kLanes + lane] =
          static_cast<const float*>(source.zero_points)[at] + shift * scale;
    } else {
      reinterpret_cast<Half*>(header)[lane] = static_cast<const Half*>(source.scales)[at];
      header[kZeroPointsOffset + lane] =
          static_cast<uint8_t>(static_cast<const int16_t*>(source.zero_points)[at] + shift);
    }
    const size_t start = group * format.group;
    pack_group(source.weights, row * format.inputs + start,
               smaller(format.group, format.inputs - start), flip, lane,
               header + format.header_bytes());
  }
}

}  // namespace

void pack(const WeightFormat& format, const SourceMatrix& source, const int64_t* rows, size_t count,
          uint8_t* panels) {
  for (size_t i = 0; i < count; ++i)
    pack_row(format, source, static_cast<size_t>(rows[i]), i % kLanes,
             panels + i / kLanes * format.panel_bytes());
}

}  // namespace intel_spec
