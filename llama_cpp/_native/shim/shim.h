// What every part of the shim shares. The Python side of these conventions is bridge.py.
#pragma once

#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>

#ifdef _WIN32
#define SHIM_API extern "C" __declspec(dllexport)
#else
#define SHIM_API extern "C" __attribute__((visibility("default")))
#endif

namespace shim {

enum Status : int64_t {
    failed = -1,
    invalid_argument = -2,
    out_of_memory = -3,
    invalid_token = -4,
    bad_grammar = -5,
    interrupted = -6,
    no_room = -7,
};

struct Failure : std::runtime_error {
    Status status;
    Failure(Status status, const std::string & message) : std::runtime_error(message), status(status) {}
};

inline void require(bool condition, Status status, const char * message) {
    if (!condition) {
        throw Failure(status, message);
    }
}

// All that is kept for each thread and has a destructor, which a `thread_local` must not have under MinGW.
struct Texts {
    std::string returned, errors, line;
};
Texts & texts_of_thread();

// The errors that llama.cpp logged on this thread during the current guarded call.
std::string logged_errors();
void forget_logged_errors() noexcept;

// For a call whose failure the engine may simply work around, such as a full context. While one lives, the errors
// that llama.cpp logs go out as debug lines. If the call fails for good, its exception carries them.
struct ExpectedFailure {
    ExpectedFailure();
    ~ExpectedFailure();
};

Status record_failure(Status status, const char * message) noexcept;

// Keeps `text` for bridge.take_text() on this thread, and returns its length.
int64_t return_text(std::string text);

// On Python's main thread, holds Ctrl-C back and raises it again at the end, so that no log callback swallows it.
class SignalHold {
  public:
    SignalHold();
    ~SignalHold();
    SignalHold(const SignalHold &) = delete;

    // Whether this is Python's main thread, inside a guarded call.
    static bool is_active();

  private:
    bool is_outermost;
};

// The body of every exported function: its result (0 if it has none), or a Status if it throws.
template <class Body> int64_t guarded(Body && body) {
    const SignalHold hold;
    forget_logged_errors();
    try {
        if constexpr (std::is_void_v<decltype(body())>) {
            body();
            return 0;
        } else {
            return body();
        }
    } catch (const Failure & failure) {
        return record_failure(failure.status, failure.what());
    } catch (const std::bad_alloc &) {
        return record_failure(out_of_memory, "out of memory");
    } catch (const std::exception & error) {
        return record_failure(failed, error.what());
    }
}

// While one lives, its thread's native work stops when `*flag` is set or Ctrl-C is being held back.
class Watch {
  public:
    explicit Watch(const volatile int32_t * flag);
    ~Watch();
    Watch(const Watch &) = delete;

    // Whether the work of this thread should stop.
    static bool fired();

    // For a call of llama.cpp that reported failure: throws `interrupted`, or `failed` with what it logged.
    [[noreturn]] static void fail();

  private:
    const volatile int32_t * outer_flag;
};

}  // namespace shim
