// For LD_PRELOAD. It stands between ggml and the Vulkan loader, counts device memory, and can make the driver fail.
//
// A software driver has one kind of memory. It is shown to ggml as a card's two, so that ggml's staging buffer, which
// stays with the process, is host memory here as it is there.
//
// Each process keeps its count in the file $VULKAN_METER/PID. The few types that it needs are spelled out here, so
// that it compiles without Vulkan's headers.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

namespace {

constexpr int success = 0, out_of_device_memory = -2, device_lost = -4;
constexpr uint32_t device_local = 1;

struct AllocateInfo {
    int type;
    const void * next;
    uint64_t size;
    uint32_t memory_type;
};

struct MemoryProperties {
    uint32_t n_types;
    struct {
        uint32_t flags, heap;
    } types[32];  // the heaps follow
};

struct Requirements {
    uint64_t size, alignment;
    uint32_t memory_types;
};

using Function = void (*)();

int (*real_allocate)(void *, const AllocateInfo *, const void *, uint64_t *);
void (*real_free)(void *, uint64_t, const void *);
void (*real_properties)(void *, MemoryProperties *);
void (*real_requirements)(void *, uint64_t, Requirements *);
int (*real_fence_status)(void *, uint64_t);
int (*wait_until_idle)(void *);
int (*real_wait)(void *, uint32_t, const uint64_t *, uint32_t, uint64_t);

thread_local MemoryProperties properties;  // ggml asks for them before each allocation
std::mutex mutex;
auto & sizes = *new std::map<uint64_t, int64_t>;  // ggml frees memory from its own static destructors
int64_t n_granted = -1, n_refused;
std::atomic<bool> is_lost, is_split;

void count(int64_t change) {
    static const std::string path = getenv("VULKAN_METER") + ("/" + std::to_string(getpid()));
    static const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    static int64_t total;
    total += change;
    if (pwrite(file, &total, sizeof total, 0) != sizeof total) {
        abort();
    }
}

int allocate(void * device, const AllocateInfo * info, const void * allocator, uint64_t * memory) {
    const std::lock_guard<std::mutex> lock(mutex);
    const bool is_on_device = properties.types[info->memory_type].flags & device_local;
    if (is_on_device && n_granted == 0) {
        n_refused++;
        return out_of_device_memory;
    }
    AllocateInfo passed = *info;
    passed.memory_type = is_split ? 0 : info->memory_type;
    const int result = real_allocate(device, &passed, allocator, memory);
    if (is_on_device && result == success) {
        n_granted -= n_granted > 0;
        count(sizes[*memory] = info->size);
    }
    return result;
}

void release(void * device, uint64_t memory, const void * allocator) {
    const std::lock_guard<std::mutex> lock(mutex);
    if (const auto found = sizes.extract(memory)) {
        count(-found.mapped());
    }
    real_free(device, memory, allocator);
}

void read_properties(void * device, MemoryProperties * out) {
    real_properties(device, out);
    if (out->n_types == 1) {
        is_split = true;
        out->n_types = 2;
        out->types[1] = {out->types[0].flags & ~device_local, 0};
        out->types[0].flags = device_local;
    }
    properties = *out;
}

void read_requirements(void * device, uint64_t buffer, Requirements * out) {
    real_requirements(device, buffer, out);
    out->memory_types |= is_split ? 2 : 0;
}

// Only whoever waits for the work is told. A lost device computes no more, so the rest of the work must end first.
int report_loss(void * device) {
    wait_until_idle(device);
    return device_lost;
}

int fence_status(void * device, uint64_t fence) {
    const int result = real_fence_status(device, fence);
    return is_lost && result == success ? report_loss(device) : result;
}

int wait_for_fences(void * device, uint32_t n_fences, const uint64_t * fences, uint32_t all, uint64_t timeout) {
    const int result = real_wait(device, n_fences, fences, all, timeout);
    return is_lost ? report_loss(device) : result;
}

template <class Call> Function replaced(Function found, Call *& real, Call * ours) {
    real = reinterpret_cast<Call *>(found);
    return found ? reinterpret_cast<Function>(ours) : nullptr;
}

}  // namespace

extern "C" Function vkGetInstanceProcAddr(void * instance, const char * name) {
    static const auto real = reinterpret_cast<decltype(&vkGetInstanceProcAddr)>(
        dlsym(dlopen("libvulkan.so.1", RTLD_NOW), "vkGetInstanceProcAddr"));
    const Function found = real(instance, name);
    const auto is = [&](const char * wanted) { return strcmp(name, wanted) == 0; };
    if (is("vkWaitForFences")) {
        wait_until_idle = reinterpret_cast<decltype(wait_until_idle)>(real(instance, "vkDeviceWaitIdle"));
    }
    return is("vkAllocateMemory")                      ? replaced(found, real_allocate, allocate)
           : is("vkFreeMemory")                        ? replaced(found, real_free, release)
           : is("vkGetPhysicalDeviceMemoryProperties") ? replaced(found, real_properties, read_properties)
           : is("vkGetBufferMemoryRequirements")       ? replaced(found, real_requirements, read_requirements)
           : is("vkGetFenceStatus")                    ? replaced(found, real_fence_status, fence_status)
           : is("vkWaitForFences")                     ? replaced(found, real_wait, wait_for_fences)
                                                       : found;
}

// Refuses all allocations after so many more, or none with -1. Returns how many it has refused since the last call.
extern "C" int grant_allocations(int n_more) {
    const std::lock_guard<std::mutex> lock(mutex);
    const int refused = n_refused;
    n_granted = n_more;
    n_refused = 0;
    return refused;
}

extern "C" void lose_device() {
    is_lost = true;
}
