// A ggml backend that computes on the CPU, and behaves like GPUs that the tests cannot have.
//
// PRETEND_GPUS lists its devices, as in "integrated card:a card:a", where "a" is a bus address. It fails the way that
// ggml-metal does: a lost graph reports success, the next synchronisation only logs, and later graphs are refused.
#include "ggml-backend-impl.h"
#include "ggml-impl.h"

#include <cstdlib>
#include <cstring>

namespace {

struct Device {
    ggml_backend_device device;
    ggml_backend_buffer_type buffers;
    char name[16];
    const char * address;
    bool is_integrated;
};

struct Stream {
    ggml_backend backend;
    ggml_backend_t cpu;
    bool lost_a_graph, has_error;
};

Device devices[8];
size_t n_devices;
int n_streams, graphs_until_loss;
const char * error_text;

Device & device_of(ggml_backend_dev_t device) {
    return *static_cast<Device *>(device->context);
}

Stream & stream_of(ggml_backend_t backend) {
    return *static_cast<Stream *>(backend->context);
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
    Stream & stream = stream_of(backend);
    if (stream.has_error) {
        GGML_LOG_ERROR("the backend is in an error state\n");
        return GGML_STATUS_FAILED;
    }
    if (!graph->n_nodes) {
        return GGML_STATUS_SUCCESS;
    }
    if (graphs_until_loss && !--graphs_until_loss) {
        stream.lost_a_graph = true;
        return GGML_STATUS_SUCCESS;
    }
    return ggml_backend_graph_compute(stream.cpu, graph);
}

void synchronize(ggml_backend_t backend) {
    if (Stream & stream = stream_of(backend); stream.lost_a_graph) {
        GGML_LOG_ERROR("error: %s\n", error_text);
        stream.has_error = true;
    }
}

ggml_backend_t start_stream(ggml_backend_dev_t device, const char *) {
    static ggml_guid guid = {1};
    Stream * stream = new Stream{{&guid, {}, device, nullptr}, nullptr, false, false};
    stream->backend.context = stream;
    stream->cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
    ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(stream->cpu->device);
    reinterpret_cast<ggml_backend_set_n_threads_t>(ggml_backend_reg_get_proc_address(
        cpu, "ggml_backend_set_n_threads"))(stream->cpu, 1);

    ggml_backend_i & calls = stream->backend.iface;
    calls.get_name = [](ggml_backend_t backend) { return ggml_backend_dev_name(backend->device); };
    calls.graph_compute = compute;
    calls.synchronize = synchronize;
    calls.free = [](ggml_backend_t backend) {
        ggml_backend_free(stream_of(backend).cpu);
        delete &stream_of(backend);
        n_streams--;
    };
    n_streams++;
    return &stream->backend;
}

void describe(ggml_backend_dev_t device, ggml_backend_dev_props * properties) {
    properties->name = properties->description = ggml_backend_dev_name(device);
    properties->type = ggml_backend_dev_type(device);
    properties->device_id = device_of(device).address;
    properties->caps.mmap_support = !device_of(device).is_integrated;
    ggml_backend_dev_memory(device, &properties->memory_free, &properties->memory_total);
}

void add_device(ggml_backend_reg_t registry, const char * word) {
    Device & added = devices[n_devices];
    snprintf(added.name, sizeof added.name, "Pretend%d", int(n_devices++));
    added.is_integrated = !strcmp(word, "integrated");
    added.address = strchr(word, ':');
    added.device = {{}, registry, &added};
    added.buffers = {{}, &added.device, nullptr};

    ggml_backend_buffer_type_i & buffers = added.buffers.iface;
    buffers.get_name = [](ggml_backend_buffer_type_t type) { return ggml_backend_dev_name(type->device); };
    buffers.get_alignment = [](auto) { return ggml_backend_buft_get_alignment(ggml_backend_cpu_buffer_type()); };
    buffers.alloc_buffer = [](ggml_backend_buffer_type_t type, size_t size) {
        ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
        buffer->buft = type;
        ggml_backend_buffer_clear(buffer, 0);
        return buffer;
    };

    ggml_backend_device_i & calls = added.device.iface;
    calls.get_name = calls.get_description = [](auto device) -> const char * { return device_of(device).name; };
    calls.get_memory = [](auto, size_t * free, size_t * total) { *free = *total = size_t(8) << 30; };
    calls.get_type = [](auto device) {
        return device_of(device).is_integrated ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU;
    };
    calls.get_props = describe;
    calls.init_backend = start_stream;
    calls.get_buffer_type = [](auto device) { return &device_of(device).buffers; };
    calls.supports_buft = [](auto device, auto type) { return type->device == device; };
    calls.supports_op = [](auto, const ggml_tensor * node) {
        return ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), node);
    };
}

}  // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
    static ggml_backend_reg registry = {GGML_BACKEND_API_VERSION, {}, nullptr};
    registry.iface.get_name = [](auto) { return "MTL"; };
    registry.iface.get_device_count = [](auto) { return n_devices; };
    registry.iface.get_device = [](auto, size_t index) { return &devices[index].device; };
    if (!n_devices) {
        for (char * word = strtok(strdup(getenv("PRETEND_GPUS")), " "); word; word = strtok(nullptr, " ")) {
            add_device(&registry, word);
        }
    }
    return &registry;
}

// The `count`-th graph from now is lost. Returns how many were left of the count before.
extern "C" int lose_graph(int count, const char * text) {
    const int left = graphs_until_loss;
    graphs_until_loss = count;
    error_text = text ? text : error_text;
    return left;
}

extern "C" int count_streams() {
    return n_streams;
}
