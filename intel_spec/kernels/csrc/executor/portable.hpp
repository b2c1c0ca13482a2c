// Functions of floats that give the same bits on every system. C libraries round their own
// differently, but their errors in doubles lie far below a float's last place.
#pragma once

#include <cmath>

namespace intel_spec::portable {

inline float cos(double x) { return static_cast<float>(std::cos(x)); }
inline float sin(double x) { return static_cast<float>(std::sin(x)); }
inline float exp(double x) { return static_cast<float>(std::exp(x)); }
inline float log1p(double x) { return static_cast<float>(std::log1p(x)); }
inline float sigmoid(double x) { return static_cast<float>(1 / (1 + std::exp(-x))); }
inline float softplus(double x) { return static_cast<float>(x > 20 ? x : std::log1p(std::exp(x))); }

}  // namespace intel_spec::portable
