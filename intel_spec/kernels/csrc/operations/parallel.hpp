// Work sharing. The executor and the OpenVINO extension each supply their own threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace intel_spec {

size_t thread_count();

// How unequal threads divide a job. With no entries, they are equal and share one memory.
struct Division {
  std::vector<size_t> speed_before;  // [place], and then that of all
  std::vector<size_t> node_begins;   // the first place of each NUMA node, and then the end
};

const Division& division();

using Work = void (*)(const void* context, size_t place);

// Calls work(context, 0) on this thread, and at the same time with other places below `threads` on
// those that are free. It returns when all those calls have.
void run_on_threads(size_t threads, Work work, const void* context);

// Scratch memory that only ever grows.
template <class T>
T* at_least(std::vector<T>& scratch, size_t count) {
#ifdef __SANITIZE_ADDRESS__
  scratch = std::vector<T>(count);  // spare room would hide an overflow
#endif
  if (scratch.size() < count) scratch.resize(count);
  return scratch.data();
}

// Likewise, from the start of a cache line, so that no vector straddles two.
template <class T>
T* aligned(std::vector<T>& scratch, size_t count) {
#ifdef __SANITIZE_ADDRESS__
  return at_least(scratch, count);
#else
  constexpr size_t kLine = 64;
  T* first = at_least(scratch, count + kLine / sizeof(T));
  return first + -reinterpret_cast<uintptr_t>(first) % kLine / sizeof(T);
#endif
}

// What is left of one thread's share of a job. It takes from the front, and others from the back.
class alignas(64) Stock {
 public:
  struct alignas(8) Range {
    uint32_t begin, end;
  };

  void fill(size_t begin, size_t end) { range_ = {uint32_t(begin), uint32_t(end)}; }

  // Each taking waits for the stores before it, so it takes more while much is left.
  Range take(size_t grain, size_t most) {
    Range old = range_, taken;
    do {
      const size_t count = std::clamp<size_t>((old.end - old.begin) / 4, grain, most);
      taken = {old.begin, uint32_t(std::min<size_t>(old.end, old.begin + count))};
    } while (old.begin < old.end && !range_.compare_exchange_weak(old, {taken.end, old.end}));
    return taken;
  }

  // Takes the back half of another's, into this one, which is empty.
  bool steal_from(Stock& other) {
    for (Range old = other.range_; old.begin < old.end;)
      if (const uint32_t middle = old.begin + (old.end - old.begin) / 2;
          other.range_.compare_exchange_weak(old, {old.begin, middle}))
        return fill(middle, old.end), true;
    return false;
  }

 private:
  std::atomic<Range> range_;
};

// Where the share of the thread at `place` begins.
inline size_t share_begin(size_t count, size_t threads, size_t place) {
  const std::vector<size_t>& before = division().speed_before;
  return before.empty() ? count * place / threads : count * before[place] / before[threads];
}

// Calls body(begin, end) on ranges that cover [0, count), of a `grain` or up to `most`. Each thread
// reads its own share as one stream. Then it steals from others, so that all finish together.
template <class Body>
void parallel_ranges(size_t count, size_t grain, const Body& body, size_t most = 0) {
  const size_t threads = std::min(thread_count(), count / grain);
  if (threads <= 1) {
    for (size_t begin = 0; begin < count; begin += grain)
      body(begin, std::min(count, begin + grain));
    return;
  }
  std::vector<Stock> stocks(threads);
  for (size_t i = 0; i < threads; ++i)
    stocks[i].fill(share_begin(count, threads, i), share_begin(count, threads, i + 1));
  const auto work = [&](size_t place) {
    Stock& own = stocks[place];
    for (size_t other = place + 1; other < place + threads;) {
      if (const auto [begin, end] = own.take(grain, std::max(grain, most)); begin < end)
        body(begin, end);
      else if (!own.steal_from(stocks[other % threads]))
        ++other;
    }
  };
  const Work call = [](const void* given, size_t place) {
    (*static_cast<decltype(&work)>(given))(place);
  };
  run_on_threads(threads, call, &work);
}

template <class Body>
void parallel_for(size_t count, const Body& body) {
  parallel_ranges(count, 1, [&](size_t index, size_t) { body(index); });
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
