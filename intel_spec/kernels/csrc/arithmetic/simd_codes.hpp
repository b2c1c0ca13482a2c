// Reads a group of a coded type, as codings.hpp lays it out, for sixteen rows at once.
#pragma once

#include "simd.hpp"

namespace intel_spec {
namespace {

constexpr int32_t in_each_byte(size_t byte) { return static_cast<int32_t>(byte * 0x01010101u); }

// Moves bit `From` of each lane to bit `To`.
template <class Simd, size_t From, size_t To>
INTEL_SPEC_INLINE auto moved(typename Simd::Ints bits) {
  if constexpr (From > To) return Simd::template shift_right<From - To>(bits);
  if constexpr (From < To) return Simd::template shift_left<To - From>(bits);
  return bits;
}

// A step of a field of Count values, counted from the start of a block, as bytes from bit Place up.
template <class Simd, size_t Count, size_t Bits, size_t Step, size_t Place = 0>
INTEL_SPEC_INLINE auto read_step(const uint8_t* field, size_t block = 0) {
  constexpr size_t kWidth = first_plane(Bits), kSteps = 8 / kWidth;
  auto bytes = Simd::load_ints(field + (block * kWidth + Step / kSteps) * kLineBytes);
  if constexpr (kWidth < 8)
    bytes = Simd::both(moved<Simd, Step % kSteps * kWidth, Place>(bytes),
                       Simd::splat_int(in_each_byte(((1 << kWidth) - 1) << Place)));
  if constexpr (Bits > kWidth)
    bytes = Simd::either(bytes, read_step<Simd, Count, Bits - kWidth, Step, Place + kWidth>(
                                    field + field_bytes(Count, kWidth), block));
  return bytes;
}

// The upper `Bits` of each pair of such fields in `first` trade places with the lower of `second`.
template <class Simd, size_t Bits>
INTEL_SPEC_INLINE void transpose(typename Simd::Ints& first, typename Simd::Ints& second) {
  const auto lower = Simd::splat_int(Bits == 4 ? 0x0f0f0f0f : Bits == 8 ? 0x00ff00ff : 0xffff);
  const auto lowers = Simd::select(lower, first, moved<Simd, 0, Bits>(second));
  second = Simd::select(lower, moved<Simd, Bits, 0>(first), second);
  first = lowers;
}

// Writes the plane that the indices stand for. Four indices of each row give two lines of it.
template <class Simd, size_t Count, size_t IndexBits>
INTEL_SPEC_FLATTEN void expand_grid(const uint8_t* indices, const uint16_t* grid, uint8_t* plane) {
  for (size_t block = 0; block < Count / kMinBlock; ++block)
    unrolled<kBlockSteps>([&](auto step) {
      typename Simd::Ints words[] = {read_step<Simd, Count, 8, step>(indices, block),
                                     Simd::no_ints()};
      if constexpr (IndexBits > 8)
        words[1] =
            read_step<Simd, Count, IndexBits - 8, step>(indices + field_bytes(Count, 8), block);
      transpose<Simd, 8>(words[0], words[1]);
      Simd::template look_up_words<size_t{1} << IndexBits>(grid, words);
      transpose<Simd, 4>(words[0], words[1]);
      transpose<Simd, 16>(words[0], words[1]);
      for (const auto& line : words)
        Simd::store_ints(std::exchange(plane, plane + kLineBytes), line);
    });
}

// Writes a plane in which each weight has the bit of its vector of 8.
template <class Simd>
INTEL_SPEC_FLATTEN void spread_top_bits(const uint8_t* bits, uint8_t* plane) {
  unrolled<kMostGroup / kMinBlock>([&](auto block) {
    // The first product gathers the block's four bits in its top byte, each twice.
    const auto four = read_step<Simd, kMostGroup / 8, 1, block>(bits);
    const auto byte = moved<Simd, 24, 0>(Simd::multiply_ints(four, 0x030c30c0));
    Simd::store_ints(plane + block * kLineBytes, Simd::multiply_ints(byte, in_each_byte(1)));
  });
}

// Writes the plane of 2 bits that the words of trits stand for.
template <class Simd>
INTEL_SPEC_FLATTEN void expand_trits(const uint8_t* lines, uint8_t* plane) {
  alignas(16) static constexpr uint8_t kNibbles[16] = {0, 1, 2, 4, 5, 6, 8, 9, 10};
  typename Simd::Ints words = Simd::no_ints(), pairs[4];
  unrolled<kMostGroup / 4>([&](auto at) {
    if constexpr (at % kPairsInWord == 0)
      words = Simd::load_ints(lines + at / kPairsInWord * kLineBytes);
    pairs[at % 4] = Simd::next_digits(words, 9);
    if constexpr (at % 4 == 3) {
      const auto nibbles = [&](size_t first) {
        return Simd::look_up(kNibbles,
                             Simd::either(pairs[first], moved<Simd, 0, 8>(pairs[first + 2])));
      };
      Simd::store_ints(plane + at / 4 * kLineBytes,
                       Simd::either(nibbles(0), moved<Simd, 0, 4>(nibbles(1))));
    }
  });
}

template <class Simd>
INTEL_SPEC_INLINE auto read_factor(const uint8_t* group, size_t which) {
  return Simd::load_halves(reinterpret_cast<const Half*>(group) + which * kLanes);
}

// Writes the scale of each part, and then any offsets.
template <class Simd, size_t Type>
INTEL_SPEC_FLATTEN void read_part_scales(const uint8_t* group, typename Simd::Floats* numbers) {
  constexpr Parts kParts = kCodings[Type].parts;
  constexpr size_t kCount = kCodings[Type].scale_count(), kScales = kCodings[Type].part_count();
  const auto step = Simd::multiply(read_factor<Simd>(group, 0), Simd::splat(kParts.step));
  const auto base = Simd::multiply(read_factor<Simd>(group, 0), Simd::splat(kParts.base));
  const auto second = read_factor<Simd>(group, kParts.has_offsets ? 1 : 0);
  unrolled<kCount / 4>([&](auto quad) {
    constexpr size_t kFirst = 4 * quad;
    auto bytes = read_step<Simd, kCount, kParts.bits, quad>(group + kCodings[Type].scales_at());
    INTEL_SPEC_UNROLLED
    for (size_t at = kFirst; at < kFirst + 4; ++at, bytes = moved<Simd, 8, 0>(bytes)) {
      const auto value = Simd::to_floats(Simd::both(bytes, Simd::splat_int(255)));
      numbers[at] = at < kScales ? Simd::fma(value, step, base) : Simd::multiply(value, second);
    }
  });
}

struct ByteTable {
  alignas(16) uint8_t bytes[16];
};

constexpr ByteTable table_of(const Levels& levels, int added) {
  ByteTable table{};
  for (size_t i = 0; i < 16; ++i) table.bytes[i] = static_cast<uint8_t>(levels.table[i] + added);
  return table;
}

// One group of one panel. Its weights come as levels plus the zero, or if IsSigned as levels.
template <class Simd, size_t Type, bool IsSigned>
class CodedGroup {
 public:
  using Floats = typename Simd::Floats;
  static constexpr Coding kCoding = kCodings[Type];

