# scikit-build-core sets SKBUILD_SABI_COMPONENT where the wheel is for the stable ABI. Without that component, nanobind
# builds for this one version of Python.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE arrays.cpp devices.cpp gguf.cpp
  module.cpp operations.cpp tensors.cpp torch.cpp torch_steps.cpp torch_team.cpp)
nybble_warnings(_core)
target_link_libraries(_core PRIVATE nybble)
# Another copy of the C API in the process must not mix with this one.
nybble_export_only(_core PyInit__core)
if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION nybble)
  include(Licenses.cmake)
else()
  # The package, for PYTHONPATH=<build folder>/package.
  set(package ${PROJECT_BINARY_DIR}/package/nybble)
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/python/nybble ../nybble/*)
  list(FILTER modules EXCLUDE REGEX "\\.so$|__pycache__$")
  file(MAKE_DIRECTORY ${package})
  foreach(module IN LISTS modules)
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/nybble/${module} ${package}/${module} SYMBOLIC)
  endforeach()
endif()
