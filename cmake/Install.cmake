# The library, its headers, and the files that find_package(nybble) and pkg-config read.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS nybble EXPORT nybble INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/nybble TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/nybble)
install(EXPORT nybble NAMESPACE nybble:: FILE nybbleTargets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(nybbleConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
set(NYBBLE_NEEDS_CUDA_RUNTIME OFF)
if(NOT BUILD_SHARED_LIBS)
  set(NYBBLE_NEEDS_CUDA_RUNTIME ${NYBBLE_HAS_CUDA})
endif()
configure_file(cmake/nybbleConfig.cmake.in nybbleConfig.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/nybbleConfig.cmake ${PROJECT_BINARY_DIR}/nybbleConfigVersion.cmake
  DESTINATION ${package_dir})

# pkg-config knows no targets, so it gets what the library links as flags.
get_target_property(linked nybble LINK_LIBRARIES)
set(flags -pthread -Wl,-z,nodelete)
foreach(library IN LISTS linked NYBBLE_CXX_RUNTIME)
  if(library STREQUAL "CUDA::cudart_static")
    get_target_property(file ${library} IMPORTED_LOCATION)
    list(APPEND flags "\"${file}\"" -ldl -lrt)
  elseif(IS_ABSOLUTE "${library}")
    list(APPEND flags "\"${library}\"")
  elseif(NOT library STREQUAL "Threads::Threads")
    list(APPEND flags -l${library})
  endif()
endforeach()
if(BUILD_SHARED_LIBS)
  list(JOIN flags " " NYBBLE_PC_LIBS_PRIVATE)
else()
  list(JOIN flags " " NYBBLE_PC_LIBS)  # so that it links without --static too
endif()
file(RELATIVE_PATH NYBBLE_PC_INCLUDEDIR ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/nybble.pc.in nybble.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/nybble.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
