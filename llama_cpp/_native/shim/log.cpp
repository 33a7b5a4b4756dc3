#include "shim.h"

#include "llama.h"
#include "log.h"
#include "mtmd-helper.h"

#include <atomic>

namespace {

constexpr size_t max_reason_size = 1500;

using MainThreadSink = void (*)(const char * level_and_text);

std::atomic<ggml_log_callback> sink;
std::atomic<MainThreadSink> main_thread_sink;
thread_local bool in_main_thread_sink;
thread_local bool failure_expected;
thread_local ggml_log_level line_level = GGML_LOG_LEVEL_INFO;

void finish_line() {
    std::string text, &errors = shim::texts_of_thread().errors;
    text.swap(shim::texts_of_thread().line);
    text.erase(text.find_last_not_of("\r\n") + 1);
    if (text.empty()) {
        return;
    }
    // llama.cpp reports a cancellation as a series of errors.
    const ggml_log_level level = shim::Watch::fired() ? GGML_LOG_LEVEL_DEBUG : line_level;
    if (level == GGML_LOG_LEVEL_ERROR && errors.size() < max_reason_size) {
        errors += (errors.empty() ? "" : "; ") + text;
    }
    if (const ggml_log_callback callback = sink) {
        const ggml_log_level shown = failure_expected && level == GGML_LOG_LEVEL_ERROR ? GGML_LOG_LEVEL_DEBUG : level;
        if (main_thread_sink && shim::SignalHold::is_active() && !in_main_thread_sink) {
            text.insert(text.begin(), char('0' + shown));
            in_main_thread_sink = true;
            main_thread_sink.load()(text.c_str());
            in_main_thread_sink = false;
        } else {
            callback(shown, text.c_str(), nullptr);
        }
    }
}

void collect(ggml_log_level level, const char * text, void *) {
    try {
        if (level != GGML_LOG_LEVEL_CONT && level != line_level) {
            finish_line();
            line_level = level;
        }
        const std::string & line = shim::texts_of_thread().line += text;
        if (!line.empty() && line.back() == '\n') {
            finish_line();
        }
    } catch (const std::bad_alloc &) {
        // Destructors log too, so a lost line is better than an exception.
    }
}

}  // namespace

std::string shim::logged_errors() {
    finish_line();
    return texts_of_thread().errors;
}

void shim::forget_logged_errors() noexcept {
    texts_of_thread().errors.clear();
}

shim::ExpectedFailure::ExpectedFailure() {
    failure_expected = true;
}

shim::ExpectedFailure::~ExpectedFailure() {
    failure_expected = false;
}

SHIM_API void shim_log_route_main_thread(MainThreadSink callback) {
    main_thread_sink = callback;
}

SHIM_API int64_t shim_log_route(ggml_log_callback callback) {
    return shim::guarded([&] {
        sink = callback;
        llama_log_set(collect, nullptr);
        mtmd_helper_log_set(collect, nullptr);
        // The logger of `common` has no sink, and would start a thread to print.
        common_log_set_verbosity_thold(-1);
    });
}
