#include "shim.h"

#include "common.h"

#include <cstdlib>

#ifdef __GLIBC__
#include <malloc.h>
#endif
#ifdef __APPLE__
#include <malloc/malloc.h>
#endif

SHIM_API int64_t shim_return_free_memory() {
#if defined(__GLIBC__)
    malloc_trim(0);
#elif defined(__APPLE__)
    malloc_zone_pressure_relief(nullptr, 0);
#endif
    return 0;
}

SHIM_API int64_t shim_physical_cores() {
    return shim::guarded([] { return common_cpu_get_num_physical_cores(); });
}
