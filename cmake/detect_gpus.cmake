# Replaces the architecture `native` with the targets of this machine's GPUs, if it has any. The
# Makefile does the same for its own variables.

function(nybble_detect kind)
  if(NOT NYBBLE_${kind}_ARCHITECTURES STREQUAL native)
    return()
  endif()
  set(found "")
  if(NOT "$ENV{DEVICE}" STREQUAL cpu)
    string(TOLOWER ${kind} name)
    execute_process(COMMAND sh ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/detect_${name}.sh ${ARGN}
                    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE
                    ERROR_VARIABLE complaints RESULT_VARIABLE failed)
    if(complaints)
      message(WARNING "${complaints}")
    endif()
    if(failed)
      set(nybble_unusable_gpu TRUE PARENT_SCOPE)
    endif()
  endif()
  message(STATUS "${kind} targets of this machine: '${found}'")
  set(NYBBLE_${kind}_ARCHITECTURES "${found}" PARENT_SCOPE)
endfunction()

# The toolkit's usual place is not on PATH, where alone CMake would look.
execute_process(COMMAND sh ${CMAKE_CURRENT_LIST_DIR}/find_nvcc.sh
                OUTPUT_VARIABLE NYBBLE_NVCC OUTPUT_STRIP_TRAILING_WHITESPACE)
if(EXISTS "${NYBBLE_NVCC}")
  set(ENV{CUDACXX} ${NYBBLE_NVCC})
endif()
nybble_detect(CUDA ${NYBBLE_NVCC})
nybble_detect(HIP)
if(nybble_unusable_gpu AND NOT NYBBLE_CUDA_ARCHITECTURES AND NOT NYBBLE_HIP_ARCHITECTURES)
  message(FATAL_ERROR "This machine's GPU cannot be built for, as said above. "
                      "To build for the CPU alone, set DEVICE=cpu in the environment.")
endif()
