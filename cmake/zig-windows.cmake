# A toolchain file: builds for Windows on x86-64 with Zig. On another system, programs run under Wine.
if(NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
  set(CMAKE_CROSSCOMPILING_EMULATOR wine)
endif()
set(zig_target x86_64-windows-gnu)
include(${CMAKE_CURRENT_LIST_DIR}/zig.cmake)
set(CMAKE_RC_COMPILER ${NYBBLE_ZIG})  # CMake insists on one, though nothing here has resources
