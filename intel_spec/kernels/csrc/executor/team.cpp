// The thread that runs a pass never waits for a helper to arrive, only for those that have joined
// to finish. So a helper that sleeps or has lost its core costs no more than its share of the work.
#include "team.hpp"

#include <immintrin.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "../arithmetic/layout.hpp"
#include "../operations/parallel.hpp"

#ifndef _WIN32
#include <pthread.h>
#endif

namespace intel_spec {
namespace {

// Rounds to nearest and keeps subnormals. Other libraries change that, and the bits would differ.
constexpr unsigned kFloatSettings = 0x1f80;
// Helpers stay awake over the gap between two passes, and give their core to any who want it.
constexpr auto kAwake = std::chrono::milliseconds(2);
constexpr unsigned kSpinsBeforeYielding = 256;

// Returns true each time that it has offered its core to other threads.
bool relax(unsigned& spins) {
  if (++spins % kSpinsBeforeYielding) return _mm_pause(), false;
  return std::this_thread::yield(), true;
}

using CpuMask = std::vector<uint8_t>;
using Thread = std::thread::native_handle_type;

// Only Linux describes its cores, so only there are threads given seats. A thread that the system
// will not move computes the same bits where it is.
#ifdef __linux__
Thread this_thread() { return pthread_self(); }

void bind(Thread thread, const CpuMask& cpus) {
  pthread_setaffinity_np(thread, cpus.size(), reinterpret_cast<const cpu_set_t*>(cpus.data()));
}

CpuMask own_cpus() {
  CpuMask cpus(8192 / 8);  // the most that Linux allows
  sched_getaffinity(0, cpus.size(), reinterpret_cast<cpu_set_t*>(cpus.data()));
  return cpus;
}
#else
Thread this_thread() { return {}; }
void bind(Thread, const CpuMask&) {}
CpuMask own_cpus() { return {}; }
#endif

// Keeps the memory busy between two products, when one thread normalizes or all attend.
class Prefetcher {
 public:
  struct Span {
    uintptr_t begin = 0, end = 0;
  };

  void aim(Span weights, size_t threads, size_t place) {
    if (weights.begin == aimed_) return;
    const size_t bytes = weights.end > weights.begin ? weights.end - weights.begin : 0;
    aimed_ = weights.begin;
    next_ = aimed_ + share_begin(bytes, threads, place);
    end_ = std::min(next_ + kMostBytes, aimed_ + share_begin(bytes, threads, place + 1));
  }

  // Returns false when it has nothing left to fetch.
  bool advance() {
    if (next_ >= end_) return false;
    for (size_t line = 0; line < kLinesAtOnce; ++line, next_ += kLineBytes)
      _mm_prefetch(reinterpret_cast<const char*>(next_), _MM_HINT_T1);
    return true;
  }

 private:
  static constexpr size_t kMostBytes = 256 * 1024, kLinesAtOnce = 8;
  uintptr_t aimed_ = 0, next_ = 0, end_ = 0;
};

}  // namespace

class Team {
 public:
  std::mutex turn;
  size_t size = 1;  // of the present turn
  Division division;
  Prefetcher::Span announced;

  // If the system has no more threads to give, the team stays smaller.
  void resize(size_t threads) {
    try {
      while (helpers_.size() + 1 < threads) {
        auto helper = std::make_unique<Helper>();
        helpers_.reserve(helpers_.size() + 1);
        std::thread thread(&Team::help, this, helper.get(), helpers_.size() + 1);
        helper->thread = thread.native_handle();
        thread.detach();
        helpers_.push_back(std::move(helper));
      }
    } catch (const std::system_error&) {
    }
    size = std::min(threads, helpers_.size() + 1);
  }

  // The first seat is the caller's, who gets its own cores back from `rise`.
  void seat(const Seat* seats) {
    division = {};
    if (!seats) return;
    division.speed_before = {0};
    for (size_t place = 0; place < size; ++place) {
      const Seat& seat = seats[place];
      division.speed_before.push_back(division.speed_before.back() +
                                      std::max<size_t>(seat.speed, 1));
      if (!place || seat.node != seats[place - 1].node) division.node_begins.push_back(place);
      const CpuMask cpus(seat.cpus, seat.cpus + seat.cpu_bytes);
      if (!place) {
        callers_cpus_ = own_cpus();
        bind(this_thread(), cpus);
      } else if (Helper& helper = *helpers_[place - 1]; helper.cpus != cpus) {
        bind(helper.thread, helper.cpus = cpus);
      }
    }
    division.node_begins.push_back(size);
  }

