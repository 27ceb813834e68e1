# The files that answer src/runtime/system.hpp for this operating system.
set(system_dir ${PROJECT_SOURCE_DIR}/src/runtime/system)
if(WIN32)
  # MSVC has no vector extensions, and clang-cl ignores the options that fix the rounding. GCC misaligns AVX's vectors
  # on Windows' stack.
  if(MSVC OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    message(FATAL_ERROR "On Windows, nybble is built by clang++ or Zig, as docs/install.md shows. "
      "A program that uses its DLL may be built by any compiler.")
  endif()
  target_sources(nybble PRIVATE ${system_dir}/windows.cpp ${system_dir}/windows_files.cpp)
  target_compile_definitions(nybble PRIVATE NOMINMAX WIN32_LEAN_AND_MEAN _CRT_SECURE_NO_WARNINGS)
  target_link_libraries(nybble PRIVATE advapi32)
elseif(APPLE)
  target_sources(nybble PRIVATE ${system_dir}/macos.cpp ${system_dir}/posix.cpp)
elseif(CMAKE_SYSTEM_NAME MATCHES "^(Linux|Android)$")
  target_sources(nybble PRIVATE ${system_dir}/linux.cpp ${system_dir}/linux_affinity.cpp ${system_dir}/linux_limits.cpp
    ${system_dir}/posix.cpp)
else()
  message(FATAL_ERROR "nybble knows Linux, macOS and Windows, and not ${CMAKE_SYSTEM_NAME}")
endif()
