# Sets LLAMA_CPP_SOURCE_DIR, fetches the pinned tree unless the user brought one, and labels it.
set(LLAMA_CPP_SOURCE_DIR "" CACHE PATH "A llama.cpp checkout to build instead of the pinned one")
if(NOT Python_EXECUTABLE)
    find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
endif()
unset(ENV{PYTHONSAFEPATH})  # fetch.py imports its neighbour

if(NOT LLAMA_CPP_SOURCE_DIR)
    set(LLAMA_CPP_SOURCE_DIR "${PROJECT_SOURCE_DIR}/vendor/llama.cpp")
    if(NOT EXISTS "${LLAMA_CPP_SOURCE_DIR}/CMakeLists.txt")
        execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/vendor/fetch.py"
                        COMMAND_ERROR_IS_FATAL ANY)
    endif()
endif()
if(NOT EXISTS "${LLAMA_CPP_SOURCE_DIR}/include/llama.h")
    message(FATAL_ERROR "${LLAMA_CPP_SOURCE_DIR} is not a llama.cpp checkout")
endif()

# What llama_commit() and ggml_commit() return. Libraries with different labels refuse each other.
execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/vendor/tree.py" "${LLAMA_CPP_SOURCE_DIR}"
                OUTPUT_VARIABLE LLAMA_BUILD_COMMIT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
if(LLAMA_BUILD_COMMIT MATCHES "-local$")
    message(WARNING "${LLAMA_CPP_SOURCE_DIR} is neither the pinned llama.cpp nor an unchanged git checkout, so it is "
                    "labelled ${LLAMA_BUILD_COMMIT}. If it is left from an earlier pin, delete it.")
endif()
# Otherwise ggml asks git itself. That may name this project's commit, and gives all edits the same label.
set(GIT_EXE OFF CACHE FILEPATH "" FORCE)
if(NOT EXISTS "${LLAMA_CPP_SOURCE_DIR}/.git")
    set(LLAMA_BUILD_NUMBER 0)
endif()
