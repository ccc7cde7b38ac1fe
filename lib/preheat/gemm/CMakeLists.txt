preheat_add_folders(preheat ${CMAKE_CURRENT_SOURCE_DIR})

# It has the driver's soname, so it lies where only LD_PRELOAD will find it.
add_library(declared_gpu MODULE declared_gpu/declared_gpu.cpp)
set_target_properties(declared_gpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/preheat)
target_link_options(declared_gpu PRIVATE LINKER:-soname,libcuda.so.1)
add_dependencies(preheat declared_gpu)

configure_file(nvcc-stand-in ${PROJECT_BINARY_DIR}/libexec/preheat/nvcc-stand-in COPYONLY)
file(GLOB_RECURSE worker_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/worker worker/*.py)
foreach(file IN LISTS worker_files)
  configure_file(worker/${file} ${PROJECT_BINARY_DIR}/share/preheat/gemm/${file} COPYONLY)
endforeach()
