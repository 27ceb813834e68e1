// Counts and refuses what the library asks of the system: memory from operator new, and on Linux also
// mappings and threads.
#pragma once

#include <cstdint>

// How many times operator new has been called, on any thread.
int64_t allocations_so_far();
// How many allocations and mappings have not been given back.
int64_t live_allocations();

// While it lives, request number `first` (from 0) is refused, and with `lasting` all later ones too.
class Shortage {
 public:
  Shortage(int64_t first, bool lasting);
  Shortage(const Shortage&) = delete;
  ~Shortage();

  static bool has_struck();
};
