// Which processors the pool's threads may run on. That is the calling thread's affinity mask, with one exception.
//
// Under OMP_PROC_BIND and its like, an OpenMP runtime binds the thread that loads it to the first of its places, and
// every later thread inherits that. The user meant all the places, so those then stand in for the mask.
#include <dlfcn.h>
#include <link.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "runtime/system/linux_limits.hpp"
#include "runtime/system/posix.hpp"

namespace nyb::os {
namespace {

constexpr int kMostProcessors = 8192;  // the most that Linux supports

struct Mask {
  std::array<cpu_set_t, kMostProcessors / CPU_SETSIZE> sets{};

  bool has(int processor) const { return CPU_ISSET_S(processor, sizeof(sets), sets.data()); }
  void add(int processor) { CPU_SET_S(processor, sizeof(sets), sets.data()); }
  int count() const { return CPU_COUNT_S(sizeof(sets), sets.data()); }
  bool operator==(const Mask& other) const { return CPU_EQUAL_S(sizeof(sets), sets.data(), other.sets.data()); }
};

Mask mask_of_this_thread() {
  Mask mask;
  sched_getaffinity(0, sizeof(mask.sets), mask.sets.data());
  return mask;
}

// Gives the processors of all a library's places, if it is an OpenMP runtime and `bound` is its first place.
std::optional<Mask> places_in(void* library, const Mask& bound) {
  const auto count_places = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_places"));
  const auto count_processors = reinterpret_cast<int (*)(int)>(dlsym(library, "omp_get_place_num_procs"));
  const auto get_processors = reinterpret_cast<void (*)(int, int*)>(dlsym(library, "omp_get_place_proc_ids"));
  if (count_places == nullptr || count_processors == nullptr || get_processors == nullptr) return std::nullopt;
  Mask all;
  std::array<int, kMostProcessors> processors{};
  for (int place = 0; place < count_places(); ++place) {
    get_processors(place, processors.data());
    std::for_each_n(processors.begin(), count_processors(place), [&](int processor) { all.add(processor); });
    if (place == 0 && all != bound) return std::nullopt;
  }
  return all;
}

// Finds a loaded library whose name could be an OpenMP runtime's. Its path is copied, since opening a library from
// within dl_iterate_phdr could deadlock.
struct Candidate {
  int to_skip;
  std::array<char, PATH_MAX> path{};

  static int visit(dl_phdr_info* library, size_t /*size*/, void* self) {
    auto& candidate = *static_cast<Candidate*>(self);
    const char* name = std::strrchr(library->dlpi_name, '/');
    if (name == nullptr || std::strstr(name, "omp") == nullptr || candidate.to_skip-- > 0) return 0;
    std::snprintf(candidate.path.data(), candidate.path.size(), "%s", library->dlpi_name);
    return 1;
  }
};

// Python packages bring runtimes of their own. Only the first to be loaded saw the mask before it was narrowed.
Mask without_openmp_binding(const Mask& bound) {
  constexpr std::array kSettings{"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"};
  Mask widest = bound;
  if (std::ranges::none_of(kSettings, [](const char* name) { return std::getenv(name) != nullptr; })) return widest;
  for (int index = 0;; ++index) {
    Candidate candidate{index};
    if (dl_iterate_phdr(Candidate::visit, &candidate) == 0) return widest;
    void* library = dlopen(candidate.path.data(), RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) continue;
    const std::optional<Mask> places = places_in(library, bound);
    if (places && places->count() > widest.count()) widest = *places;
    dlclose(library);
  }
}

}  // namespace

std::vector<int> allowed_processors() {
  const Mask mask = without_openmp_binding(mask_of_this_thread());
  std::vector<int> processors;
  for (int processor = 0; processor < kMostProcessors; ++processor) {
    if (mask.has(processor)) processors.push_back(processor);
  }
  return processors;
}

void unbind(pthread_t thread) noexcept {
  const Mask bound = mask_of_this_thread();
  const Mask mask = without_openmp_binding(bound);
  if (mask != bound) pthread_setaffinity_np(thread, sizeof(mask.sets), mask.sets.data());
}

}  // namespace nyb::os
