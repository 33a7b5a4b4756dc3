# A GPU backend is always a library that the package loads at run time, also where ggml would link it. So the package
# imports without a driver, the trial child starts no GPU, and a backend that does not load can say why.
get_property(gpu_backends CACHE GGML_AVAILABLE_BACKENDS PROPERTY VALUE)
list(FILTER gpu_backends EXCLUDE REGEX "^ggml-(cpu|blas|rpc|zdnn|zendnn)")

function(remove_from target property)
    get_property(items TARGET ${target} PROPERTY ${property})
    list(REMOVE_ITEM items ${ARGN})
    set_property(TARGET ${target} PROPERTY ${property} ${items})
endfunction()

get_directory_property(ggml_commit DIRECTORY "${LLAMA_CPP_SOURCE_DIR}/ggml" DEFINITION GGML_BUILD_COMMIT)
configure_file(cmake/backend_commit.cpp.in backend_commit.cpp)

foreach(backend IN LISTS gpu_backends)
    if(NOT TARGET ${backend})
        continue()  # ggml's list keeps what an earlier configuration had.
    endif()
    target_sources(${backend} PRIVATE "${PROJECT_BINARY_DIR}/backend_commit.cpp")
    if(NOT GGML_BACKEND_DL)
        string(REPLACE "ggml-" "GGML_USE_" is_linked ${backend})
        string(TOUPPER ${is_linked} is_linked)
        foreach(scope "" INTERFACE_)
            remove_from(ggml ${scope}LINK_LIBRARIES ${backend})
            # HIP and MUSA also go by CUDA's name, and VirtGPU by a longer one.
            remove_from(ggml ${scope}COMPILE_DEFINITIONS ${is_linked} ${is_linked}_FRONTEND GGML_USE_CUDA)
        endforeach()
        target_compile_definitions(${backend} PRIVATE GGML_BACKEND_DL)
        add_dependencies(ggml ${backend})
        if(APPLE)
            set_property(TARGET ${backend} PROPERTY SUFFIX .so)  # The RPC worker's search takes no .dylib.
        endif()
    endif()
endforeach()
