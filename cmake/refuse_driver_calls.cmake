# Fails if one of OBJECTS, which hold uncompressed machine code, calls a routine of the driver. After
# the first such launch the driver keeps a larger stack for every thread: 3.5 GiB on an RTX 5090.

foreach(object ${OBJECTS})
  file(STRINGS ${object} calls REGEX __cuda_syscall LIMIT_COUNT 1)
  if(calls)
    message(FATAL_ERROR "${object} calls ${calls}. Give its bulk copies a .shared::cta destination.")
  endif()
endforeach()
