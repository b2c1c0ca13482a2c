// Runs the tile code on any CPU with AVX2, over a software model of its instructions. The model
// follows Intel's instruction set reference, and throws where the CPU would fault.
#include <stdexcept>

#include "avx2.hpp"

namespace intel_spec {
namespace {

class TileUnit {
 public:
  void configure(const void* config) {
    const uint8_t* bytes = static_cast<const uint8_t*>(config);
    expect(bytes[0] == 1);
    for (size_t i = 1; i < 16; ++i) expect(bytes[i] == 0);
    for (size_t i = 0; i < 16; ++i) {
      const size_t row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, rows = bytes[48 + i];
      expect(rows <= (i < 8 ? 16u : 0u) && row_bytes <= 64 && !rows == !row_bytes);
      if (i < 8) tiles_[i] = {rows, row_bytes, {}};
    }
  }
  void release() {
    for (Tile& each : tiles_) each.rows = 0;
  }
  void zero(int index) { memset(tile(index).data, 0, sizeof(Tile::data)); }
  void load(int index, const void* base, size_t stride) {
    Tile& to = tile(index);
    for (size_t row = 0; row < to.rows; ++row)
      memcpy(to.data[row], static_cast<const uint8_t*>(base) + row * stride, to.row_bytes);
  }
  void store(int index, void* base, size_t stride) {
    const Tile& from = tile(index);
    for (size_t row = 0; row < from.rows; ++row)
      memcpy(static_cast<uint8_t*>(base) + row * stride, from.data[row], from.row_bytes);
  }

  // The left bytes are of type Left, and the right ones of type Right. Sums wrap.
  template <class Left, class Right>
  void dot(int sums, int left, int right) {
    Tile& c = tile(sums);
    const Tile &a = tile(left), &b = tile(right);
    expect(sums != left && sums != right && left != right);
    expect(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
    for (size_t m = 0; m < c.rows; ++m) {
      uint32_t row[16];
      memcpy(row, c.data[m], sizeof row);
      for (size_t k = 0; k < a.row_bytes; ++k)
        for (size_t n = 0; n < c.row_bytes / 4; ++n)
          row[n] +=
              static_cast<Left>(a.data[m][k]) * static_cast<Right>(b.data[k / 4][4 * n + k % 4]);
      memcpy(c.data[m], row, sizeof row);
    }
  }

 private:
  struct Tile {
    size_t rows, row_bytes;
    uint8_t data[16][64];
  };

  static void expect(bool condition) {
    if (!condition) throw std::logic_error("a tile instruction would fault");
  }
  Tile& tile(int index) {
    expect(tiles_[index].rows && tiles_[index].row_bytes % 4 == 0);
    return tiles_[index];
  }

  Tile tiles_[8];
};

thread_local TileUnit unit;

}  // namespace
}  // namespace intel_spec

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbssd
#undef _tile_dpbuud
#undef _tile_dpbsud
#define _tile_loadconfig unit.configure
#define _tile_release unit.release
#define _tile_zero unit.zero
#define _tile_loadd unit.load
#define _tile_stored unit.store
#define _tile_dpbssd unit.dot<int8_t, int8_t>
#define _tile_dpbuud unit.dot<uint8_t, uint8_t>
#define _tile_dpbsud unit.dot<int8_t, uint8_t>

#include "amx.hpp"

namespace intel_spec {

const Kernels& modelled_amx_kernels() {
  static const Kernels kernels = with_tiles<Avx2, kAvx2>();
  return kernels;
}

}  // namespace intel_spec
