# Our kernels in vendor/patches join ggml's CPU backends. llama.cpp's files stay as they are: four calls are renamed.
# They lean on ggml's internals, so another llama.cpp may not take them. Whether their results are right is checked
# where they run, by vendor/patches/check.cpp.
file(GLOB kernels CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/vendor/patches/*.cpp")
# The file that calls, its callee, and the function of dispatch.cpp that is called instead.
set(renamed_calls
    ggml-cpu.c/ggml_cpu_extra_compute_forward/patched_compute_forward
    ggml-cpu.c/ggml_cpu_extra_work_size/patched_work_size
    ggml-cpu.cpp/ggml_backend_cpu_repack_buffer_type/patched_repack_buffer_type
    ggml-cpu.cpp/ggml_cpu_init/patched_cpu_init)

# The shim keeps the reason for `llama-cpp info`.
function(leave_kernels_out level reason)
    message(${level} "llama_cpp's own CPU kernels are not built: ${reason}. ggml's are used. ${ARGN}")
    set_property(SOURCE "${PROJECT_SOURCE_DIR}/llama_cpp/_native/shim/kernels.cpp"
                 APPEND PROPERTY COMPILE_DEFINITIONS "SHIM_KERNELS_NOT_BUILT=\"${reason}\"")
endfunction()

# Sets KERNELS_COMPILE, for the last CPU backend, which has the most instructions. Tried again when an input changes.
function(try_kernels log)
    list(GET cpu_backends -1 backend)
    get_target_property(flags ${backend} COMPILE_OPTIONS)
    list(FILTER flags INCLUDE REGEX "^-m")
    set(inputs "${LLAMA_BUILD_COMMIT} ${flags} ${CMAKE_CXX_FLAGS}")
    file(GLOB_RECURSE files "${PROJECT_SOURCE_DIR}/vendor/patches/*")
    foreach(file IN LISTS files)
        file(SHA256 "${file}" hash)
        string(APPEND inputs " ${hash}")
    endforeach()
    string(SHA256 inputs "${inputs}")
    if(KERNELS_COMPILE AND inputs STREQUAL KERNELS_TRIED)
        return()
    endif()

    # As one file and without optimisation, this takes a few seconds.
    set(text "")
    foreach(file IN LISTS kernels)
        string(APPEND text "#include \"${file}\"\n")
    endforeach()
    file(WRITE "${PROJECT_BINARY_DIR}/kernels/all.cpp" "${text}")
    set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
    try_compile(KERNELS_COMPILE "${PROJECT_BINARY_DIR}/kernels" SOURCES "${PROJECT_BINARY_DIR}/kernels/all.cpp"
                CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${ggml_source}/../include;${ggml_source};${ggml_source}/ggml-cpu"
                COMPILE_DEFINITIONS ${flags} -O0 CXX_STANDARD 17 OUTPUT_VARIABLE output)
    file(WRITE "${log}" "${output}")
    set(KERNELS_TRIED ${inputs} CACHE INTERNAL "")
endfunction()

if(NOT cpu_backends)
    leave_kernels_out(STATUS "this build has no CPU backend")
    return()
elseif(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    leave_kernels_out(STATUS "they are for x86-64")
    return()
elseif(MSVC)
    leave_kernels_out(STATUS "they need GCC or Clang, not MSVC or clang-cl")
    return()
endif()

# A rename that matches nothing would build without complaint, and leave ggml's slower kernels in charge.
foreach(call IN LISTS renamed_calls)
    string(REGEX MATCH "(.*)/(.*)/" _ "${call}")
    set(file ${CMAKE_MATCH_1})
    set(theirs ${CMAKE_MATCH_2})
    set(path "${ggml_source}/ggml-cpu/${file}")
    set(lines "")
    if(EXISTS "${path}")
        set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
        file(STRINGS "${path}" lines REGEX "^[^/]*[^A-Za-z0-9_/]${theirs}\\(")
    endif()
    if(NOT lines)
        leave_kernels_out(WARNING "this llama.cpp's ${file} does not call ${theirs}")
        return()
    endif()
endforeach()

try_kernels("${PROJECT_BINARY_DIR}/kernels/errors.log")
if(NOT KERNELS_COMPILE)
    leave_kernels_out(WARNING "they do not compile with this llama.cpp and compiler"
                      "See ${PROJECT_BINARY_DIR}/kernels/errors.log")
    return()
endif()

foreach(backend IN LISTS cpu_backends)
    target_sources(${backend} PRIVATE ${kernels})
endforeach()
foreach(call IN LISTS renamed_calls)
    string(REGEX MATCH "(.*)/(.*)/(.*)" _ "${call}")
    set_property(SOURCE "${ggml_source}/ggml-cpu/${CMAKE_MATCH_1}" DIRECTORY "${ggml_source}"
                 APPEND PROPERTY COMPILE_DEFINITIONS ${CMAKE_MATCH_2}=${CMAKE_MATCH_3})
endforeach()
message(STATUS "llama_cpp's own CPU kernels are built")
