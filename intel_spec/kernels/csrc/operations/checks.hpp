// What both libraries do with a description that they cannot trust.
#pragma once

#include <stdexcept>

#ifdef _WIN32
#define INTEL_SPEC_EXPORT extern "C" __declspec(dllexport)
#else
#define INTEL_SPEC_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace intel_spec {

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

}  // namespace intel_spec
