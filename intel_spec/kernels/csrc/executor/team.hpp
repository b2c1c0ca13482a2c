// The executor's threads. A process has one team, which its passes take in turns.
#pragma once

#include <cstddef>

namespace intel_spec {

class Team;

// For as long as it lives, this thread's parallel work runs on up to `threads` of the team.
class TeamTurn {
 public:
  explicit TeamTurn(std::size_t threads);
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
