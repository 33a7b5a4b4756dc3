#include "shim.h"

#include "llama.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace {
using TextFunction = const char * (*)();
thread_local char last_failure[2048];
thread_local std::string returned_text;
}  // namespace

shim::Status shim::record_failure(Status status, const char * message) noexcept {
    std::snprintf(last_failure, sizeof last_failure, "%s", message);
    // llama.cpp tells of most failed allocations only in words. The last three are Vulkan's and Metal's.
    const bool no_memory = std::strstr(message, "failed to allocate") || std::strstr(message, "bad_alloc") ||
                           std::strstr(message, std::strerror(ENOMEM)) ||
                           std::strstr(message, "ErrorOutOfDeviceMemory") ||
                           std::strstr(message, "ErrorOutOfHostMemory") || std::strstr(message, "ErrorOutOfMemory");
    return status == failed && no_memory ? out_of_memory : status;
}

int64_t shim::return_text(std::string text) {
    returned_text = std::move(text);
    return returned_text.size();
}

SHIM_API const char * shim_last_failure() {
    return last_failure;
}

SHIM_API int64_t shim_take_text(char * out, int64_t size) {
    std::string text;
    text.swap(returned_text);
    if (size != int64_t(text.size())) {
        return shim::record_failure(shim::failed, "another call replaced the result");
    }
    text.copy(out, size);
    return 0;
}

// The shim shares C++ structs with libllama, so both must come from one commit. This is the shim's.
SHIM_API const char * shim_built_for() {
    return SHIM_GGML_COMMIT;
}

// Whether these are functions of the very libraries that the shim is linked to. Each returns a text of its own library,
// which tells that better than the function's address: on Windows the shim's copy of that may be an import thunk.
SHIM_API int shim_is_linked_to(TextFunction version, TextFunction commit) {
    return version() == llama_version() && commit() == ggml_commit() && std::strcmp(version(), SHIM_LLAMA_VERSION) == 0;
}
