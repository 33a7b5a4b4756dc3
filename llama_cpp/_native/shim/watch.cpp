#include "shim.h"

#include <atomic>
#include <csignal>

#ifdef _WIN32
#include <windows.h>
#else
#include <pthread.h>
#endif

namespace {

thread_local const volatile int32_t * watched_flag;
thread_local bool holds_signal;
thread_local int depth;
std::atomic<uint64_t> main_thread;
std::atomic<bool> signal_seen;

void note_signal(int) {
    signal_seen = true;
}

#ifdef _WIN32
void (*python_handler)(int);

uint64_t this_thread() {
    return GetCurrentThreadId();
}

bool take_signal() {
    python_handler = std::signal(SIGINT, note_signal);
    if (python_handler == SIG_DFL || python_handler == SIG_IGN) {
        std::signal(SIGINT, python_handler);
        return false;
    }
    return true;
}

void return_signal() {
    std::signal(SIGINT, python_handler);
}
#else
struct sigaction python_handler;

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
            std::raise(SIGINT);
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
