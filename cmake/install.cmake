# An installed tree can be moved, and needs neither this checkout nor .deps:
#
#   bin/nybble                 lib/libnybble.so, libnybble_cuda.so, libnybble_hip.so
#   include/nybble/            lib/nybble/: the shared libraries that came from .deps, and licences
#   lib/cmake/nybble/
#
# The component `python` is the package's folder, with its own bin/ and lib/.

set(gpu_libraries "")
set_target_properties(nybble_program PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
set_target_properties(nybble_library PROPERTIES INSTALL_RPATH $ORIGIN/nybble)
if(TARGET nybble_cuda)
  # cuBLASLt from PyPI goes first: torch's cuBLAS, loaded later, needs the one of its own version.
  find_package(CUDAToolkit REQUIRED)
  set(pypi $ORIGIN/../../nvidia)
  set_property(TARGET nybble_cuda PROPERTY INSTALL_RPATH $ORIGIN/nybble
               ${pypi}/cu${CUDAToolkit_VERSION_MAJOR}/lib ${pypi}/cublas/lib
               ${CUDAToolkit_LIBRARY_DIR} /usr/local/cuda/lib64)
  list(APPEND gpu_libraries nybble_cuda)
endif()
if(TARGET nybble_hip)
  cmake_path(GET NYBBLE_HIP_LIBRARY PARENT_PATH rocm)
  set_property(TARGET nybble_hip PROPERTY INSTALL_RPATH $ORIGIN/nybble ${rocm} /opt/rocm/lib)
  list(APPEND gpu_libraries nybble_hip)
endif()

# Each as one file under its soname, since a wheel holds no links. ARGN are install()'s options.
function(nybble_install_dependencies folder)
  install(CODE "
    set(library \"$<TARGET_FILE:nybble_library>\")
    set(deps \"${PROJECT_SOURCE_DIR}/.deps\")
    set(folder \"\${CMAKE_INSTALL_PREFIX}/${folder}\")" ${ARGN})
  install(CODE [[
    file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${library} RESOLVED_DEPENDENCIES_VAR needed
         CONFLICTING_DEPENDENCIES_PREFIX ignored)
    foreach(path ${needed})
      cmake_path(IS_PREFIX deps ${path} NORMALIZE ours)
      if(ours)
        cmake_path(GET path FILENAME soname)
        file(REAL_PATH ${path} file)
        file(INSTALL ${file} DESTINATION ${folder} TYPE FILE RENAME ${soname})
      endif()
    endforeach()]] ${ARGN})
  if(NYBBLE_DOWNLOAD_DEPS)
    install(DIRECTORY .deps/licences DESTINATION ${folder} ${ARGN} PATTERN gtest EXCLUDE)
  endif()
endfunction()

install(TARGETS nybble_program DESTINATION bin)
install(TARGETS nybble_library EXPORT nybble DESTINATION lib INCLUDES DESTINATION include)
if(gpu_libraries)
  install(TARGETS ${gpu_libraries} DESTINATION lib COMPONENT gpu)
endif()
nybble_install_dependencies(lib/nybble)
install(DIRECTORY include/nybble DESTINATION include)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(nybble-config-version.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT nybble FILE nybble-config.cmake NAMESPACE nybble:: DESTINATION lib/cmake/nybble)
install(FILES ${PROJECT_BINARY_DIR}/nybble-config-version.cmake DESTINATION lib/cmake/nybble)

if(NYBBLE_PYTHON)
  set(python COMPONENT python EXCLUDE_FROM_ALL)
  set_target_properties(nybble_python PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/lib/nybble")
  install(TARGETS nybble_python DESTINATION nybble ${python})
  install(TARGETS nybble_program DESTINATION nybble/bin ${python})
  install(TARGETS nybble_library ${gpu_libraries} DESTINATION nybble/lib ${python})
  nybble_install_dependencies(nybble/lib/nybble ${python})
  if(NOT SKBUILD)  # which adds these itself
    install(DIRECTORY python/nybble DESTINATION . ${python} PATTERN __pycache__ EXCLUDE)
  endif()
endif()
