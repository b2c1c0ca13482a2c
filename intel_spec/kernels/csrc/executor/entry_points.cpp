// The executor's C functions, for ctypes. Each that can fail returns null, or says what is wrong.
#include <string>

#include "../operations/checks.hpp"
#include "program.hpp"

using namespace intel_spec;

namespace {

template <class Work>
const char* guarded(const Work& work) {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

INTEL_SPEC_EXPORT const char* intel_spec_operations() { return kOpCodeNames; }

INTEL_SPEC_EXPORT const char* intel_spec_new_program(const char* instruction_set,
                                                     const Operation* operations,
                                                     size_t operation_count, const Buffer* buffers,
                                                     size_t buffer_count, const CacheShape* caches,
                                                     size_t cache_count, const uint8_t* blob,
                                                     size_t blob_bytes, const uint8_t* borrowed,
                                                     size_t borrowed_bytes, Program** result) {
  return guarded([&] {
    const Kernels* kernels = find_kernels(instruction_set);
    require(kernels, "this CPU lacks that instruction set");
    *result = new Program(*kernels, {operations, operations + operation_count},
                          {buffers, buffers + buffer_count}, {caches, caches + cache_count},
                          {blob, blob_bytes}, {borrowed, borrowed_bytes});
  });
}

INTEL_SPEC_EXPORT const char* intel_spec_run(const Program* program, const Pass* pass) {
  return guarded([&] { program->run(*pass); });
}

INTEL_SPEC_EXPORT const char* intel_spec_rank(const Program* program, const float* logits,
                                              size_t count, size_t wanted, int32_t* columns,
                                              float* probabilities) {
  return guarded([&] {
    require(wanted && wanted <= count, "there are not that many logits");
    program->kernels().rank(logits, count, wanted, columns, probabilities);
  });
}

INTEL_SPEC_EXPORT void intel_spec_free_program(Program* program) { delete program; }
