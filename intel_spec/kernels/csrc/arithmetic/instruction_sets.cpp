// Which kernels this CPU, and its operating system, can run.
#include <initializer_list>
#include <string_view>

#include "kernels.hpp"

#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace intel_spec {
namespace {

struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Cpuid cpuid(unsigned leaf, unsigned subleaf) {
  Cpuid result;
#ifdef _MSC_VER
  int words[4];
  __cpuid(words, 0);
  if (static_cast<unsigned>(words[0]) < leaf) return result;
  __cpuidex(words, leaf, subleaf);
  result = {unsigned(words[0]), unsigned(words[1]), unsigned(words[2]), unsigned(words[3])};
#else
  __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
#endif
  return result;
}

// The registers that the operating system saves when it switches threads.
unsigned saved_registers() {
#ifdef _MSC_VER
  return static_cast<unsigned>(_xgetbv(0));
#else
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool has_bits(unsigned word, std::initializer_list<int> bits) {
  for (const int bit : bits)
    if (!(word >> bit & 1)) return false;
  return true;
}

bool has_avx2() {
  constexpr int kFma = 12, kOsXsave = 27, kAvx = 28, kF16c = 29, kAvx2Bit = 5, kXmm = 1, kYmm = 2;
  return has_bits(cpuid(1, 0).ecx, {kFma, kOsXsave, kAvx, kF16c}) &&
         has_bits(cpuid(7, 0).ebx, {kAvx2Bit}) && has_bits(saved_registers(), {kXmm, kYmm});
}

[[maybe_unused]] bool has_avx_vnni() {
  constexpr int kVnni = 4;
  return has_avx2() && has_bits(cpuid(7, 1).eax, {kVnni});
}

[[maybe_unused]] bool has_avx512() {
  constexpr int kF = 16, kDq = 17, kBw = 30, kVl = 31;
  constexpr int kMasks = 5, kZmmLow = 6, kZmmHigh = 7;
  return has_avx2() && has_bits(cpuid(7, 0).ebx, {kF, kDq, kBw, kVl}) &&
         has_bits(saved_registers(), {kMasks, kZmmLow, kZmmHigh});
}

[[maybe_unused]] bool has_avx512_vnni() {
  constexpr int kVnni = 11;
  return has_avx512() && has_bits(cpuid(7, 0).ecx, {kVnni});
}

// Linux ends a process that uses tiles without asking first.
bool may_use_tiles() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

[[maybe_unused]] bool has_amx() {
  constexpr int kTiles = 24, kInt8 = 25, kTileConfig = 17, kTileData = 18;
  return has_avx512_vnni() && has_bits(cpuid(7, 0).edx, {kTiles, kInt8}) &&
         has_bits(saved_registers(), {kTileConfig, kTileData}) && may_use_tiles();
}

}  // namespace

// Each answer is kept, because CPUID traps to the hypervisor in a virtual machine.
const Kernels* find_kernels(const char* instruction_set) {
  const std::string_view name = instruction_set;
  if (name == "reference") return &kReference;
  if (static const bool present = has_avx2(); present && name == "avx2") return &kAvx2;
#ifdef INTEL_SPEC_AVX_VNNI
  if (static const bool present = has_avx_vnni(); present && name == "avx_vnni") return &kAvxVnni;
#endif
#ifdef INTEL_SPEC_AVX512
  if (static const bool present = has_avx512(); present && name == "avx512") return &kAvx512;
#endif
#ifdef INTEL_SPEC_AVX512_VNNI
  if (static const bool present = has_avx512_vnni(); present && name == "avx512_vnni")
    return &kAvx512Vnni;
#endif
#ifdef INTEL_SPEC_AMX
  if (static const bool present = has_amx(); present && name == "amx") return &amx_kernels();
#endif
  return nullptr;
}

}  // namespace intel_spec
