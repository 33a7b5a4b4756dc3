# Under a memory cap, ggml and OpenMP end the process. The linker sends the calls at fault to vendor/patches/memory.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
    return()
endif()

function(wrap_calls target)
    list(TRANSFORM ARGN PREPEND "LINKER:--wrap=")
    target_link_options(${target} PRIVATE ${ARGN})
endfunction()

set(patches "${PROJECT_SOURCE_DIR}/vendor/patches/memory")
target_sources(ggml-base PRIVATE "${patches}/reserve.cpp")
wrap_calls(ggml-base malloc calloc realloc posix_memalign)
# Otherwise it would join one of llama.cpp's unity files.
set_property(SOURCE "${patches}/callers.cpp" TARGET_DIRECTORY llama mtmd PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
foreach(caller llama mtmd)
    target_sources(${caller} PRIVATE "${patches}/callers.cpp")
endforeach()
wrap_calls(llama ggml_init ggml_backend_sched_new)
wrap_calls(mtmd ggml_init ggml_backend_sched_new ggml_backend_alloc_ctx_tensors_from_buft)

foreach(backend IN LISTS cpu_backends)
    target_sources(${backend} PRIVATE "${patches}/compute.cpp")
    wrap_calls(${backend} ggml_graph_compute _Znam)
endforeach()
# Keeps the compiler from dropping the backend's test of what new[] returned.
set_property(SOURCE "${ggml_source}/ggml-cpu/ggml-cpu.cpp" DIRECTORY "${ggml_source}"
             APPEND PROPERTY COMPILE_OPTIONS -fcheck-new)
