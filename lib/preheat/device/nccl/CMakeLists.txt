# The CUDA back end without LibTorch. It is a library of its own, so that only a rank with a GPU to use loads NCCL.
add_library(preheat_cuda SHARED)
preheat_add_folders(preheat_cuda .)
target_link_libraries(preheat_cuda PRIVATE preheat NCCL::NCCL CUDA::cudart CUDA::cublas)
add_dependencies(product preheat_cuda)
