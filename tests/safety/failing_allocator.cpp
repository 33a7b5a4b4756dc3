// Preloaded by test_faults.py. Makes one chosen allocation fail, of ggml's tensor buffers, by `new` or by `new[]`.
#include <dlfcn.h>

#include <cstddef>
#include <new>

extern "C" {
// Each allocation of the kind subtracts one. The one that reaches zero fails.
long buffer_countdown, new_countdown, array_countdown;
}

// Weights, caches and compute buffers come through here on every backend. No system grants 2**60 bytes.
extern "C" void * ggml_backend_buft_alloc_buffer(void * type, size_t size) {
    static const auto real = reinterpret_cast<void * (*)(void *, size_t)>(
        dlsym(dlopen("libggml-base.so", RTLD_LAZY | RTLD_NOLOAD), "ggml_backend_buft_alloc_buffer"));
    return real(type, size && --buffer_countdown == 0 ? size_t(1) << 60 : size);
}

void * operator new(size_t size) {
    static const auto real = reinterpret_cast<void * (*)(size_t)>(dlsym(RTLD_NEXT, "_Znwm"));
    if (--new_countdown == 0) {
        throw std::bad_alloc();
    }
    return real(size);
}

// The CPU backend's scratch space, which grows with the batch.
void * operator new[](size_t size) {
    if (--array_countdown == 0) {
        throw std::bad_alloc();
    }
    return operator new(size);
}
