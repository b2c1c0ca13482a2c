// The coded types, in which a weight is a few bits that stand for a small integer. They are those
// of GGUF, with the same numbers in about as many bits, but laid out for sixteen rows at once.
//
// A group of a panel is a header and then up to three fields, each a list of values for every row:
//
//   factors [count][16 rows] | the parts' scales, then their offsets | codes | their top bits
//
// A field is split into planes of 8, 4, 2 and 1 bits, from the low bits on. A plane is lines of
// [16 rows][4 bytes]. Values 4k to 4k + 3 are a step: they lie in a row's four bytes, and the
// steps fill a line from its low bits up. So one shift and one mask give a step of all the rows.
//
//   weight = level(code) * factor * (base + step * scale) - second factor * offset
#pragma once

#include <cstddef>
#include <cstdint>

namespace intel_spec {

using std::size_t;

constexpr size_t kLineBytes = 64;

// Every instruction set computes on vectors of this many lanes.
constexpr size_t kLanes = 16;

constexpr size_t kMinBlock = 32;  // the fewest inputs that share an activation scale
constexpr size_t kBlockSteps = kMinBlock / 4;
constexpr size_t kMostGroup = 256, kMostParts = 16;

constexpr size_t first_plane(size_t bits) {
  return bits >= 8 ? 8 : bits >= 4 ? 4 : bits >= 2 ? 2 : 1;
}
constexpr size_t field_bytes(size_t count, size_t bits) { return kLanes * count * bits / 8; }

// The integer that each code stands for: itself less the zero, or its entry in a table.
struct Levels {
  int zero;  // minus the lowest, so that adding it gives an unsigned byte
  bool has_table = false;
  int8_t table[16] = {};
};

enum class Factor {
  kHalf,      // one, and with offsets a second
  kExponent,  // a byte that stands for a power of two
  kFp8,       // an E4M3 byte for each part. The panel begins with one more factor, an f32
};

// Inputs of a group that share a scale, which has no bits if the factor says it all.
struct Parts {
  size_t inputs = kMinBlock, bits = 0;
  float base = 1, step = 0;
  bool has_offsets = false;
  Factor factor = Factor::kHalf;
};

// How the codes are held, but for a top bit that is held apart.
enum class Codes {
  kPlain,
  kGrid,  // an index names a vector of codes
  // Each uint16 of a row's line has five pairs of trits, as the digits of a fraction in base 9.
  // They are the nibbles of a plane of 2 bits, in the order of its lines. Grids of trits with over
  // 512 entries are held so too, which takes about a sixth more bytes and half the time.
  kTrits,
};

constexpr size_t kPairsInWord = 5, kTritLines = 13;

struct Coding {
  const char* name;
  size_t group, bits;
  Levels levels;
  Parts parts = {};
  Codes codes = Codes::kPlain;
  size_t top_sharers = 0;  // the weights that share a top bit, if those are held apart
  size_t index_bits = 0;

  constexpr bool has_grid() const { return codes == Codes::kGrid; }
  // The width of the plane in which codes lie once they are expanded, without a top bit.
  constexpr size_t low_bits() const { return codes == Codes::kPlain || bits == 4 ? bits : 2; }
  // An entry of the grid is a uint16. Its nibbles 0, 2, 1 and 3 have the elements 0 to 3, and in
  // a vector of 8 also the elements 4 to 7, in their upper halves.
  constexpr size_t vector() const { return 16 / low_bits(); }
  // Gathers read four bytes at a time.
  constexpr size_t grid_bytes() const { return (size_t{2} << index_bits) + 2; }

  constexpr int level(size_t code) const {
    return levels.has_table ? levels.table[code] : static_cast<int>(code) - levels.zero;
  }
  constexpr int largest_byte() const {
    int largest = 0;
    for (size_t code = 0; code < size_t{1} << bits; ++code)
      if (level(code) > largest) largest = level(code);
    return largest + levels.zero;
  }

  constexpr size_t part_count() const { return group / parts.inputs; }
  constexpr size_t scale_count() const { return part_count() * (parts.has_offsets ? 2 : 1); }

