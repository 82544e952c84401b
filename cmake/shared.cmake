# The shared library, from the objects of the static one, which must be complete by now.

get_target_property(o8_objects optim8 SOURCES)
get_target_property(o8_libraries optim8 LINK_LIBRARIES)

add_library(optim8_shared SHARED ${o8_objects})
add_library(optim8::shared ALIAS optim8_shared)
# Two targets that list one generated file must not both be the first to make it.
add_dependencies(optim8_shared optim8)
target_include_directories(optim8_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(optim8_shared PRIVATE ${o8_libraries})
target_link_options(optim8_shared PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map LINKER:--as-needed)
set_target_properties(optim8_shared PROPERTIES
  OUTPUT_NAME optim8
  EXPORT_NAME shared
  LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)
