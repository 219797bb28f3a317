add_executable(kernel_tests
  main.cpp
  matmul_test.cpp
  stored_test.cpp
  attention_test.cpp
  recurrence_test.cpp
  program_test.cpp)
target_link_libraries(kernel_tests PRIVATE tokenmill_runtime)
