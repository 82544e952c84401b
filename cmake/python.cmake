# The Python package's extension module, with the core linked in. It keeps to the stable ABI of
# Python 3.10, so one build serves all later ones.

# Windows has a library of its own for that ABI, which CMake knows from 3.26.
set(o8_python_module Module)
set(o8_python_suffix .abi3.so)
if(WIN32)
  set(o8_python_module SABIModule)
  set(o8_python_suffix .pyd)
endif()

if(O8_PYTHON_HEADERS) # of another Python than the one that runs the build, as for the wheels
  add_library(Python::${o8_python_module} INTERFACE IMPORTED)
  target_include_directories(Python::${o8_python_module} INTERFACE ${O8_PYTHON_HEADERS})
  target_link_libraries(Python::${o8_python_module} INTERFACE ${O8_PYTHON_LIBRARY})
elseif(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.${o8_python_module})
else()
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.${o8_python_module})
  if(NOT Python_FOUND)
    return()
  endif()
endif()

# Checkpoints have not been added by now.
get_target_property(o8_core_objects optim8 SOURCES)
get_target_property(o8_core_libraries optim8 LINK_LIBRARIES)
add_library(optim8_python MODULE ${o8_core_objects}
  python/native/module.c
  python/native/options.c
  python/native/param.c
  python/native/step.c
  python/native/watch.c)
o8_configure_part(optim8_python)
target_compile_definitions(optim8_python PRIVATE Py_LIMITED_API=0x030A0000)
target_include_directories(optim8_python SYSTEM PRIVATE ${PROJECT_SOURCE_DIR}/third_party)
target_link_libraries(optim8_python PRIVATE ${o8_core_libraries} Python::${o8_python_module})
# The core's functions stay visible, for bench/peers. The module must still call its own.
target_link_options(optim8_python PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:-Bsymbolic,--as-needed>"
                    "$<$<PLATFORM_ID:Windows>:-static>")
set_target_properties(optim8_python PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX ${o8_python_suffix} LIBRARY_OUTPUT_DIRECTORY python)

if(SKBUILD)
  install(TARGETS optim8_python LIBRARY DESTINATION optim8)
  if(O8_RUNTIME_LICENSE) # of what -static links in
    install(FILES ${O8_RUNTIME_LICENSE} DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME MinGW-w64)
  endif()
else()
  set_target_properties(optim8_python PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
