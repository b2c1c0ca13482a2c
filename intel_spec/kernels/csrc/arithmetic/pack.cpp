#include "kernels.hpp"
#include "scalar.hpp"

namespace intel_spec {
namespace {

// Panels hold 8-bit weights signed and 4-bit weights unsigned. Flipping the top bit converts
// between the two, and moving the zero point by the same amount keeps every difference.
int sign_shift(const WeightFormat& format, bool is_signed) {
  if (format.bits == 8) return is_signed ? 0 : -128;
  return is_signed ? 8 : 0;
}

template <size_t Bits>
void pack_weights(const uint8_t* source, size_t first, size_t count, uint8_t flip, size_t lane,
                  uint8_t* weights) {
  constexpr WeightFormat format{Bits, 0, 0};
  for (size_t i = 0, index = first; i < count; ++i, ++index) {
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
  const auto pack_group = format.bits == 8 ? pack_weights<8> : pack_weights<4>;
  for (size_t group = 0, groups = format.groups(); group < groups; ++group) {
    uint8_t* header = panel + group * format.group_bytes();
    reinterpret_cast<Half*>(header)[lane] = source.scales[row * groups + group];
    header[kZeroPointsOffset + lane] =
        static_cast<uint8_t>(source.zero_points[row * groups + group] + shift);
    const size_t start = group * format.group;
    pack_group(source.weights, row * format.inputs + start,
               smaller(format.group, format.inputs - start), flip, lane,
               header + kGroupHeaderBytes);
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
