cmake_minimum_required(VERSION 3.21)
project(llama_cpp_python C CXX)

include(cmake/source.cmake)
if(SKBUILD_STATE STREQUAL "sdist")
    return()
endif()

set(BUILD_SHARED_LIBS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# From CMake 4 on, this keeps the checkout's path out of llama.cpp's unity files, so that ccache can share them.
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
if(APPLE)
    set(CMAKE_INSTALL_RPATH "@loader_path")
else()
    set(CMAKE_INSTALL_RPATH "$ORIGIN")
endif()

set(LLAMA_BUILD_COMMON OFF CACHE BOOL "The shim compiles the part of common that it needs")
set(LLAMA_BUILD_MTMD ON CACHE BOOL "Build the multimodal library")
set(LLAMA_SUBPROCESS OFF CACHE BOOL "Native code starts no processes")
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "Warnings in llama.cpp's own code")
include(cmake/portable.cmake)
add_subdirectory("${LLAMA_CPP_SOURCE_DIR}" llama.cpp EXCLUDE_FROM_ALL)
if(GGML_BACKEND_DL AND NOT WIN32)
    # A linked backend defines this too. With it, ccache serves both kinds of build from the same objects.
    target_compile_definitions(ggml INTERFACE GGML_BACKEND_SHARED)
endif()

include(cmake/patches.cmake)
include(cmake/shim.cmake)
include(cmake/rpc.cmake)
include(cmake/install.cmake)
