# The Python package's library, python/liboptim8.so: the core and the package's own C. Only an
# interpreter can load it. Its name has no version, since a wheel cannot hold links.

include(${CMAKE_CURRENT_LIST_DIR}/shared.cmake)

add_library(o8_python_native OBJECT EXCLUDE_FROM_ALL python/native/footprint.c)
o8_configure_part(o8_python_native)

o8_add_shared(optim8_python)
target_sources(optim8_python PRIVATE $<TARGET_OBJECTS:o8_python_native>)
set_target_properties(optim8_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY python)

if(SKBUILD)
  install(TARGETS optim8_python LIBRARY DESTINATION optim8)
else()
  set_target_properties(optim8_python PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
