# Replaces the architecture `native` with the targets of this machine's GPUs, if it has any.

function(nybble_detect kind)
  if(NYBBLE_${kind}_ARCHITECTURES STREQUAL native)
    string(TOLOWER ${kind} name)
    execute_process(COMMAND sh ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/detect_${name}.sh ${ARGN}
                    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE)
    message(STATUS "${kind} targets of this machine: '${found}'")
    set(NYBBLE_${kind}_ARCHITECTURES "${found}" PARENT_SCOPE)
  endif()
endfunction()

# The toolkit's usual place is not on PATH, where alone CMake would look.
find_program(NYBBLE_NVCC NAMES $ENV{CUDACXX} nvcc PATHS /usr/local/cuda/bin NO_CACHE)
if(NYBBLE_NVCC AND NOT DEFINED ENV{CUDACXX})
  set(ENV{CUDACXX} ${NYBBLE_NVCC})
endif()
nybble_detect(CUDA ${NYBBLE_NVCC})
nybble_detect(HIP)
