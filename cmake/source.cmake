# Sets LLAMA_CPP_SOURCE_DIR, and fetches the pinned tree unless the user brought one.
set(LLAMA_CPP_SOURCE_DIR "" CACHE PATH "A llama.cpp checkout to build instead of the pinned one")
if(NOT LLAMA_CPP_SOURCE_DIR)
    set(LLAMA_CPP_SOURCE_DIR "${PROJECT_SOURCE_DIR}/vendor/llama.cpp")
    if(NOT EXISTS "${LLAMA_CPP_SOURCE_DIR}/CMakeLists.txt")
        find_package(Python REQUIRED COMPONENTS Interpreter)
        execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/vendor/fetch.py"
                        COMMAND_ERROR_IS_FATAL ANY)
    endif()
endif()
if(NOT EXISTS "${LLAMA_CPP_SOURCE_DIR}/include/llama.h")
    message(FATAL_ERROR "${LLAMA_CPP_SOURCE_DIR} is not a llama.cpp checkout")
endif()

if(NOT EXISTS "${LLAMA_CPP_SOURCE_DIR}/.git")
    file(READ "${PROJECT_SOURCE_DIR}/vendor/pin.json" pin)
    string(JSON commit GET "${pin}" commit)
    string(SUBSTRING "${commit}" 0 9 LLAMA_BUILD_COMMIT)
    set(LLAMA_BUILD_NUMBER 0)
    # Otherwise ggml records this project's commit as its own, and rebuilds after each one.
    set(GIT_EXE OFF CACHE FILEPATH "" FORCE)
endif()