  void rise() {
    if (!callers_cpus_.empty()) bind(this_thread(), std::exchange(callers_cpus_, {}));
  }

  void run(size_t threads, Work work, const void* context) {
    work_ = work, context_ = context;
    wanted_ = threads;
    state_ += kNextJob + kOpen;
    for (size_t i = 0; i + 1 < threads; ++i)
      if (Helper& helper = *helpers_[i]; helper.is_asleep) {
        const std::lock_guard lock(helper.mutex);
        helper.woken.notify_one();
      }
    do_work(0, prefetcher_);
    state_ -= kOpen;
    for (unsigned spins = 0; state_ & kJoined;)
      if (!prefetcher_.advance()) relax(spins);
    if (has_failed_.exchange(false)) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  struct Helper {
    Thread thread;
    CpuMask cpus;
    std::mutex mutex;
    std::condition_variable woken;
    std::atomic<bool> is_asleep{false};
    alignas(kLineBytes) Prefetcher prefetcher;
  };

  // The state counts the helpers that have joined the job, says whether more may, and numbers it.
  static constexpr uint64_t kOpen = 1 << 20, kJoined = kOpen - 1, kNextJob = 2 * kOpen;

  void help(Helper* self, size_t place) {
    _mm_setcsr(kFloatSettings);
    for (uint64_t last_job = 0;;) {
      uint64_t state;
      wait_until(*self, [&] {
        state = state_;
        return state / kNextJob != last_job && place < wanted_;
      });
      const bool is_open = state & kOpen;
      if (is_open && !state_.compare_exchange_strong(state, state + 1)) continue;
      last_job = state / kNextJob;
      if (!is_open) continue;
      do_work(place, self->prefetcher);
      --state_;
    }
  }

  template <class Condition>
  static void wait_until(Helper& self, const Condition& is_met) {
    const auto bedtime = std::chrono::steady_clock::now() + kAwake;
    for (unsigned spins = 0; !is_met();)
      if (!self.prefetcher.advance() && relax(spins) &&
          std::chrono::steady_clock::now() > bedtime) {
        std::unique_lock lock(self.mutex);
        self.is_asleep = true;
        self.woken.wait(lock, is_met);
        self.is_asleep = false;
        return;
      }
  }

  void do_work(size_t place, Prefetcher& prefetcher) {
    prefetcher.aim(announced, size, place);
    try {
      work_(context_, place);
    } catch (...) {
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  std::vector<std::unique_ptr<Helper>> helpers_;
  CpuMask callers_cpus_;
  alignas(kLineBytes) Prefetcher prefetcher_;
  alignas(kLineBytes) Work work_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<size_t> wanted_{0};
  std::atomic<uint64_t> state_{0};
  std::atomic<bool> has_failed_{false};
  std::exception_ptr error_;
};

namespace {

// No team is ever destroyed, since its helpers outlive main. A forked child has none of them, and
// may have inherited a held lock, so it gets a new team.
Team*& the_team() {
  static Team* team = [] {
#ifndef _WIN32
    pthread_atfork(nullptr, nullptr, [] { the_team() = new Team; });
#endif
    return new Team;
  }();
  return team;
}

}  // namespace

TeamTurn::TeamTurn(size_t threads, const Seat* seats)
    : team_(*the_team()), float_settings_(_mm_getcsr()) {
  std::unique_lock lock(team_.turn);
  team_.resize(threads);
  team_.seat(seats);
  lock.release();
  _mm_setcsr(kFloatSettings);
}

TeamTurn::~TeamTurn() {
  _mm_setcsr(float_settings_);
  team_.rise();
  team_.turn.unlock();
}

void TeamTurn::announce(const void* begin, const void* end) const {
  team_.announced = {reinterpret_cast<uintptr_t>(begin), reinterpret_cast<uintptr_t>(end)};
}

size_t thread_count() { return the_team()->size; }

const Division& division() { return the_team()->division; }

void run_on_threads(size_t threads, Work work, const void* context) {
  the_team()->run(threads, work, context);
}

}  // namespace intel_spec
