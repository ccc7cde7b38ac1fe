# Builds the suite of the folder above, for a GPU machine that has only CMake, the CUDA toolkit, PyTorch and GoogleTest's
# source. It takes the few parts of Preheat that the suite needs, and so needs no MPI.
#
#   cmake -S tests/backends/gpu -B build -DGOOGLETEST_SOURCE=DIR && cmake --build build && build/backend_tests
cmake_minimum_required(VERSION 3.22)
project(preheat_gpu_tests LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(GOOGLETEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's source tree")

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
list(APPEND CMAKE_MODULE_PATH ${root}/cmake)
find_package(Threads REQUIRED)
find_package(LibTorch REQUIRED)
find_package(CUDAToolkit 12 REQUIRED)
find_package(NCCL REQUIRED)
add_subdirectory(${GOOGLETEST_SOURCE} googletest EXCLUDE_FROM_ALL)

set(parts
  capture/cpu/cpu_graph capture/cpu/graph_memory capture/cuda/cuda_graph capture/device_scope capture/graph
  capture/graph_inputs capture/state_snapshot capture/tensor_group capture/traffic_log
  device/nccl/gpu_product device/nccl/gpu_queue device/nccl/nccl_collectives)
list(TRANSFORM parts REPLACE ".+" ${root}/lib/preheat/\\0.cpp)
add_executable(backend_tests ../graph_test.cpp gpu_test.cpp ${parts})
set_target_properties(backend_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(backend_tests PRIVATE ${root}/lib)
target_compile_definitions(backend_tests PRIVATE NDEBUG FMT_HEADER_ONLY)  # as for libpreheat_torch
target_link_libraries(backend_tests PRIVATE
  LibTorch::cuda NCCL::NCCL CUDA::cudart CUDA::cublas Threads::Threads gmock gtest_main)

enable_testing()
add_test(NAME backend_tests COMMAND backend_tests --gtest_filter=-Gpu*)
add_test(NAME backend_tests.gpu COMMAND backend_tests --gtest_filter=Gpu*)
set_tests_properties(backend_tests.gpu PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "SKIPPED")
