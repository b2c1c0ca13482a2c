cmake_minimum_required(VERSION 3.20)
project(intel_spec_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include(CheckCXXSourceCompiles)

# The unrolled loops are nested generic lambdas that use their function's constexpr values. In
# C++17, MSVC's default lambda processor captures those, and they stop being constants.
if(MSVC)
  add_compile_options(/Zc:lambda)
endif()

# GCC cannot align its spills to more than Windows' 16 bytes. Python brings none of its runtime.
if(MINGW)
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>)
  add_link_options(-static)
endif()

# A switch over operations or codings has no default, and must name them all.
add_compile_options($<IF:$<CXX_COMPILER_ID:MSVC>,/we4062,-Werror=switch>)

option(INTEL_SPEC_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
if(INTEL_SPEC_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options(-g1 ${sanitizers})
  add_link_options(${sanitizers})
endif()

# The arithmetic needs no OpenVINO. Baseline files come first, so that the linker keeps their
# copies of inline functions.
add_library(arithmetic STATIC
  arithmetic/instruction_sets.cpp arithmetic/pack.cpp arithmetic/reference.cpp
  arithmetic/reference_linear.cpp arithmetic/self_check.cpp)

# A fourth argument is a statement that the compiler must accept, too.
function(add_instruction_set name gnu_flags msvc_flag)
  if(MSVC)
    set(flags ${msvc_flag})
  else()
    set(flags -mavx2 -mfma -mf16c ${gnu_flags})
  endif()
  list(JOIN flags " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("#include <immintrin.h>\nint main(int n, char** at) { ${ARGN}; }"
    compiles_${name})
  if(compiles_${name})
    string(TOUPPER ${name} macro)
    target_sources(arithmetic PRIVATE arithmetic/${name}.cpp)
    target_compile_definitions(arithmetic PRIVATE INTEL_SPEC_${macro})
    set_source_files_properties(arithmetic/${name}.cpp PROPERTIES COMPILE_OPTIONS "${flags}")
  endif()
endfunction()

add_instruction_set(avx2 "" /arch:AVX2)
add_instruction_set(avx_vnni -mavxvnni /arch:AVX2)
set(avx512_flags "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")
add_instruction_set(avx512 "${avx512_flags}" /arch:AVX512)
add_instruction_set(avx512_vnni "${avx512_flags};-mavx512vnni" /arch:AVX512)
add_instruction_set(amx "${avx512_flags};-mavx512vnni;-mamx-tile;-mamx-int8" /arch:AVX512
  "_tile_loadd(0, at, n)")
if(NOT compiles_avx2)
  message(FATAL_ERROR "The kernels need a compiler for x86-64 with AVX2.")
endif()

# Equal bits on every instruction set: the compiler may not fuse or reorder float arithmetic.
if(MSVC)
  target_compile_options(arithmetic PRIVATE /fp:precise)
else()
  target_compile_options(arithmetic PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math)
endif()

# Both libraries build the shared operations, each over threads of its own.
set(operations operations/attention.cpp operations/entry_points.cpp operations/linear.cpp)

find_package(Threads REQUIRED)
add_library(intel_spec_executor MODULE
  executor/check.cpp executor/entry_points.cpp executor/indexed_attention.cpp
  executor/recurrence.cpp executor/run.cpp executor/team.cpp ${operations})
target_link_libraries(intel_spec_executor PRIVATE arithmetic Threads::Threads)
if(NOT MSVC)
  target_compile_options(intel_spec_executor PRIVATE -ffp-contract=off)
endif()

# Python reads what was built, before it loads any of that.
function(install_with_info entries)
  file(GENERATE OUTPUT "${CMAKE_BINARY_DIR}/build_info.json"
    CONTENT "{\"executor\": \"$<TARGET_FILE_NAME:intel_spec_executor>\"${entries}}\n")
  install(TARGETS intel_spec_executor ${ARGN} LIBRARY DESTINATION intel_spec/kernels)
  install(FILES "${CMAKE_BINARY_DIR}/build_info.json" DESTINATION intel_spec/kernels)
endfunction()

# The extension shares C++ classes with OpenVINO, which on Windows takes Microsoft's conventions.
if(MINGW)
  install_with_info("")
  return()
endif()

# Headers, libraries and TBB all come from the openvino wheel.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
    "import importlib.util as u; print(u.find_spec('openvino').submodule_search_locations[0])"
  OUTPUT_VARIABLE openvino_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(TO_CMAKE_PATH "${openvino_root}" openvino_root)
find_package(OpenVINO REQUIRED COMPONENTS Runtime PATHS "${openvino_root}/cmake" NO_DEFAULT_PATH)
find_package(TBB REQUIRED COMPONENTS tbb PATHS "${openvino_root}/cmake" NO_DEFAULT_PATH)

add_library(intel_spec_kernels MODULE openvino/extension.cpp openvino/ops.cpp ${operations})
target_compile_definitions(intel_spec_kernels PRIVATE IMPLEMENT_OPENVINO_EXTENSION_API)
target_link_libraries(intel_spec_kernels PRIVATE arithmetic openvino::runtime TBB::tbb)

# The extension fits one OpenVINO release.
install_with_info(
  ", \"library\": \"$<TARGET_FILE_NAME:intel_spec_kernels>\", \"openvino\": \"${OpenVINO_VERSION}\""
  intel_spec_kernels)
