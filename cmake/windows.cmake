# What a build with MinGW's GCC needs. MSVC and clang need none of it.
if(NOT MINGW OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    return()
endif()

# On Windows GCC aligns the stack to 16 bytes, yet spills AVX registers with moves that fault unless it is 32.
include(CheckCCompilerFlag)
set(unaligned_moves -Wa,-muse-unaligned-vector-move)
check_c_compiler_flag(${unaligned_moves} LLAMA_CPP_HAS_UNALIGNED_MOVES)
if(NOT LLAMA_CPP_HAS_UNALIGNED_MOVES)
    message(FATAL_ERROR "AVX code from this MinGW would crash. Install binutils 2.38 or later, or build with MSVC.")
endif()
foreach(backend IN LISTS cpu_backends)
    target_compile_options(${backend} PRIVATE ${unaligned_moves})
endforeach()

if(TARGET ggml-vulkan)
    target_compile_options(ggml-vulkan PRIVATE -Wa,-mbig-obj)  # It has more sections than a plain object file holds.
endif()

# Older headers describe power throttling only for a process. A thread's struct and constants are the same.
include(CheckSymbolExists)
check_symbol_exists(THREAD_POWER_THROTTLING_CURRENT_VERSION windows.h LLAMA_CPP_HAS_THREAD_THROTTLING)
if(NOT LLAMA_CPP_HAS_THREAD_THROTTLING)
    foreach(name STATE CURRENT_VERSION EXECUTION_SPEED)
        set_property(SOURCE "${ggml_source}/ggml-cpu/ggml-cpu.c" DIRECTORY "${ggml_source}" APPEND
                     PROPERTY COMPILE_DEFINITIONS THREAD_POWER_THROTTLING_${name}=PROCESS_POWER_THROTTLING_${name})
    endforeach()
endif()

# Windows has no copy of GCC's runtime. Linked statically into each DLL, it could not pass exceptions between them.
get_filename_component(compiler_folder "${CMAKE_CXX_COMPILER}" DIRECTORY)
set(runtime libgcc_s_seh-1.dll libstdc++-6.dll libwinpthread-1.dll)
if(GGML_OPENMP)
    list(APPEND runtime libgomp-1.dll)
endif()
foreach(name IN LISTS runtime)
    unset(dll)
    find_file(dll ${name} PATHS ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES} "${compiler_folder}"
              NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
    if(dll)
        execute_process(COMMAND "${CMAKE_STRIP}" -o "${PROJECT_BINARY_DIR}/${name}" "${dll}" COMMAND_ERROR_IS_FATAL ANY)
        install(FILES "${PROJECT_BINARY_DIR}/${name}" DESTINATION ${lib} COMPONENT python)
    else()
        message(WARNING "${name} was not found. If this compiler's programs need it, it must be on PATH.")
    endif()
endforeach()

# Their licences, from where Debian and MSYS2 keep them.
install(FILES /usr/share/doc/gcc-mingw-w64-base/copyright /usr/share/common-licenses/GPL-3
        DESTINATION ${lib}/licenses/gcc COMPONENT python OPTIONAL)
install(FILES /usr/share/doc/mingw-w64-common/copyright DESTINATION ${lib}/licenses/mingw-w64 COMPONENT python OPTIONAL)
foreach(package gcc-libs libwinpthread crt)
    install(DIRECTORY "${compiler_folder}/../share/licenses/${package}" DESTINATION ${lib}/licenses
            COMPONENT python OPTIONAL)
endforeach()
