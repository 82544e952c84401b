# The shared library and the install rules. It comes last, when the static library is complete.

include(${CMAKE_CURRENT_LIST_DIR}/shared.cmake)
o8_add_shared(optim8_shared)
add_library(optim8::shared ALIAS optim8_shared)
target_include_directories(optim8_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# The soname stays, since programs that were linked with 0.1.0 run with every later version.
set_target_properties(optim8_shared PROPERTIES
  EXPORT_NAME shared
  VERSION ${PROJECT_VERSION}
  SOVERSION 0.1)

# What the static library passes on. Given a path to libgomp, CMake would warn that LibTorch's copy
# hides it, which is just what makes the two share one runtime.
get_target_property(o8_libraries optim8 LINK_LIBRARIES)
set(o8_in_build ${o8_libraries})
if("gomp" IN_LIST OpenMP_C_LIB_NAMES)
  list(TRANSFORM o8_in_build REPLACE OpenMP::OpenMP_C gomp)
endif()
list(TRANSFORM o8_in_build REPLACE ".+" "$<BUILD_INTERFACE:$<LINK_ONLY:\\0>>")
set_property(TARGET optim8 PROPERTY INTERFACE_LINK_LIBRARIES ${o8_in_build})

if(NOT O8_INSTALL)
  set_target_properties(optim8_shared PROPERTIES EXCLUDE_FROM_ALL ON)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# An installed static library names what it needs plainly. FindOpenMP would need C enabled in the
# consumer, and would pick the runtime of the consumer's compiler, not the one these objects call.
set(o8_link_names ${o8_libraries})
list(FILTER o8_link_names EXCLUDE REGEX "::")
set(o8_link_flags "")
if(NOT WIN32)
  list(PREPEND o8_link_names ${OpenMP_C_LIB_NAMES})
endif()
if(TARGET o8_checkpoint)
  list(PREPEND o8_link_names ${O8_JANSSON_LIBRARIES})
  set(o8_link_flags ${O8_JANSSON_LIBRARY_DIRS})
endif()
list(REMOVE_DUPLICATES o8_link_names)
if("omp" IN_LIST o8_link_names) # LLVM keeps its runtime off other compilers' paths
  cmake_path(GET OpenMP_omp_LIBRARY PARENT_PATH o8_openmp_folder)
  list(APPEND o8_link_flags ${o8_openmp_folder})
endif()
list(REMOVE_ITEM o8_link_flags ${CMAKE_C_IMPLICIT_LINK_DIRECTORIES})
list(TRANSFORM o8_link_flags PREPEND -L)
list(TRANSFORM o8_link_names PREPEND -l)
list(APPEND o8_link_flags ${o8_link_names})

list(TRANSFORM o8_link_flags REPLACE ".+" "$<INSTALL_INTERFACE:\\0>" OUTPUT_VARIABLE o8_installed)
set_property(TARGET optim8 APPEND PROPERTY INTERFACE_LINK_LIBRARIES ${o8_installed})

set(o8_config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/optim8)
install(TARGETS optim8 optim8_shared EXPORT optim8 INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT optim8 NAMESPACE optim8:: FILE optim8Config.cmake DESTINATION ${o8_config_folder})
write_basic_package_version_file(optim8ConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/optim8ConfigVersion.cmake DESTINATION ${o8_config_folder})
install(DIRECTORY include/optim8 TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/optim8)
if(WIN32) # from which MSVC's lib.exe makes an import library
  install(FILES ${PROJECT_BINARY_DIR}/optim8.def TYPE LIB)
endif()
if(TARGET optim8_cli)
  install(TARGETS optim8_cli)
endif()

# Paths start from the file's own folder, so the installed tree can be moved.
file(RELATIVE_PATH o8_to_includes ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN o8_link_flags " " o8_private_flags)
configure_file(cmake/optim8.pc.in optim8.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/optim8.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
