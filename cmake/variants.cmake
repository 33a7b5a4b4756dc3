# ggml lists its CPU variants without asking the compiler, and GCC 12 knows no armv9.2. One that cannot be compiled is
# left out: its processors load the next best. Sets unbuilt_variants, and removes them from cpu_backends.
set(unbuilt_variants "")
if(NOT GGML_CPU_ALL_VARIANTS OR MSVC)
    return()
endif()

include(CheckCXXCompilerFlag)
set(CMAKE_REQUIRED_QUIET ON)
foreach(variant IN LISTS cpu_backends)
    get_target_property(flags ${variant} COMPILE_OPTIONS)
    list(FILTER flags INCLUDE REGEX "^-m")
    list(JOIN flags " " flags)
    string(MAKE_C_IDENTIFIER "COMPILER_TAKES ${flags}" known)
    check_cxx_compiler_flag("${flags}" ${known})
    # GCC's AMX intrinsics take `long` for 64 bits, and so do not assemble for Windows.
    if(${known} AND NOT (MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND flags MATCHES "-mamx"))
        continue()
    endif()
    message(WARNING "${variant} is left out, because this compiler cannot build it with ${flags}.")
    list(APPEND unbuilt_variants ${variant})
    # CMake cannot remove a target, nor ggml's dependency on it.
    file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
    set_target_properties(${variant} PROPERTIES
                          SOURCES "${PROJECT_BINARY_DIR}/empty.c" COMPILE_OPTIONS "" LINK_LIBRARIES "")
endforeach()
unset(CMAKE_REQUIRED_QUIET)
list(REMOVE_ITEM cpu_backends ${unbuilt_variants})
