// Work sharing. The executor and the OpenVINO extension each supply their own threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <vector>

namespace intel_spec {

size_t thread_count();

// Calls work(context) on this thread, and at the same time on any others that are free, up to
// `threads` in all. It returns when all those calls have.
void run_on_threads(size_t threads, void (*work)(const void*), const void* context);

// Scratch memory that only ever grows.
template <class T>
T* at_least(std::vector<T>& scratch, size_t count) {
#ifdef __SANITIZE_ADDRESS__
  scratch = std::vector<T>(count);  // spare room would hide an overflow
#endif
  if (scratch.size() < count) scratch.resize(count);
  return scratch.data();
}

// Calls body(begin, end) on ranges that cover [0, count), none shorter than `grain` but the last.
// Threads take long ranges first and short ones at the end, so that unequal cores finish together.
template <class Body>
void parallel_ranges(size_t count, size_t grain, const Body& body) {
  const size_t threads = std::min(thread_count(), count / grain);
  if (threads <= 1) return body(size_t{0}, count);
  std::atomic<size_t> next{0};
  const auto work = [&] {
    size_t begin = next.load(std::memory_order_relaxed);
    while (begin < count) {
      const size_t end = std::min(count, begin + std::max(grain, (count - begin) / (2 * threads)));
      if (!next.compare_exchange_weak(begin, end, std::memory_order_relaxed)) continue;
      body(begin, end);
      begin = next.load(std::memory_order_relaxed);
    }
  };
  run_on_threads(
      threads, [](const void* given) { (*static_cast<decltype(&work)>(given))(); }, &work);
}

// Calls body(token) for each token, on several threads if the rows of `width` floats are worth it.
template <class Body>
void for_each_token(size_t tokens, size_t width, const Body& body) {
  constexpr size_t kGrainFloats = 16 * 1024;
  parallel_ranges(tokens, kGrainFloats / width + 1, [&](size_t begin, size_t end) {
    for (size_t token = begin; token < end; ++token) body(token);
  });
}

}  // namespace intel_spec
