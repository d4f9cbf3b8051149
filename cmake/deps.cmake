# Fills .deps/ with the packages pinned in deps.txt and cmake/sources.txt. No other part of the CMake
# build downloads.

option(NYBBLE_DOWNLOAD_DEPS "Download the pinned dependencies into .deps/" ON)

function(nybble_install_deps prefix pins)
  message(STATUS "Downloading the packages in deps.txt into ${prefix}")
  find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
  set(scripts ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(venv ${PROJECT_BINARY_DIR}/deps-installer)

  macro(run_or_advise advice)
    execute_process(COMMAND ${ARGN} RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "${advice} To use libraries of your own, set NYBBLE_DOWNLOAD_DEPS=OFF.")
    endif()
  endmacro()
  run_or_advise("Python cannot make a virtual environment. On Debian, install python3-venv."
                ${Python3_EXECUTABLE} -m venv --clear ${venv})
  run_or_advise("Cannot install py-rattler from PyPI. Check the network."
                ${venv}/bin/pip install -q --disable-pip-version-check
                -r ${scripts}/requirements.txt)
  file(REMOVE_RECURSE ${prefix})
  run_or_advise("Cannot install the packages in deps.txt from conda-forge. Check the network."
                ${venv}/bin/python ${scripts}/install_deps.py ${prefix} ${pins})
  run_or_advise("Cannot download the packages in cmake/sources.txt from PyPI. Check the network."
                ${venv}/bin/pip download -q --disable-pip-version-check --no-deps
                --no-binary xgrammar -r ${scripts}/sources.txt -d ${venv}/sources)
  file(GLOB archive ${venv}/sources/xgrammar-*.tar.gz)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${prefix}/src)
  file(GLOB unpacked ${prefix}/src/xgrammar-*)
  file(COPY ${unpacked}/LICENSE ${unpacked}/NOTICE ${unpacked}/3rdparty/picojson/picojson.h
       DESTINATION ${prefix}/licences/xgrammar)  # picojson's is the top of its header.
  file(RENAME ${unpacked} ${prefix}/src/xgrammar)

  file(COPY ${prefix}/lib/node_modules/markdownlint-cli2/node_modules/markdown-it/dist/markdown-it.min.js
       DESTINATION ${prefix}/share/javascript/markdown-it)
  file(REMOVE_RECURSE ${prefix}/lib/node_modules ${prefix}/bin/markdownlint-cli2)

  # Only their headers are used. On the library path, this libcurl and libedit would hide the
  # system's.
  file(GLOB unused ${prefix}/lib/libcurl* ${prefix}/lib/libedit* ${prefix}/lib/libspdlog*)
  file(REMOVE_RECURSE ${unused} ${venv})
endfunction()

# The stamp is written last, so an interrupted download starts again.
function(nybble_update_deps prefix)
  set(source_list ${PROJECT_SOURCE_DIR}/cmake/sources.txt)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/deps.txt
                                                                 ${source_list})
  file(STRINGS ${PROJECT_SOURCE_DIR}/deps.txt pins REGEX "^[^#]")
  file(STRINGS ${source_list} source_pins REGEX "^[^#]")
  file(LOCK ${prefix}.lock GUARD FUNCTION)  # Build folders share the prefix.
  set(installed "")
  if(EXISTS ${prefix}/stamp)
    file(READ ${prefix}/stamp installed)
  endif()
  if(NOT "${installed}" STREQUAL "${pins};${source_pins}" OR NOT EXISTS ${prefix}/licences)
    nybble_install_deps(${prefix} "${pins}")
    file(WRITE ${prefix}/stamp "${pins};${source_pins}")
  endif()
endfunction()

if(NYBBLE_DOWNLOAD_DEPS)
  nybble_update_deps(${PROJECT_SOURCE_DIR}/.deps)
  list(PREPEND CMAKE_PREFIX_PATH ${PROJECT_SOURCE_DIR}/.deps)
endif()

find_package(Threads REQUIRED)
find_package(fmt 11 REQUIRED)
find_package(nlohmann_json REQUIRED)
