#include "shim.h"

#include "llama.h"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#ifdef __MINGW32__
#include <windows.h>
#endif

namespace {
using TextFunction = const char * (*)();
thread_local char last_failure[2048];
}  // namespace

shim::Texts & shim::texts_of_thread() {
#ifdef __MINGW32__
    // MinGW frees a thread's variables before it runs their destructors. Windows calls this one before both.
    static thread_local Texts * texts;
    static const DWORD slot = FlsAlloc([](void *) { delete std::exchange(texts, nullptr); });
    if (!texts) {
        FlsSetValue(slot, texts = new Texts);
    }
    return *texts;
#else
    static thread_local Texts texts;
    return texts;
#endif
}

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
    return (texts_of_thread().returned = std::move(text)).size();
}

SHIM_API const char * shim_last_failure() {
    return last_failure;
}

SHIM_API int64_t shim_take_text(char * out, int64_t size) {
    std::string text;
    text.swap(shim::texts_of_thread().returned);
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
