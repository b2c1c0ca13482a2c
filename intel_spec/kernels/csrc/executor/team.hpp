// The executor's threads. A process has one team, which its passes take in turns.
#pragma once

#include <cstddef>
#include <cstdint>

namespace intel_spec {

class Team;

// Where one thread runs. The seats of a NUMA node are neighbours.
struct Seat {
  const uint8_t* cpus;  // a bit for each that it may run on
  size_t cpu_bytes;
  size_t speed;  // against the others
  size_t node;
};

// For as long as it lives, this thread's parallel work runs on up to `threads` of the team.
class TeamTurn {
 public:
  // Without `seats`, the threads are equal, and stay where they are.
  TeamTurn(std::size_t threads, const Seat* seats);
  ~TeamTurn();
  TeamTurn(const TeamTurn&) = delete;
  TeamTurn& operator=(const TeamTurn&) = delete;

  // After the next job, threads that would wait prefetch the start of their shares of this memory.
  void announce(const void* begin, const void* end) const;

 private:
  Team& team_;
  unsigned float_settings_;
};

}  // namespace intel_spec
