# The library, its headers, and the package that find_package(nybble) reads.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/nybble)
install(TARGETS nybble EXPORT nybble)
install(DIRECTORY include/nybble TYPE INCLUDE)
install(EXPORT nybble NAMESPACE nybble:: FILE nybbleTargets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(nybbleConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
set(NYBBLE_NEEDS_CUDA_RUNTIME OFF)
if(NOT BUILD_SHARED_LIBS)
  set(NYBBLE_NEEDS_CUDA_RUNTIME ${NYBBLE_HAS_CUDA})
endif()
configure_file(cmake/nybbleConfig.cmake.in nybbleConfig.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/nybbleConfig.cmake ${PROJECT_BINARY_DIR}/nybbleConfigVersion.cmake
  DESTINATION ${package_dir})
