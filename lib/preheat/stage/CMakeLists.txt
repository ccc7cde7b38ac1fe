# The library that links LibTorch: capture/ and stage/.
add_library(preheat_torch SHARED)
preheat_add_folders(preheat_torch ../capture ../capture/cpu .)
target_link_libraries(preheat_torch PUBLIC preheat LibTorch::cpu)
if(PREHEAT_CUDA)
  preheat_add_folders(preheat_torch ../capture/cuda)
  target_link_libraries(preheat_torch PRIVATE LibTorch::cuda CUDA::cudart)
else()
  preheat_add_folders(preheat_torch ../capture/no_cuda)
endif()
# A PyTorch wheel has its own version of fmt among its headers, which the system's fmt library would not match.
target_compile_definitions(preheat_torch PUBLIC FMT_HEADER_ONLY)
# Some of LibTorch's classes have other members without NDEBUG, and it is built with it.
target_compile_definitions(preheat_torch PRIVATE NDEBUG)
# The time goes into LibTorch's kernels. Optimising its inline headers would only double this target's build.
if(NOT CMAKE_BUILD_TYPE)
  target_compile_options(preheat_torch PRIVATE -O0)
endif()
target_precompile_headers(preheat_torch PRIVATE <ATen/ATen.h> <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp>)
add_dependencies(product preheat_torch)
