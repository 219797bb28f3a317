cmake_minimum_required(VERSION 3.20)
project(tokenmill LANGUAGES CXX)

option(TOKENMILL_TESTING "Add the emulated kernel set" OFF)
option(TOKENMILL_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Tokenmill's kernels use vector extensions: build with GCC or Clang.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(tokenmill_options INTERFACE)
target_include_directories(tokenmill_options INTERFACE csrc)
# Exactness: the compiler may not fuse a multiply and an add in one place and not in another.
target_compile_options(tokenmill_options INTERFACE -ffp-contract=off -fno-math-errno)
target_compile_options(tokenmill_options INTERFACE -Wall -Wextra -Wshadow -Wno-psabi)
if(TOKENMILL_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(tokenmill_options INTERFACE ${sanitizers})
  target_link_options(tokenmill_options INTERFACE ${sanitizers})
endif()

add_library(tokenmill_runtime STATIC
  csrc/kernels/dispatch.cpp
  csrc/runtime/adapters.cpp
  csrc/runtime/attention.cpp
  csrc/runtime/bandwidth.cpp
  csrc/runtime/batch_sampler.cpp
  csrc/runtime/block_type.cpp
  csrc/runtime/experts.cpp
  csrc/runtime/mapped_table.cpp
  csrc/runtime/matrix.cpp
  csrc/runtime/memory.cpp
  csrc/runtime/program.cpp
  csrc/runtime/program_heads.cpp
  csrc/runtime/program_rowwise.cpp
  csrc/runtime/program_hidden.cpp
  csrc/runtime/program_images.cpp
  csrc/runtime/program_packed.cpp
  csrc/runtime/recurrence.cpp
  csrc/runtime/sampler.cpp
  csrc/runtime/self_attention.cpp
  csrc/runtime/thread_pool.cpp)
target_link_libraries(tokenmill_runtime PUBLIC tokenmill_options Threads::Threads)

# Only these objects get instruction-set flags, so the build never depends on the machine it is on.
function(add_kernel_set name simd)
  add_library(kernels_${name} OBJECT csrc/kernels/kernel_set.cpp)
  target_link_libraries(kernels_${name} PRIVATE tokenmill_options)
  target_compile_definitions(kernels_${name} PRIVATE
    TOKENMILL_KERNEL_SET=kernels_${name} TOKENMILL_SIMD_${simd})
  # Loops are vectorized and unrolled by hand; -O3 would only lengthen the build.
  target_compile_options(kernels_${name} PRIVATE -O2 ${ARGN} $<$<BOOL:${TOKENMILL_SANITIZE}>:-O0>)
  target_sources(tokenmill_runtime PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_kernel_set(portable PORTABLE)
if(TOKENMILL_TESTING)
  add_kernel_set(emulated EMULATED -O1)
  set_property(SOURCE csrc/kernels/dispatch.cpp PROPERTY COMPILE_DEFINITIONS TOKENMILL_TESTING)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernel_set(avx2 AVX2 ${avx2})
  add_kernel_set(avx2_vnni AVX2 ${avx2} -mavxvnni)
  add_kernel_set(avx512 AVX512 ${avx512})
  add_kernel_set(avx512_vnni AVX512 ${avx512} -mavx512vnni)
  add_kernel_set(avx512_bf16 AVX512 ${avx512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernel_set(neon NEON -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOSTRIP NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
  target_link_libraries(_native PRIVATE tokenmill_runtime)
  install(TARGETS _native LIBRARY DESTINATION tokenmill/backends/cpu)
else()
  add_subdirectory(tests/native)
endif()
