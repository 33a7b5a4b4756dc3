#include "shim.h"

#include "llama.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace {
constexpr size_t shortest_commit = 7;
thread_local char last_failure[2048];
thread_local std::string returned_text;
}  // namespace

shim::Status shim::record_failure(Status status, const char * message) noexcept {
    std::snprintf(last_failure, sizeof last_failure, "%s", message);
    // llama.cpp tells of most failed allocations only in words.
    const bool no_memory = std::strstr(message, "failed to allocate") || std::strstr(message, "bad_alloc") ||
                           std::strstr(message, std::strerror(ENOMEM));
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

// The shim shares C++ structs with libllama, so both must come from one commit.
SHIM_API int shim_matches(const void * llama_version_address) {
    return llama_version_address == reinterpret_cast<const void *>(&llama_version) &&
           std::strcmp(llama_version(), SHIM_LLAMA_VERSION) == 0 &&
           std::strncmp(ggml_commit(), SHIM_GGML_COMMIT, shortest_commit) == 0;
}
