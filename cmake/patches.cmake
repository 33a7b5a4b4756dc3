# Our kernels in vendor/patches join ggml's CPU backends. llama.cpp's files stay as they are: three calls are renamed.
# They lean on ggml's internal headers, so a user's own checkout is built without them.
if(EXISTS "${LLAMA_CPP_SOURCE_DIR}/.git" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    return()
endif()

file(GLOB kernels CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/vendor/patches/*.cpp")
foreach(backend IN LISTS cpu_backends)
    target_sources(${backend} PRIVATE ${kernels})
endforeach()

# A rename that matches nothing would build without complaint, and leave ggml's slower kernels in charge.
function(rename_call file theirs ours)
    set(path "${ggml_source}/ggml-cpu/${file}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
    file(STRINGS "${path}" calls REGEX "^[^/]*[^A-Za-z0-9_/]${theirs}\\(")
    if(NOT calls)
        message(FATAL_ERROR "${file} no longer calls ${theirs}. Adapt cmake/patches.cmake and vendor/patches/dispatch.cpp.")
    endif()
    set_property(SOURCE "${path}" DIRECTORY "${ggml_source}" APPEND PROPERTY COMPILE_DEFINITIONS ${theirs}=${ours})
endfunction()

rename_call(ggml-cpu.c ggml_cpu_extra_compute_forward patched_compute_forward)
rename_call(ggml-cpu.c ggml_cpu_extra_work_size patched_work_size)
rename_call(ggml-cpu.cpp ggml_backend_cpu_repack_buffer_type patched_repack_buffer_type)