  // Where each begins, from the start of a panel and then from that of a group.
  constexpr size_t groups_at() const { return parts.factor == Factor::kFp8 ? kLineBytes : 0; }
  constexpr size_t scales_at() const {
    switch (parts.factor) {
      case Factor::kExponent:
        return kLanes;
      case Factor::kFp8:
        return kLanes * part_count();
      case Factor::kHalf:
        break;
    }
    return field_bytes(parts.has_offsets ? 2 : 1, 16);
  }
  constexpr size_t codes_at() const { return scales_at() + field_bytes(scale_count(), parts.bits); }
  constexpr size_t top_bits_at() const {
    switch (codes) {
      case Codes::kGrid:
        return codes_at() + field_bytes(group / vector(), index_bits);
      case Codes::kTrits:
        return codes_at() + kTritLines * kLineBytes;
      case Codes::kPlain:
        break;
    }
    return codes_at() + field_bytes(group, bits);
  }
  constexpr size_t group_bytes() const {
    return top_bits_at() + (top_sharers ? field_bytes(group / top_sharers, 1) : 0);
  }
};

// An E4M3 byte moved into the bits of an f16 stands for this share of its value.
constexpr float kFp8Share = 1.0f / 256;

// Twice each value of E2M1.
constexpr Levels kFp4{12, true, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
constexpr Levels kIq4{
    127, true, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
constexpr Levels kIq3S{15, true, {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};
constexpr Levels kIq3Xxs{
    62, true, {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}};
constexpr Levels kIq2{43, true, {8, 25, 43, 0, -8, -25, -43, 0}};
// A trit, plus or minus an eighth, in eighths.
constexpr Levels kIq1{9, true, {-7, 1, 9, 0, -9, -1, 7, 0}};

// The name, the group, a code's bits and its levels; then the parts; then how the codes are held.
inline constexpr Coding kCodings[] = {
    {"Q1_0", 128, 1, {1, true, {-1, 1}}},
    {"Q2_0", 64, 2, {1}},
    {"TQ1_0", 256, 2, {1}, {}, Codes::kTrits},
    {"TQ2_0", 256, 2, {1}},
    {"Q4_0", 32, 4, {8}},
    {"Q5_0", 32, 5, {16}},
    {"Q4_1", 32, 4, {0}, {32, 0, 1, 0, true}},
    {"Q5_1", 32, 5, {0}, {32, 0, 1, 0, true}},
    {"Q2_K", 256, 2, {0}, {16, 4, 0, 1, true}},
    {"Q3_K", 256, 3, {4}, {16, 6, -32, 1}},
    {"Q4_K", 256, 4, {0}, {32, 6, 0, 1, true}},
    {"Q5_K", 256, 5, {0}, {32, 6, 0, 1, true}},
    {"Q6_K", 256, 6, {32}, {16, 8, -128, 1}},
    // Where IQ1_S takes the eighth away, its trits and its scale are negated instead.
    {"IQ1_S", 256, 2, kIq1, {32, 4, -1.875f, 0.25f}, Codes::kTrits},
    {"IQ1_M", 256, 3, kIq1, {16, 4, 0.125f, 0.25f}, Codes::kTrits, 8},
    {"IQ2_XXS", 256, 3, kIq2, {32, 4, 0.125f, 0.25f}, Codes::kGrid, 1, 8},
    {"IQ2_XS", 256, 3, kIq2, {16, 4, 0.125f, 0.25f}, Codes::kGrid, 1, 9},
    {"IQ2_S", 256, 3, kIq2, {16, 4, 0.125f, 0.25f}, Codes::kTrits, 1},
    {"IQ3_XXS", 256, 4, kIq3Xxs, {32, 4, 0.25f, 0.5f}, Codes::kGrid, 1, 8},
    {"IQ3_S", 256, 4, kIq3S, {32, 4, 1, 2}, Codes::kGrid, 1, 9},
    {"IQ4_NL", 32, 4, kIq4},
    {"IQ4_XS", 256, 4, kIq4, {32, 8, -32, 1}},
    {"MXFP4", 32, 4, kFp4, {32, 0, 0.5f, 0, false, Factor::kExponent}},
    {"NVFP4", 64, 4, kFp4, {16, 0, 0.5f / kFp8Share, 0, false, Factor::kFp8}},
};

// One token's share of a block, as coded weights meet it.
struct CodedInputs {
  int8_t values[kMinBlock];
  float scale;
  // For each of its one or two parts: what takes the zero out of a sum of products with unsigned
  // bytes, and the sum that an offset multiplies.
  int32_t starts[2];
  float sums[2];
};

// Up to kMostGroup inputs of one panel, decoded.
struct Span {
  alignas(64) uint8_t bytes[kMostGroup / kMinBlock][kBlockSteps][kLineBytes];
  alignas(64) float scales[kMostParts][kLanes], offsets[kMostParts][kLanes];
  size_t blocks;
  bool is_signed;  // or else the bytes are levels plus the zero
};

}  // namespace intel_spec
