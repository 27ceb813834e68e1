add_library(nybble_device_runner STATIC refusals.cpp runner.cpp trials.cpp)
nybble_internal(nybble_device_runner)
target_compile_options(nybble_device_runner PRIVATE -O0)
target_link_libraries(nybble_device_runner PUBLIC nybble)

# The checks that every device with a full set of operations must pass. A program adds its own, and names its device.
add_library(nybble_device_checks OBJECT fault_checks.cpp harness.cpp input_checks.cpp product_checks.cpp
  tensor_checks.cpp)
nybble_internal(nybble_device_checks)
target_compile_options(nybble_device_checks PRIVATE -O1)
target_link_libraries(nybble_device_checks PUBLIC nybble_device_runner)
set(NYBBLE_CHECK_FAMILIES dense edges faults inputs large stacked tensors PARENT_SCOPE)
