# Our kernel in vendor/patches joins ggml's CPU backends. llama.cpp's files stay as they are: one call is renamed.
# It leans on ggml's internal headers, so a user's own checkout is built without it.
if(NOT GGML_LLAMAFILE OR EXISTS "${LLAMA_CPP_SOURCE_DIR}/.git" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    return()
endif()

set(ggml_source "${LLAMA_CPP_SOURCE_DIR}/ggml/src")
get_directory_property(backends DIRECTORY "${ggml_source}" BUILDSYSTEM_TARGETS)
list(FILTER backends INCLUDE REGEX "^ggml-cpu")
list(FILTER backends EXCLUDE REGEX "-feats$")
foreach(backend IN LISTS backends)
    target_sources(${backend} PRIVATE "${PROJECT_SOURCE_DIR}/vendor/patches/q8_0_matmul.cpp")
endforeach()
set_property(SOURCE "${ggml_source}/ggml-cpu/ggml-cpu.c" DIRECTORY "${ggml_source}"
             APPEND PROPERTY COMPILE_DEFINITIONS llamafile_sgemm=patched_sgemm)
