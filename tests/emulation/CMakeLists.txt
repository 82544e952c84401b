# A host stand-in for the CUDA runtime, on which the real kernels and launch code run as C++.
enable_language(CXX)
find_package(Boost REQUIRED CONFIG COMPONENTS context)
find_package(Threads REQUIRED)

add_library(o8_cuda_runtime STATIC
  runtime/allocations.cpp runtime/device.cpp runtime/events.cpp runtime/graphs.cpp
  runtime/launch.cpp runtime/memory.cpp runtime/queue.cpp runtime/streams.cpp runtime/warp.cpp)
# A shared optim8 and its caller both link this. Visible symbols make them share one device.
set_target_properties(o8_cuda_runtime PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET default)
target_include_directories(o8_cuda_runtime PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(o8_cuda_runtime PUBLIC O8_HAVE_CUDA O8_CUDA_EMULATED)
target_link_libraries(o8_cuda_runtime PRIVATE Boost::context Threads::Threads)

if(O8_BUILD_TESTS)
  enable_testing()
  add_subdirectory(selftest)
endif()
