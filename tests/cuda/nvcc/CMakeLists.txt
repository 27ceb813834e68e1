# What nvcc builds. It has a folder of its own because a source has one language in a folder.
add_executable(nybble_gpu_checks ../engine_checks.cpp ../header_checks.cu)
nybble_nvcc(nybble_gpu_checks)
target_compile_options(nybble_gpu_checks PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
target_link_libraries(nybble_gpu_checks PRIVATE nybble_device_checks CUDA::cudart_static)
add_test(NAME on_a_gpu COMMAND nybble_gpu_checks)
set_tests_properties(on_a_gpu PROPERTIES SKIP_RETURN_CODE 77)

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
