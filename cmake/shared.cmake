# o8_add_shared(TARGET): a liboptim8.so from the objects that the static library has by now.

include_guard()

function(o8_add_shared target)
  get_target_property(objects optim8 SOURCES)
  get_target_property(libraries optim8 LINK_LIBRARIES)
  set(exports ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)

  add_library(${target} SHARED ${objects})
  target_link_libraries(${target} PRIVATE ${libraries})
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports} LINKER:--as-needed)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME optim8 LINK_DEPENDS ${exports})
endfunction()
