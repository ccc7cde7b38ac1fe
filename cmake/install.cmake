# The installed tree, its CMake package and the archive. The folder names are fixed, since the programs find their other
# parts by them.
include(CMakePackageConfigHelpers)

add_library(preheat::core ALIAS preheat)
set_target_properties(preheat PROPERTIES EXPORT_NAME core)
install(TARGETS preheat EXPORT preheat LIBRARY DESTINATION lib)
if(PREHEAT_TORCH)
  add_library(preheat::torch ALIAS preheat_torch)
  set_target_properties(preheat_torch PROPERTIES EXPORT_NAME torch)
  install(TARGETS preheat_torch EXPORT preheat LIBRARY DESTINATION lib)
endif()
if(PREHEAT_CUDA)
  install(TARGETS preheat_cuda LIBRARY DESTINATION lib)
endif()
install(TARGETS preheat_cli RUNTIME DESTINATION bin)
foreach(folder IN ITEMS lib libexec share)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/${folder}/preheat DESTINATION ${folder} USE_SOURCE_PERMISSIONS OPTIONAL
    PATTERN __pycache__ EXCLUDE)
endforeach()
install(DIRECTORY lib/preheat DESTINATION include FILES_MATCHING PATTERN *.hpp PATTERN agent EXCLUDE)
install(DIRECTORY configs examples slurm DESTINATION share/preheat USE_SOURCE_PERMISSIONS PATTERN __pycache__ EXCLUDE)
install(DIRECTORY docs DESTINATION share/doc/preheat)
install(FILES LICENSE README.md DESTINATION share/doc/preheat)

set(package lib/cmake/preheat)
configure_file(cmake/preheat-config.cmake.in preheat-config.cmake @ONLY)
write_basic_package_version_file(preheat-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT preheat NAMESPACE preheat:: FILE preheat-targets.cmake DESTINATION ${package})
install(FILES cmake/FindLibTorch.cmake ${PROJECT_BINARY_DIR}/preheat-config.cmake
  ${PROJECT_BINARY_DIR}/preheat-config-version.cmake DESTINATION ${package})

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME preheat-${PROJECT_VERSION})
include(CPack)
