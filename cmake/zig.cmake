# What the toolchain files zig-*.cmake share. Zig is Clang with the headers and libraries of other systems, and
# `pip install ziglang` brings it. `zig_target` names the system.
if(Python_EXECUTABLE AND NOT NYBBLE_ZIG)  # pip's build environment may not be on the PATH
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import ziglang; print(ziglang.__path__[0])"
    OUTPUT_VARIABLE zig_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_program(NYBBLE_ZIG NAMES zig python-zig HINTS ${zig_package} REQUIRED)
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES NYBBLE_ZIG)
set(CMAKE_C_COMPILER ${NYBBLE_ZIG} cc -target ${zig_target})
set(CMAKE_CXX_COMPILER ${NYBBLE_ZIG} c++ -target ${zig_target})
set(CMAKE_AR ${NYBBLE_ZIG} CACHE FILEPATH "")
set(CMAKE_USER_MAKE_RULES_OVERRIDE ${CMAKE_CURRENT_LIST_DIR}/zig-rules.cmake)
# Zig would otherwise add debugging information, and its checks for undefined behaviour.
set(CMAKE_C_FLAGS_INIT "-g0 -fno-sanitize=undefined")
set(CMAKE_CXX_FLAGS_INIT ${CMAKE_C_FLAGS_INIT})
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
