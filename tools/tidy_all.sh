#!/usr/bin/env bash
# Runs clang-tidy on every source file, each with the flags and the checks that suit it.
# Usage: tidy_all.sh LLAMA_CPP_SOURCE
set -euo pipefail

# On tests the analyzer takes three times as long as all the other checks, to follow paths that the tests run anyway.
no_analyzer='--checks=-clang-analyzer-*'
# Clang 14's analyzer cannot read a struct that is a template argument. In the code that is compiled per instruction
# set, it supposes that loops over such a struct's sizes run no times, and then reports what they set as unset.
no_unset_values='--checks=-clang-analyzer-core.uninitialized.*,-*.CallAndMessage,-*.UndefinedBinaryOperatorResult'

cmake --preset lint -DPython_EXECUTABLE="$CACHE/venv/bin/python" -DNYBBLE_LLAMA_CPP="$1"

# Prints a line of tidy.py's arguments for each file that the preset compiles. It compiles CUDA for the emulation.
compiled_files() {
  for file in $(tools/native_files.sh | grep -E '\.(cpp|cu|asc)$'); do
    case $file in
      examples/* | tests/fuzz/* | bench/gpu.cpp | tests/cuda/nvcc/* | */borrowed_kernels.cpp) ;; # These are read further down.
      src/runtime/system/macos.cpp | src/runtime/system/windows*) ;; # So are these.
      integrations/*) echo "--header-filter=/integrations/ $file" ;;
      tests/*) echo "$no_analyzer $file" ;;
      */search_kernels.cu) echo "$no_analyzer $file" ;; # The analyzer meets these searches in quantizer_target.cpp.
      *_target.cpp) echo "$no_unset_values $file" ;;
      *) echo "$file" ;;
    esac
  done
}
compiled_files | xargs -L 1 -P "$JOBS" python tools/tidy.py "$CACHE/tidy" build/lint

clang-tidy --quiet "$no_analyzer" tests/fuzz/*.cpp -- -std=c++20 -Iinclude
clang-tidy --quiet src/backends/cpu/borrowed_kernels.cpp -- -std=c++20 -Isrc -Iinclude -DNYB_TARGET=scalar -DNYB_LENDER=avx2
clang-tidy --quiet examples/*.cpp -- -std=c++20 -Iinclude
clang-tidy --quiet examples/*.c bench/*.c -- -std=c99 -Iinclude

# These need the CUDA toolkit's own headers.
tools/if_installed.sh lint-cuda nvcc -- clang-tidy --quiet bench/gpu.cpp tests/cuda/nvcc/*.cu \
  -- -x c++ -std=c++20 -Iinclude -isystem "$(dirname "$(command -v nvcc)")/../include"

# The code for Arm alone is NEON's primitives, which their test includes, what asks for the architecture by name, and
# the kernel for i8mm.
mapfile -t arm_files < <(grep -rl __aarch64__ src --exclude=macos.cpp '--exclude=windows*')
tools/if_installed.sh lint-arm aarch64-linux-gnu-g++ /usr/src/googletest -- \
  clang-tidy --quiet tests/cpp/primitives_target.cpp "${arm_files[@]}" -- -x c++ -std=c++20 -I"$PWD/src" -Iinclude \
  --target=aarch64-linux-gnu -march=armv8.2-a+dotprod -DNYB_TARGET=neon -DNYB_TARGET_HEADER='"simd/neon.hpp"'
tools/if_installed.sh lint-i8mm aarch64-linux-gnu-g++ -- \
  clang-tidy --quiet "$no_unset_values" src/backends/cpu/kernels/matrix_unit_target.cpp -- -std=c++20 -I"$PWD/src" \
  -Iinclude --target=aarch64-linux-gnu -march=armv8.2-a+dotprod+i8mm -DNYB_TARGET=i8mm \
  -DNYB_TARGET_HEADER='"simd/i8mm.hpp"'

# The other systems' headers come from Zig. Its libc++ is too new for this clang-tidy, so Debian's takes that place.
# Usage: tidy_for TARGET HEADERS FILE...
tidy_for() {
  local headers
  headers=$(python -c 'import ziglang; print(ziglang.__path__[0])')/lib/libc/include/$2
  tools/if_installed.sh "lint-$1" /usr/include/c++/v1 -- clang-tidy --quiet "${@:3}" -- -std=c++20 -I"$PWD/src" -Iinclude \
    --target="$1" -nostdlibinc -nostdinc++ -isystem /usr/include/c++/v1 -idirafter "$headers" \
    -Xclang -fno-cxx-modules -DNOMINMAX -DWIN32_LEAN_AND_MEAN
}
tidy_for arm64-apple-macos14 any-darwin-any src/runtime/system/macos.cpp
tidy_for x86_64-w64-windows-gnu any-windows-any src/runtime/system/windows*.cpp tests/cpp/system_calls.cpp
