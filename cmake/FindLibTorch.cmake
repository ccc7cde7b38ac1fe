# Finds LibTorch in CMAKE_PREFIX_PATH, or in the PyTorch package of the python3 on the path. PyTorch's own CMake
# package is not used: that of a CUDA wheel refuses to load without a CUDA compiler, even for the CPU parts.
#
#   LibTorch::cpu    the tensors, operators and autograd
#   LibTorch::cuda   the same, with their CUDA parts; defined if this LibTorch has them
#   LibTorch_WHEELS  the folder in which pip puts the NVIDIA libraries that PyTorch was built with
if(NOT LibTorch_INCLUDE_DIR)
  execute_process(
    COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE LibTorch_PACKAGE OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(LibTorch_INCLUDE_DIR ATen/ATen.h HINTS ${LibTorch_PACKAGE}/include)
foreach(name IN ITEMS c10 torch_cpu c10_cuda torch_cuda)
  find_library(LibTorch_${name} ${name} HINTS ${LibTorch_INCLUDE_DIR}/../lib)
endforeach()
set(LibTorch_WHEELS ${LibTorch_INCLUDE_DIR}/../../nvidia)

if(LibTorch_INCLUDE_DIR)
  file(STRINGS ${LibTorch_INCLUDE_DIR}/../share/cmake/Torch/TorchConfigVersion.cmake LibTorch_VERSION
    REGEX "PACKAGE_VERSION \"" LIMIT_COUNT 1)
  string(REGEX MATCH "[0-9][0-9.]+" LibTorch_VERSION "${LibTorch_VERSION}")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_torch_cpu LibTorch_c10 LibTorch_INCLUDE_DIR VERSION_VAR LibTorch_VERSION)

if(LibTorch_FOUND AND NOT TARGET LibTorch::cpu)
  add_library(LibTorch::cpu INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::cpu INTERFACE ${LibTorch_INCLUDE_DIR} ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)
  target_link_libraries(LibTorch::cpu INTERFACE ${LibTorch_torch_cpu} ${LibTorch_c10})
  if(LibTorch_torch_cuda AND LibTorch_c10_cuda)
    add_library(LibTorch::cuda INTERFACE IMPORTED GLOBAL)
    target_link_libraries(LibTorch::cuda INTERFACE ${LibTorch_torch_cuda} ${LibTorch_c10_cuda} LibTorch::cpu)
  endif()
endif()
