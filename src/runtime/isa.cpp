#include "runtime/isa.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "core/error.hpp"
#include "runtime/amx.hpp"
#include "runtime/matrix_unit.hpp"
#include "runtime/system.hpp"

namespace nyb {
namespace {

#if defined(__x86_64__)
// This reads CPUID itself. __builtin_cpu_supports needs a library that Windows lacks, and Clang 14's knows no AVX-VNNI.
struct Cpuid {
  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }

  // They stay zero if the processor has no such leaf.
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

bool has_all(unsigned features, unsigned wanted) { return (features & wanted) == wanted; }

// The kinds of register that the operating system saves, as bits. Only a processor with OSXSAVE may be asked.
unsigned saved_registers() {
  unsigned low = 0;
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}

bool runs_avx2() {
  constexpr unsigned kXmmAndYmm = 0x6;
  return has_all(Cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) && has_all(Cpuid(7).ebx, bit_AVX2) &&
         has_all(saved_registers(), kXmmAndYmm);
}

bool runs_avxvnni() { return runs_avx2() && has_all(Cpuid(7, 1).eax, bit_AVXVNNI); }

bool runs_avx512bw() {
  constexpr unsigned kMasksAndZmm = 0xe0;
  return runs_avx2() && has_all(Cpuid(7).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
         has_all(saved_registers(), kMasksAndZmm);
}

bool runs_avx512() { return runs_avx512bw() && has_all(Cpuid(7).ecx, bit_AVX512VNNI); }

[[maybe_unused]] bool runs_amx() { return runs_avx512() && has_amx() && os::permit_amx(); }
#elif defined(__aarch64__)
// Every 64-bit Arm processor has NEON, but the kernels also need its dot products.
bool runs_neon() { return os::has_dot_products(); }

[[maybe_unused]] bool runs_i8mm() { return runs_neon() && os::has_i8mm(); }
#endif

struct MatrixUnit {
  const char* name;  // null if the build has none
  bool (*runs)();
};
#if !defined(NYB_MATRIX_UNIT)
constexpr MatrixUnit kMatrixUnit{};
#elif defined(__x86_64__)
constexpr MatrixUnit kMatrixUnit{"amx", runs_amx};
#else
constexpr MatrixUnit kMatrixUnit{"i8mm", runs_i8mm};
#endif

#define NYB_NAME(name, runs) #name,
constexpr std::array kTargetNames{NYB_TARGETS(NYB_NAME)};

// The values that NYBBLE_ISA may have, lowest first. Each is valid on every architecture, even one that lacks it.
constexpr std::array kCaps{"scalar", "neon", "i8mm", "avx2", "avxvnni", "avx512bw", "avx512", "amx"};

size_t level_of(std::string_view name) {
  const auto lower = [](char letter) { return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter; };
  for (size_t level = 0; level < kCaps.size(); ++level) {
    if (std::ranges::equal(name, std::string_view(kCaps[level]), {}, lower)) return level;
  }
  fail("NYBBLE_ISA is ", quote(name), "; it must be scalar, avx2, avxvnni, avx512bw, avx512, amx, neon or i8mm");
}

bool is_allowed(const char* name) {
  static const size_t cap = [] {
    const char* setting = std::getenv("NYBBLE_ISA");
    return setting != nullptr && *setting != 0 ? level_of(setting) : kCaps.size();
  }();
  return level_of(name) <= cap;
}

// A build may have the kernels of one instruction set alone (see cmake/ChosenKernels.cmake).
#ifdef NYB_ONLY_TARGET
constexpr std::string_view kOnlyTarget = NYB_ONLY_TARGET;
#else
constexpr std::string_view kOnlyTarget;
#endif

int choose_target() {
#define NYB_RUNS(name, runs) runs,
  const std::array supported{NYB_TARGETS(NYB_RUNS)};
  for (int target = static_cast<int>(supported.size()) - 1; target >= 0; --target) {
    const bool is_built = kOnlyTarget.empty() || kOnlyTarget == kTargetNames[target];
    if (is_built && supported[target] && is_allowed(kTargetNames[target])) return target;
  }
  fail("this build of nybble has only the kernels for ", kOnlyTarget,
       ", which this processor or NYBBLE_ISA rules out; build it with NYBBLE_KERNELS=all");
}

}  // namespace

int active_target() {
  static const int target = choose_target();
  return target;
}

bool is_amd() {
#if defined(__x86_64__)
  static const bool amd = Cpuid(0).ebx == signature_AMD_ebx;
  return amd;
#else
  return false;
#endif
}

bool uses_matrix_unit() {
  static const bool uses = kMatrixUnit.name != nullptr && is_allowed(kMatrixUnit.name) && kMatrixUnit.runs();
  return uses;
}

const char* active_target_name() { return uses_matrix_unit() ? kMatrixUnit.name : kTargetNames[active_target()]; }

}  // namespace nyb
