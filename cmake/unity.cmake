# Compiles a target's files of one folder as one unit, so that their headers are parsed and their
# templates optimized once. A file with compiler options of its own stays apart.

# These compile one by one. Highway includes a CPU kernel's file once for each instruction set, and
# GPU kernels, emulators and model families each have the same private names as their siblings.
set(NYBBLE_NO_UNITY
    "^src/kernels/(cpu|gpu|cuda|hip)/|^tests/kernels/.*(emulator|fibers)\\.cpp$|^src/models/[^/]*$")

function(nybble_group_by_folder target)
  get_property(sources TARGET ${target} PROPERTY SOURCES)
  get_property(home TARGET ${target} PROPERTY SOURCE_DIR)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  if(NOT sources)
    return()
  endif()
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${home} NORMALIZE)
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
    if(name MATCHES "^(src|tests)/" AND NOT name MATCHES "${NYBBLE_NO_UNITY}")
      cmake_path(GET name PARENT_PATH folder)
      string(MAKE_C_IDENTIFIER ${folder} group)
      set_property(SOURCE ${source} TARGET_DIRECTORY ${target} PROPERTY UNITY_GROUP ${group})
    endif()
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
    UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
endfunction()

# For every target of this CMake folder and those below it.
function(nybble_unity_build folder)
  get_property(targets DIRECTORY ${folder} PROPERTY BUILDSYSTEM_TARGETS)
  get_property(children DIRECTORY ${folder} PROPERTY SUBDIRECTORIES)
  foreach(target ${targets})
    nybble_group_by_folder(${target})
  endforeach()
  foreach(child ${children})
    nybble_unity_build(${child})
  endforeach()
endfunction()