  INTEL_SPEC_INLINE void open(const uint8_t* panel, const uint8_t* group, const uint16_t* grid) {
    read_scales(panel, group);
    codes_ = group + kCoding.codes_at();
    top_bits_ = group + kCoding.top_bits_at();
    if constexpr (kCoding.has_grid())
      expand_grid<Simd, kGroup / kCoding.vector(), kCoding.index_bits>(codes_, grid, low_plane_);
    if constexpr (kCoding.codes == Codes::kTrits) expand_trits<Simd>(codes_, low_plane_);
    if constexpr (kSharesTopBits) spread_top_bits<Simd>(top_bits_, top_plane_);
  }

  template <size_t Step>
  INTEL_SPEC_INLINE auto weights(size_t block) const {
    static constexpr ByteTable kTable =
        table_of(kCoding.levels, IsSigned ? 0 : kCoding.levels.zero);
    auto codes = read_step<Simd, kGroup, kLowBits, Step>(kIsExpanded ? low_plane_ : codes_, block);
    if constexpr (kCoding.top_sharers > 0) {
      const uint8_t* top = kSharesTopBits ? top_plane_ : top_bits_;
      codes = Simd::either(codes, read_step<Simd, kGroup, 1, Step, kCoding.bits - 1>(top, block));
    }
    if constexpr (kCoding.levels.has_table) codes = Simd::look_up(kTable.bytes, codes);
    return codes;
  }
  INTEL_SPEC_INLINE Floats scale(size_t part) const { return numbers_[kScales == 1 ? 0 : part]; }
  INTEL_SPEC_INLINE Floats offset(size_t part) const { return numbers_[kScales + part]; }

 private:
  static constexpr Parts kParts = kCoding.parts;
  static constexpr size_t kScales =
      kParts.bits || kParts.factor == Factor::kFp8 ? kCoding.part_count() : 1;
  static constexpr bool kIsExpanded = kCoding.codes != Codes::kPlain;
  static constexpr bool kSharesTopBits = kCoding.top_sharers > 1;
  static constexpr size_t kGroup = kCoding.group, kLowBits = kCoding.low_bits();

  INTEL_SPEC_INLINE void read_scales(const uint8_t* panel, const uint8_t* group) {
    if constexpr (kParts.factor == Factor::kExponent) {
      numbers_[0] = Simd::multiply(Simd::load_exponents(group), Simd::splat(kParts.base));
    } else if constexpr (kParts.factor == Factor::kFp8) {
      const auto factor = Simd::multiply(Simd::load(reinterpret_cast<const float*>(panel)),
                                         Simd::splat(kParts.base));
      unrolled<kScales>([&](auto part) {
        numbers_[part] = Simd::multiply(Simd::load_fp8(group + part * kLanes), factor);
      });
    } else if constexpr (!kParts.bits) {
      unrolled<kParts.has_offsets ? 2 : 1>(
          [&](auto which) { numbers_[which] = read_factor<Simd>(group, which); });
    } else {
      read_part_scales<Simd, Type>(group, numbers_);
    }
  }

  alignas(64) uint8_t low_plane_[kIsExpanded ? field_bytes(kGroup, kLowBits) : 1];
  alignas(64) uint8_t top_plane_[kSharesTopBits ? field_bytes(kGroup, 1) : 1];
  Floats numbers_[2 * kScales];
  const uint8_t *codes_, *top_bits_;
};

}  // namespace
}  // namespace intel_spec
