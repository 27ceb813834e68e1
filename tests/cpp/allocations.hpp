#pragma once

#include <cstdint>

// How many times operator new has been called, on any thread.
int64_t allocations_so_far();
