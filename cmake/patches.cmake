# Our kernels in vendor/patches join ggml's CPU backends. llama.cpp's files stay as they are: three calls are renamed.
# They lean on ggml's internal headers, so a user's own checkout is built without them.
if(EXISTS "${LLAMA_CPP_SOURCE_DIR}/.git" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    return()
endif()

file(GLOB kernels CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/vendor/patches/*.cpp")
foreach(backend IN LISTS cpu_backends)
    target_sources(${backend} PRIVATE ${kernels})
endforeach()
set_property(SOURCE "${ggml_source}/ggml-cpu/ggml-cpu.c" DIRECTORY "${ggml_source}"
             APPEND PROPERTY COMPILE_DEFINITIONS
             ggml_cpu_extra_compute_forward=patched_compute_forward ggml_cpu_extra_work_size=patched_work_size)
set_property(SOURCE "${ggml_source}/ggml-cpu/ggml-cpu.cpp" DIRECTORY "${ggml_source}"
             APPEND PROPERTY COMPILE_DEFINITIONS ggml_backend_cpu_repack_buffer_type=patched_repack_buffer_type)
