# libnybble_hip.so, which the program loads at run time. CMake's own HIP language needs a whole ROCm,
# and these sources need only a clang that knows the targets and HIP's runtime.

set(rocm $ENV{ROCM_PATH} /opt/rocm)
find_program(NYBBLE_HIP_COMPILER NAMES amdclang++ clang++-22 clang++
             HINTS ${rocm} PATH_SUFFIXES llvm/bin bin)
find_path(NYBBLE_HIP_INCLUDE_DIR hip/hip_runtime_api.h HINTS ${rocm} PATH_SUFFIXES include)
find_library(NYBBLE_HIP_LIBRARY amdhip64 HINTS ${rocm} PATH_SUFFIXES lib)
if(NOT NYBBLE_HIP_COMPILER OR NOT NYBBLE_HIP_INCLUDE_DIR OR NOT NYBBLE_HIP_LIBRARY)
  message(FATAL_ERROR "The HIP back end needs ROCm, at ROCM_PATH or /opt/rocm. Debian's packages "
                      "also serve: see docs/amd.md. `make HIP_ARCHITECTURES=` builds without it.")
endif()

# The host's side of a launch depends on the lanes of a wave, so a library serves one family.
if(NOT NYBBLE_HIP_ARCHITECTURES MATCHES "gfx1")
  set(family cdna)
  set(lanes 64)
elseif(NOT NYBBLE_HIP_ARCHITECTURES MATCHES "gfx9")
  set(family rdna)
  set(lanes 32)
else()
  message(FATAL_ERROR "HIP_ARCHITECTURES is ${NYBBLE_HIP_ARCHITECTURES}, and one build serves either "
                      "Instinct GPUs (gfx9) or Radeon GPUs (gfx11, gfx12). Name one kind.")
endif()

list(JOIN NYBBLE_HIP_ARCHITECTURES " " targets)
list(TRANSFORM NYBBLE_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE offload)
set(flags -x hip ${offload} -std=c++20 -O3 -fPIC -fvisibility=hidden -fno-strict-aliasing
          -nogpuinc -nogpulib -mcode-object-version=5 -fno-gpu-flush-denormals-to-zero
          -Wall -Wextra -Wno-missing-field-initializers -Wno-pass-failed
          $<$<BOOL:${NYBBLE_WERROR}>:-Werror>
          -I${PROJECT_SOURCE_DIR}/src
          "-isystem$<JOIN:$<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>,$<SEMICOLON>-isystem>"
          -D__HIP_PLATFORM_AMD__ -DNYBBLE_HIP_LANES=${lanes} -include kernels/hip/prelude.h
          -DNYBBLE_GPU_PLATFORM="kernels/hip/platform.h")
if(NOT NYBBLE_HIP_INCLUDE_DIR IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
  list(APPEND flags -isystem${NYBBLE_HIP_INCLUDE_DIR})
endif()

# Hoisted out of the loop over drafts, this kernel's arguments overflow the scalar registers.
set(flags_for_gpu_draft_choice.cpp -mllvm -disable-machine-licm)
# Hoisted out of the loop over tokens, this epilogue's addresses overflow the vector registers.
set(flags_for_hip_cdna_linear_direct.cpp -mllvm -disable-machine-licm)

# The .cpp kernels also build for the host, where the tests run them on an emulator.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.hip ${family}/*.cpp weights/*.cpp ../gpu/*.cpp)
foreach(source ${sources})
  file(RELATIVE_PATH name ${CMAKE_CURRENT_SOURCE_DIR}/.. ${source})
  string(REPLACE / _ name ${name})
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d
                     COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${NYBBLE_HIP_COMPILER} ${flags}
                             ${flags_for_${name}}
                             "-DNYBBLE_HIP_TARGETS=\"${targets}\"" -MD -MF ${object}.d -o ${object}
                             -c ${source}
                     COMMENT "Building HIP object ${name}.o" COMMAND_EXPAND_LISTS VERBATIM)
  list(APPEND objects ${object})
endforeach()

add_library(nybble_hip MODULE ${objects})
set_target_properties(nybble_hip PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(nybble_hip PRIVATE nybble_catalog ${NYBBLE_HIP_LIBRARY})
target_link_options(nybble_hip PRIVATE LINKER:--no-undefined)
