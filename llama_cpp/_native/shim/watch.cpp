#include "shim.h"

#include <atomic>
#include <csignal>

namespace {

thread_local shim::Watch * current_watch;
std::atomic<bool> signal_seen;

void note_signal(int) {
    signal_seen = true;
}

#ifdef _WIN32
void (*python_handler)(int);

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

shim::Watch::Watch(const volatile int32_t * flag, bool on_main_thread) : flag(flag), outer(current_watch) {
    holds_signal = on_main_thread && !outer && take_signal();
    current_watch = this;
}

shim::Watch::~Watch() {
    current_watch = outer;
    if (holds_signal) {
        return_signal();
        if (signal_seen.exchange(false)) {
            std::raise(SIGINT);
        }
    }
}

bool shim::Watch::fired() {
    const Watch * watch = current_watch;
    return watch && (*watch->flag || (watch->holds_signal && signal_seen));
}

void shim::Watch::fail() {
    require(!fired(), interrupted, "interrupted");
    const std::string reason = logged_errors();
    throw Failure(failed, reason.empty() ? "llama.cpp gave no reason" : reason);
}
