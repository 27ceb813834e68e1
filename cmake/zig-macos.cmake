# A toolchain file: builds for macOS on Arm with Zig, on another system.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(zig_target aarch64-macos)
include(${CMAKE_CURRENT_LIST_DIR}/zig.cmake)
set(CMAKE_NM llvm-nm CACHE FILEPATH "")
set(CMAKE_INSTALL_NAME_TOOL ${NYBBLE_ZIG})  # CMake insists on one, though only installing a shared library uses it
