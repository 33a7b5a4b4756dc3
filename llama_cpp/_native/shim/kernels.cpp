// Which of our CPU kernels are in use. They live in ggml's CPU backend: see vendor/patches.
#include "shim.h"

#include "ggml-backend.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace {

// A symbol of the library that holds this address. Which file that is depends on the build and on the CPU.
[[maybe_unused]] void * symbol_beside(const void * address, const char * name) {
#ifdef _WIN32
    constexpr DWORD how = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    HMODULE library = nullptr;
    return GetModuleHandleExW(how, static_cast<LPCWSTR>(address), &library)
               ? reinterpret_cast<void *>(GetProcAddress(library, name))
               : nullptr;
#else
    Dl_info place;
    void * library = dladdr(address, &place) ? dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
    if (!library) {
        return nullptr;
    }
    void * symbol = dlsym(library, name);
    dlclose(library);
    return symbol;
#endif
}

std::string report() {
#ifdef SHIM_KERNELS_NOT_BUILT
    return "\tnot built: " SHIM_KERNELS_NOT_BUILT;
#else
    ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
    if (!cpu) {
        return "\tno CPU backend is loaded";
    }
    const auto ask = reinterpret_cast<const char * (*)()>(symbol_beside(cpu, "patched_kernels"));
    return ask ? ask() : "\tthe CPU backend is from a build without them";
#endif
}

}  // namespace

// The kernels in use, a tab, and why any others are not.
SHIM_API int64_t shim_kernels() {
    return shim::guarded([] { return shim::return_text(report()); });
}
