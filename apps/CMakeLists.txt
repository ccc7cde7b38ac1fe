add_executable(preheat_cli)
preheat_add_folders(preheat_cli preheat)
set_target_properties(preheat_cli PROPERTIES OUTPUT_NAME preheat)
target_link_libraries(preheat_cli PRIVATE preheat CLI11::CLI11)
# Compiling CLI11 is most of the cost of each file, so they are compiled as one.
set_target_properties(preheat_cli PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(preheat_cli PRIVATE -O0)
add_dependencies(product preheat_cli)

# The small programs that a rank starts. They link nothing of ours, so that they start at once.
foreach(name IN ITEMS keeper witness)
  add_executable(preheat-${name})
  preheat_add_folders(preheat-${name} ${name})
  target_include_directories(preheat-${name} PRIVATE ${PROJECT_SOURCE_DIR}/lib)
  set_target_properties(preheat-${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec/preheat)
  add_dependencies(preheat preheat-${name})
endforeach()
