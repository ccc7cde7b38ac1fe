# The core: everything that does not need LibTorch.
add_library(preheat SHARED)
preheat_add_folders(preheat
  files
  config
  plan
  report
  process
  cluster
  device
  device/mpi
  health
  manifest
  rehearsal
  run
)
target_include_directories(preheat PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/lib> $<INSTALL_INTERFACE:include>)
target_compile_features(preheat PUBLIC cxx_std_20)
target_link_libraries(preheat
  PUBLIC MPI::MPI_CXX Threads::Threads fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE yaml-cpp::yaml-cpp ${CMAKE_DL_LIBS}
)
target_compile_definitions(preheat PRIVATE PREHEAT_VERSION="${PROJECT_VERSION}")
target_precompile_headers(preheat PRIVATE
  <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp> <chrono> <filesystem> <fstream> <mutex> <set> <thread>
)
add_dependencies(product preheat)
add_subdirectory(cache)
add_subdirectory(gemm)

# The agent, which runs inside the user's Python.
file(GLOB_RECURSE agent_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/rehearsal rehearsal/agent/*.py)
foreach(file IN LISTS agent_files)
  configure_file(rehearsal/${file} ${PROJECT_BINARY_DIR}/share/preheat/${file} COPYONLY)
endforeach()

# Where to look for bubblewrap when the job's PATH has none.
find_program(PREHEAT_BWRAP bwrap)
target_compile_definitions(preheat PRIVATE PREHEAT_BWRAP="${PREHEAT_BWRAP}")

if(PREHEAT_CUDA)
  add_subdirectory(device/nccl)
endif()
if(PREHEAT_TORCH)
  add_subdirectory(stage)
endif()
