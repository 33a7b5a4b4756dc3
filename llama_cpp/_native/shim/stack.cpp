// Many vocabularies split text with std::regex, and libstdc++'s recurses once for each character of a match.
// Some ten thousand exclamation marks in a row overflow an ordinary stack.
#include "stack.h"

#include "shim.h"

#include <algorithm>
#include <exception>

size_t shim::longest_stretch(std::string_view text) {
    size_t longest = 0, start = 0;
    for (size_t i = 1; i < text.size(); i++) {
        const char folded = text[i - 1] | 0x20;
        if (folded >= 'a' && folded <= 'z' && (text[i] == ' ' || text[i] == '\n')) {
            longest = std::max(longest, i - start);
            start = i;
        }
    }
    return std::max(longest, text.size() - start);
}

#if defined(__GLIBCXX__) && (defined(__linux__) || defined(_WIN32))
#ifdef _WIN32
#include <windows.h>
#else
#include <pthread.h>
#include <sys/mman.h>
#endif

namespace {

constexpr size_t fits_any_stack = 256;
// Address space, of which only the pages in use take memory. Unoptimised builds need this much.
constexpr size_t stack_per_byte = 4096, stack_base = 1 << 20;
constexpr char no_memory[] = "There is no memory to tokenize so long a text at once. Split it.";

struct Work {
    const std::function<void()> & body;
    std::exception_ptr error;
};

// Its result is what the system wants of a thread.
template <class Result> Result run(void * data) {
    Work & work = *static_cast<Work *>(data);
    try {
        work.body();
    } catch (...) {
        work.error = std::current_exception();
    }
    return {};
}

#ifdef _WIN32
void run_on_stack_of(size_t size, Work & work) {
    const HANDLE thread = CreateThread(nullptr, size, run<DWORD>, &work, STACK_SIZE_PARAM_IS_A_RESERVATION, nullptr);
    shim::require(thread, shim::out_of_memory, no_memory);
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}
#else
void run_on_stack_of(size_t size, Work & work) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
    void * stack = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    shim::require(stack != MAP_FAILED, shim::out_of_memory, no_memory);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, stack, size);
    pthread_t thread;
    const bool started = pthread_create(&thread, &attributes, run<void *>, &work) == 0;
    if (started) {
        pthread_join(thread, nullptr);
    }
    pthread_attr_destroy(&attributes);
    munmap(stack, size);
    shim::require(started, shim::out_of_memory, "The system refuses a thread to tokenize the text on.");
}
#endif

}  // namespace

void shim::with_stack_for(size_t stretch, const std::function<void()> & tokenize) {
    if (stretch <= fits_any_stack) {
        return tokenize();
    }
    Work work{tokenize, nullptr};
    run_on_stack_of(stack_base + stretch * stack_per_byte, work);
    if (work.error) {
        std::rethrow_exception(work.error);
    }
}
#else
// The regex of libc++ does not recurse, and MSVC's throws when it gets too deep.
void shim::with_stack_for(size_t, const std::function<void()> & tokenize) {
    tokenize();
}
#endif
