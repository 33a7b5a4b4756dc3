// Metal reports a failed graph only as a log line, once it is waited for, and refuses all graphs after it. Vulkan throws
// from the middle of a graph, and again from llama.cpp's destructors. Only a new backend helps either, and llama.cpp and
// mtmd keep theirs to themselves. So they are given a stand-in, behind which the real one can be replaced.
//
// CUDA and RPC need none: they end the process.
#include "devices.h"

#include "../ggml/src/ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "llama.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <utility>
#include <vector>

namespace {

using StartBackend = decltype(ggml_backend_device_i::init_backend);

struct Kind {
    const char * registry;
    bool fails_in_silence;
    std::atomic<StartBackend> start{};
};

Kind kinds[] = {{"MTL", true}, {"Vulkan", false}};

// It shares the real backend's `context`, which is all that the calls that it does not replace look at.
struct StandIn : ggml_backend {
    const Kind * kind;
    ggml_backend_t real;
    bool has_failed;
};

struct Computation {
    std::vector<StandIn *> used;
    std::string failure;
};

thread_local bool is_making;
thread_local Computation * computation;

Kind * kind_of(ggml_backend_dev_t device) {
    for (Kind & kind : kinds) {
        if (device->reg && std::strcmp(ggml_backend_reg_name(device->reg), kind.registry) == 0) {
            return &kind;
        }
    }
    return nullptr;
}

StandIn & use(ggml_backend_t backend) {
    auto * stand_in = static_cast<StandIn *>(backend);
    if (computation && !std::count(computation->used.begin(), computation->used.end(), stand_in)) {
        computation->used.push_back(stand_in);
    }
    return *stand_in;
}

[[noreturn]] void fail(StandIn & backend, const std::string & reason) {
    backend.has_failed = true;
    const std::string name = ggml_backend_dev_name(backend.device);
    if (computation->failure.empty()) {
        computation->failure = "The GPU " + name + " failed" + (reason.empty() ? "" : ": " + reason);
    }
    throw shim::DeviceFailure(computation->failure);
}

// This also works where a program has taken llama.cpp's log for itself.
bool refuses_graphs(ggml_backend_t real) {
    static const ggml_context_ptr memory(ggml_init({ggml_graph_overhead_custom(1, false), nullptr, true}));
    static ggml_cgraph * const empty = ggml_new_graph_custom(memory.get(), 1, false);
    return real->iface.graph_compute(real, empty) != GGML_STATUS_SUCCESS;
}

// Outside a computation, as for the raw API, a backend behaves as it does without us.
ggml_status compute_graph(ggml_backend_t given, ggml_cgraph * graph) {
    StandIn & backend = use(given);
    if (!computation) {
        return backend.has_failed ? GGML_STATUS_FAILED : backend.real->iface.graph_compute(backend.real, graph);
    }
    try {
        if (!backend.has_failed && backend.real->iface.graph_compute(backend.real, graph) == GGML_STATUS_SUCCESS) {
            return GGML_STATUS_SUCCESS;
        }
    } catch (const std::exception & error) {
        fail(backend, error.what());
    }
    fail(backend, shim::logged_errors());
}

// It throws, so that nothing goes on to read outputs that were never written.
void synchronize(ggml_backend_t given) {
    StandIn & backend = use(given);
    if (backend.has_failed) {
        return;
    }
    try {
        ggml_backend_synchronize(backend.real);
    } catch (const std::exception & error) {
        if (!computation) {
            throw;
        }
        fail(backend, error.what());
    }
    if (computation && backend.kind->fails_in_silence) {
        const std::string reason = shim::logged_errors();
        if (refuses_graphs(backend.real)) {
            fail(backend, reason);
        }
    }
}

void free_real(ggml_backend_t real) {
    try {
        ggml_backend_free(real);
    } catch (const std::exception &) {
        // Vulkan first waits for the device, which may be lost.
    }
}

void free_stand_in(ggml_backend_t given) {
    auto * backend = static_cast<StandIn *>(given);
    if (computation) {
        auto & used = computation->used;
        used.erase(std::remove(used.begin(), used.end(), backend), used.end());
    }
    free_real(backend->real);
    delete backend;
}

ggml_backend_t start_backend(ggml_backend_dev_t device, const char * parameters) {
    const Kind * kind = kind_of(device);
    ggml_backend_ptr real(kind->start.load()(device, parameters));
    if (!real || !is_making) {
        return real.release();
    }
    auto * backend = new StandIn{*real, kind, real.get(), false};
    real.release();
    backend->iface.graph_compute = compute_graph;
    backend->iface.synchronize = synchronize;
    backend->iface.free = free_stand_in;
    return backend;
}

// Without a new one it stays failed, and the next computation tries again.
void replace(StandIn & backend) {
    try {
        if (ggml_backend_t fresh = backend.kind->start.load()(backend.device, nullptr)) {
            free_real(std::exchange(backend.real, fresh));
            backend.context = fresh->context;
            backend.has_failed = false;
        }
    } catch (const std::exception &) {
        // The caller reports the first failure.
    }
}

template <class Value> struct Setting {
    Setting(Value & variable, Value value) : variable(variable), before(std::exchange(variable, value)) {}
    ~Setting() { variable = before; }

    Value & variable;
    const Value before;
};

}  // namespace

void shim::with_watched_devices(const std::function<void()> & make) {
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        Kind * kind = kind_of(device);
        if (const StartBackend own = device->iface.init_backend; kind && own != start_backend) {
            kind->start = own;
            device->iface.init_backend = start_backend;
        }
    }
    const Setting<bool> making(is_making, true);
    make();
}

void shim::compute(const std::function<void()> & work) {
    Computation current;
    const Setting<Computation *> computing(computation, &current);
    std::exception_ptr thrown;
    try {
        work();
    } catch (const std::exception &) {
        thrown = std::current_exception();
    }
    for (StandIn * backend : current.used) {
        try {
            synchronize(backend);
        } catch (const DeviceFailure &) {
            // It is thrown again below, once all have been waited for.
        }
        if (backend->has_failed) {
            replace(*backend);
        }
    }
    if (!current.failure.empty()) {
        throw DeviceFailure(current.failure);
    }
    if (thrown) {
        std::rethrow_exception(thrown);
    }
}

void shim::compute(llama_context * context, const std::function<void()> & work) {
    try {
        compute(work);
    } catch (const DeviceFailure &) {
        // Removing the batch's cells would not do: a NaN in a masked cell still spoils attention.
        llama_memory_clear(llama_get_memory(context), true);
        throw;
    }
}
