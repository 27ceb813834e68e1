# What the library exports, and what a program that links it needs.

# Hidden visibility alone would still export the instances of the standard library's templates.
function(nybble_export_only target symbols)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}.map)
    file(CONFIGURE OUTPUT ${script} CONTENT "{ global: ${symbols}; local: *; };\n")
    target_link_options(${target} PRIVATE "LINKER:--version-script=${script}")
    set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${script})
  endif()
endfunction()

# A program in plain C is linked by the C compiler, which leaves out the C++ runtime.
set(NYBBLE_CXX_RUNTIME ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(REMOVE_ITEM NYBBLE_CXX_RUNTIME ${CMAKE_C_IMPLICIT_LINK_LIBRARIES})
# The pool's threads run until the process ends, so whatever holds their code must not be unloaded. On Windows
# the library sees to that itself, and macOS unloads no library that has thread-local variables.
set(never_unload $<$<PLATFORM_ID:Linux>:LINKER:-z,nodelete>)

if(BUILD_SHARED_LIBS)
  # No release breaks a program, so the name that programs load never changes.
  set_target_properties(nybble PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
  target_link_options(nybble PRIVATE ${never_unload})
  nybble_export_only(nybble nyb_*)
  if(WIN32)
    file(GLOB entry_points src/api/*.cpp)
    set_property(SOURCE ${entry_points} APPEND PROPERTY COMPILE_DEFINITIONS "NYB_API=__declspec(dllexport)")
    set_target_properties(nybble PROPERTIES PREFIX "")
  endif()
else()
  target_link_options(nybble INTERFACE ${never_unload})
  target_link_libraries(nybble INTERFACE ${NYBBLE_CXX_RUNTIME})
endif()
