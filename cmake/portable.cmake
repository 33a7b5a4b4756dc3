# A wheel for other machines: every CPU variant is a library of its own, and ggml loads the best one at run time.
option(LLAMA_CPP_PORTABLE "Build for any CPU of this architecture instead of this machine's" OFF)
if(LLAMA_CPP_PORTABLE)
    set(GGML_NATIVE OFF CACHE BOOL "")
    set(GGML_BACKEND_DL ON CACHE BOOL "")
    set(GGML_CPU_ALL_VARIANTS ON CACHE BOOL "")
    # Linux keeps OpenMP, as in a native build, and auditwheel bundles it. Elsewhere ggml's own threads need no runtime.
    if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
        set(GGML_OPENMP OFF CACHE BOOL "")
    endif()
endif()
