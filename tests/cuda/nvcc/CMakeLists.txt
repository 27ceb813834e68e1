# What nvcc builds. It has a folder of its own because a source has one language in a folder.
add_executable(nybble_gpu_checks ../engine_checks.cpp ../header_checks.cu ../product_checks.cpp ../search_checks.cpp)
nybble_nvcc(nybble_gpu_checks)
target_compile_options(nybble_gpu_checks PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
target_link_libraries(nybble_gpu_checks PRIVATE nybble_device_checks CUDA::cudart_static)
add_test(NAME on_a_gpu COMMAND nybble_gpu_checks)
set_tests_properties(on_a_gpu PROPERTIES SKIP_RETURN_CODE 77)

# Not every toolkit has cuobjdump and nvdisasm, so the tests' Python environment brings them.
cmake_path(GET Python_EXECUTABLE PARENT_PATH python_programs)
file(GLOB packaged_programs ${python_programs}/../lib/python*/site-packages/nvidia/cu*/bin)
find_program(CUOBJDUMP cuobjdump HINTS ${packaged_programs} ${CUDAToolkit_BIN_DIR})
if(CUOBJDUMP AND Python_EXECUTABLE AND 90 IN_LIST NYBBLE_CUDA_ARCHITECTURES)
  cmake_path(GET CUOBJDUMP PARENT_PATH disassemblers)
  add_test(NAME instruction_budgets COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/../count_instructions.py
    "$<FILTER:$<TARGET_OBJECTS:nybble_cuda>,INCLUDE,tile_kernels_b?f16>" COMMAND_EXPAND_LISTS)
  set_tests_properties(instruction_budgets PROPERTIES ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${disassemblers})
else()
  add_missing_test(instruction_budgets "it needs Python, cuobjdump and machine code for sm_90")
endif()

add_executable(nybble_library_names library_names.cu)
nybble_nvcc(nybble_library_names)
set_target_properties(nybble_library_names PROPERTIES CUDA_STANDARD 17)
target_include_directories(nybble_library_names PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(nybble_library_names PRIVATE CUDA::cublas)
add_test(NAME library_names COMMAND nybble_library_names)
set_tests_properties(library_names PROPERTIES PASS_REGULAR_EXPRESSION
  "^1: cublasSetStream.nullptr, nullptr. failed with status 1 .CUBLAS_STATUS_NOT_INITIALIZED. at [^\n]*names.cu:[0-9]+
600: CUDA_ERROR_NOT_READY failed with status 600 .CUDA_ERROR_NOT_READY. at [^\n]*
1: kBroken failed with status 1 at ")

add_executable(nybble_gpu_bench ${PROJECT_SOURCE_DIR}/bench/gpu.cpp)
target_link_libraries(nybble_gpu_bench PRIVATE nybble CUDA::cublas CUDA::cudart_static)
