#include "shim.h"

#include "common.h"

#include <cstdlib>

#ifdef __GLIBC__
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <thread>
#endif
#ifdef __APPLE__
#include <malloc/malloc.h>
#endif
#ifdef _WIN32
#include <windows.h>

#include <vector>
#endif

#ifdef __GLIBC__
// glibc gives threads arenas of their own, and malloc_trim leaves the free end of each of those in memory: up to
// 64 MiB after large pictures. Only a thread that uses the arena can reach it, and a new thread takes over the arena
// of the one that ended last.
namespace {

// Allocates the arena's free blocks, the largest first, and gives their pages to the system while they are ours.
void discard_free_pages() {
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    void * blocks[18];
    int count = 0;
    for (; count < 18; count++) {
        const size_t size = size_t(32 << 20) >> count / 2;  // two of each size, down to 128 KiB
        if ((blocks[count] = std::malloc(size))) {
            const uintptr_t start = (uintptr_t(blocks[count]) + page - 1) & ~(page - 1);
            madvise(reinterpret_cast<void *>(start), size - page, MADV_DONTNEED);
        }
    }
    while (count--) {
        // Shrunk first: freeing a large mapped block would raise malloc's thresholds for the whole process.
        void * const volatile shrunk = blocks[count] ? std::realloc(blocks[count], 2048) : nullptr;
        std::free(shrunk ? shrunk : blocks[count]);
    }
}

// Each thread stays until the next has ended, so that they get different arenas.
void visit_arenas(int count) {
    try {
        if (count > 0) {
            std::thread([count] {
                discard_free_pages();
                visit_arenas(count - 1);
            }).join();
        }
    } catch (const std::exception &) {
        // Without a thread, the memory stays.
    }
}

}  // namespace
#endif

// `n_threads` is how many of the package's threads have run at once.
SHIM_API int64_t shim_return_free_memory([[maybe_unused]] int32_t n_threads) {
#if defined(__GLIBC__)
    visit_arenas(n_threads);
    malloc_trim(0);
#elif defined(__APPLE__)
    malloc_zone_pressure_relief(nullptr, 0);
#endif
    return 0;
}

#ifdef _WIN32
// The cores that this process may run on. llama.cpp's count ignores the affinity mask, and is a guess under MinGW.
SHIM_API int64_t shim_physical_cores() {
    return shim::guarded([]() -> int64_t {
        DWORD size = 0;
        GetLogicalProcessorInformationEx(RelationProcessorCore, nullptr, &size);
        std::vector<char> records(size);
        const auto at = [&](DWORD offset) {
            return reinterpret_cast<SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *>(records.data() + offset);
        };
        if (!GetLogicalProcessorInformationEx(RelationProcessorCore, at(0), &size)) {
            return common_cpu_get_num_physical_cores();
        }
        // A mask describes one group of at most 64 CPUs.
        DWORD_PTR allowed = 0, present = 0;
        const bool is_masked =
            GetActiveProcessorGroupCount() == 1 && GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present);
        int64_t count = 0;
        for (DWORD offset = 0; offset < size; offset += at(offset)->Size) {
            count += !is_masked || (at(offset)->Processor.GroupMask[0].Mask & allowed);
        }
        return count;
    });
}
#else
SHIM_API int64_t shim_physical_cores() {
    return shim::guarded([] { return common_cpu_get_num_physical_cores(); });
}
#endif
