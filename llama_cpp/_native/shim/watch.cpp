#include "shim.h"

#include <atomic>
#include <csignal>

#ifdef _WIN32
#include <windows.h>

#include <mutex>
#else
#include <pthread.h>
#endif

namespace {

thread_local const volatile int32_t * watched_flag;
thread_local bool holds_signal;
thread_local int depth;
std::atomic<uint64_t> main_thread;
std::atomic<bool> signal_seen;

#ifdef _WIN32
// Each C runtime has signal handlers of its own. Python's are in the UCRT, while MinGW may link us to msvcrt.
template <class Function> Function * of_pythons_runtime(const char * name, Function * ours) {
    const HMODULE runtime = GetModuleHandleW(L"ucrtbase.dll");
    return runtime ? reinterpret_cast<Function *>(reinterpret_cast<void *>(GetProcAddress(runtime, name))) : ours;
}

const auto set_handler = of_pythons_runtime("signal", std::signal);
const auto raise_signal = of_pythons_runtime("raise", std::raise);

// Ctrl-C arrives on a thread of its own, which may reach our handler only after the signal has been returned.
std::mutex handler_lock;
bool is_taken;
void (*python_handler)(int);

void note_signal(int) {
    std::unique_lock lock(handler_lock);
    // The runtime has just reset the handler, so that the next Ctrl-C would end the process.
    set_handler(SIGINT, is_taken ? note_signal : python_handler);
    if (is_taken) {
        signal_seen = true;
    } else {
        lock.unlock();
        raise_signal(SIGINT);
    }
}

uint64_t this_thread() {
    return GetCurrentThreadId();
}

bool take_signal() {
    const std::lock_guard lock(handler_lock);
    const auto previous = set_handler(SIGINT, note_signal);
    if (previous == SIG_DFL || previous == SIG_IGN) {
        set_handler(SIGINT, previous);
        return false;
    }
    python_handler = previous;
    return is_taken = true;
}

void return_signal() {
    const std::lock_guard lock(handler_lock);
    is_taken = false;
    set_handler(SIGINT, python_handler);
}
#else
const auto raise_signal = std::raise;
struct sigaction python_handler;

void note_signal(int) {
    signal_seen = true;
}

uint64_t this_thread() {
    return uint64_t(pthread_self());
}

bool take_signal() {
    sigaction(SIGINT, nullptr, &python_handler);
    if (python_handler.sa_handler == SIG_DFL || python_handler.sa_handler == SIG_IGN) {
        return false;
    }
    struct sigaction ours = {};
    ours.sa_handler = note_signal;
    ours.sa_flags = SA_RESTART;
    return sigaction(SIGINT, &ours, nullptr) == 0;
}

void return_signal() {
    sigaction(SIGINT, &python_handler, nullptr);
}
#endif

}  // namespace

// `ident` is what Python's threading module calls the thread.
SHIM_API void shim_set_main_thread(uint64_t ident) {
    main_thread = ident;
}

shim::SignalHold::SignalHold() : is_outermost(!holds_signal && this_thread() == main_thread && take_signal()) {
    holds_signal |= is_outermost;
    depth++;
}

bool shim::SignalHold::is_active() {
    return depth > 0 && this_thread() == main_thread;
}

shim::SignalHold::~SignalHold() {
    depth--;
    if (is_outermost) {
        holds_signal = false;
        return_signal();
        if (signal_seen.exchange(false)) {
            raise_signal(SIGINT);
        }
    }
}

shim::Watch::Watch(const volatile int32_t * flag) : outer_flag(watched_flag) {
    watched_flag = flag;
}

shim::Watch::~Watch() {
    watched_flag = outer_flag;
}

bool shim::Watch::fired() {
    return watched_flag && (*watched_flag || (holds_signal && signal_seen));
}

void shim::Watch::fail() {
    require(!fired(), interrupted, "interrupted");
    const std::string reason = logged_errors();
    throw Failure(failed, reason.empty() ? "llama.cpp gave no reason" : reason);
}
