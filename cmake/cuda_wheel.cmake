# The CUDA backend alone, as a wheel that joins the package at run time. The projects in backends/ set this.
if(NOT LLAMA_CPP_CUDA_WHEEL)
    return()
endif()

find_package(CUDAToolkit REQUIRED)
if(NOT CUDAToolkit_VERSION_MAJOR EQUAL LLAMA_CPP_CUDA_WHEEL)
    message(FATAL_ERROR "This wheel depends on CUDA ${LLAMA_CPP_CUDA_WHEEL}, but the toolkit is ${CUDAToolkit_VERSION}.")
endif()
set(GGML_CUDA ON CACHE BOOL "")
set(GGML_BACKEND_DL ON CACHE BOOL "")
set(GGML_NATIVE OFF CACHE BOOL "")
set(GGML_CUDA_NCCL OFF CACHE BOOL "It would be one more library to install")

function(install_cuda_backend)
    set(folder llama_cpp_backends/cuda${LLAMA_CPP_CUDA_WHEEL})
    # NVIDIA's packages then come before a toolkit on the system, as they do for PyTorch.
    set(runtimes cu${LLAMA_CPP_CUDA_WHEEL} cuda_runtime cublas)
    list(TRANSFORM runtimes REPLACE ".+" "$ORIGIN/../../nvidia/\\0/lib")
    set_property(TARGET ggml-cuda PROPERTY INSTALL_RPATH ${runtimes})
    install(PROGRAMS "$<TARGET_FILE:ggml-cuda>" DESTINATION ${folder} COMPONENT cuda)

    # For _cuda.py, which keeps the backend from cards that it has no kernels for.
    get_target_property(architectures ggml-cuda CUDA_ARCHITECTURES)
    list(JOIN architectures "\", \"" architectures)
    file(WRITE "${PROJECT_BINARY_DIR}/kernels.json" "{
  \"toolkit\": [${CUDAToolkit_VERSION_MAJOR}, ${CUDAToolkit_VERSION_MINOR}],
  \"architectures\": [\"${architectures}\"]
}\n")
    install(FILES "${PROJECT_BINARY_DIR}/kernels.json" DESTINATION ${folder} COMPONENT cuda)
    install(FILES "${LLAMA_CPP_SOURCE_DIR}/LICENSE" DESTINATION ${folder} RENAME LICENSE-llama.cpp COMPONENT cuda)
endfunction()
# ggml's target does not exist yet.
cmake_language(DEFER CALL install_cuda_backend)
