# The shim, with the part of llama.cpp's `common` that needs no HTTP, TLS or subprocess.
set(common "${LLAMA_CPP_SOURCE_DIR}/common")
file(GLOB common_sources "${common}/*.cpp" "${common}/jinja/*.cpp" "${common}/parsers/*.cpp")
list(FILTER common_sources EXCLUDE REGEX
     "/common/(arg|console|debug|download|file-lock|hf-cache|imatrix-loader|llguidance|preset|subproc)\\.cpp$")
foreach(name LLAMA_BUILD_COMMIT LLAMA_BUILD_NUMBER BUILD_COMPILER BUILD_TARGET LLAMA_VERSION)
    get_directory_property(${name} DIRECTORY "${LLAMA_CPP_SOURCE_DIR}" DEFINITION ${name})
endforeach()
configure_file("${common}/build-info.cpp.in" build-info.cpp)

add_library(shim-common STATIC ${common_sources} "${PROJECT_BINARY_DIR}/build-info.cpp")
target_include_directories(shim-common SYSTEM PUBLIC "${common}")
target_link_libraries(shim-common PUBLIC llama vendor::nlohmann vendor::sheredom)
target_compile_features(shim-common PUBLIC cxx_std_17)

file(GLOB shim_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/llama_cpp/_native/shim/*.cpp")
add_library(llama-shim SHARED ${shim_sources})
target_include_directories(llama-shim SYSTEM PRIVATE "${LLAMA_CPP_SOURCE_DIR}/src")
set_property(SOURCE llama_cpp/_native/shim/bridge.cpp APPEND PROPERTY COMPILE_DEFINITIONS
             SHIM_LLAMA_VERSION="${LLAMA_VERSION}" SHIM_GGML_COMMIT="${ggml_commit}")
find_package(Threads REQUIRED)
target_link_libraries(llama-shim PRIVATE shim-common mtmd Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(llama-shim shim-common PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

add_executable(llama-preflight "${PROJECT_SOURCE_DIR}/llama_cpp/_native/shim/preflight/main.cpp")
target_include_directories(llama-preflight SYSTEM PRIVATE "${LLAMA_CPP_SOURCE_DIR}/src")
target_link_libraries(llama-preflight PRIVATE mtmd)
target_compile_features(llama-preflight PRIVATE cxx_std_17)

if(MSVC)
    # The default, /EHsc, assumes that extern "C" functions never throw. llama.cpp's do.
    target_compile_options(shim-common PUBLIC /EHs /EHc- /utf-8 /bigobj)
else()
    # Nothing of common runs per token but its parser, and -O1 halves its build time.
    target_compile_options(shim-common PRIVATE $<$<CONFIG:Release>:-O1> -ffunction-sections -fdata-sections)
    target_compile_options(llama-shim PRIVATE -Wall -Wextra)
    if(APPLE)
        target_link_options(llama-shim PRIVATE LINKER:-dead_strip)
    else()
        target_link_options(llama-shim PRIVATE LINKER:--gc-sections LINKER:--no-undefined)
    endif()
endif()
