# Configures SOURCE in the folder WORK, without CANN and then with the mock of its package. Whatever is compiled both
# times must have the same command, and be installed in the same place.
file(REMOVE_RECURSE ${WORK})
foreach(name include/kernel_tiling/kernel_tiling.h lib64/libascendcl.so lib64/libtiling_api.a lib64/libplatform.so)
  file(WRITE ${WORK}/cann/${name} "")
endforeach()
set(ENV{ASCEND_HOME_PATH} ${WORK}/cann)
set(ENV{ASC_DIR} ${CMAKE_CURRENT_LIST_DIR}/package)

# Sets `commands` and `prefix`.
function(configure ascend)
  file(REMOVE_RECURSE ${WORK}/build)
  execute_process(COMMAND ${CMAKE_COMMAND} -S ${SOURCE} -B ${WORK}/build -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
    -DNYBBLE_CUDA=OFF -DNYBBLE_ASCEND=${ascend} OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  file(STRINGS ${WORK}/build/compile_commands.json commands REGEX "\"command\"")
  list(SORT commands)  # the order of the targets changes from run to run
  file(STRINGS ${WORK}/build/CMakeCache.txt prefix REGEX "^CMAKE_INSTALL_PREFIX:")
  set(commands "${commands}" PARENT_SCOPE)
  set(prefix "${prefix}" PARENT_SCOPE)
endfunction()

configure(OFF)
list(FILTER commands EXCLUDE REGEX "backends/ascend/")
set(plain_commands "${commands}")
set(plain_prefix "${prefix}")

foreach(ascend AUTO ON)
  configure(${ascend})
  if(NOT commands MATCHES " -O3 [^;]*ascend/device.cpp")
    message(FATAL_ERROR "With ${ascend}, the back end is missing or not optimized: ${commands}")
  endif()
  list(FILTER commands EXCLUDE REGEX "backends/ascend/")
  if(NOT commands STREQUAL plain_commands OR NOT prefix STREQUAL plain_prefix)
    message(FATAL_ERROR "With ${ascend}, the package changed the build: ${prefix} ${commands}")
  endif()
endforeach()
