// GNU OpenMP keeps a team of threads for each caller. A forked child inherits the team without its threads,
// and would wait for them for ever.
#include "shim.h"

#ifndef _WIN32
#include "ggml-backend.h"

#include <dlfcn.h>

// Ends the calling thread's team. The next computation starts a new one.
SHIM_API int64_t shim_dismiss_threads() {
    return shim::guarded([] {
        // Asked through the CPU backend, because a wheel renames the OpenMP library that it bundles.
        ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
        Dl_info place;
        if (!cpu || !dladdr(ggml_backend_reg_get_proc_address(cpu, "ggml_backend_set_n_threads"), &place)) {
            return;
        }
        if (void * library = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD)) {
            constexpr int omp_pause_soft = 1;
            if (void * pause = dlsym(library, "omp_pause_resource_all")) {
                reinterpret_cast<int (*)(int)>(pause)(omp_pause_soft);
            }
            dlclose(library);
        }
    });
}
#endif
