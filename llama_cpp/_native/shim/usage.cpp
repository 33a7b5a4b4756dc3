// llama.cpp's account of its buffers. Each list is text: a line a buffer, with its device, a tab, its use, a tab and
// its bytes.
#include "shim.h"

#include "ggml-cpp.h"
#include "llama-adapter.h"
#include "llama-ext.h"
#include "llama-model.h"

#include <unordered_map>

namespace {

std::string line(ggml_backend_buffer_type_t type, const char * use, size_t size) {
    // A GPU's pinned host buffers name that GPU as their device.
    ggml_backend_dev_t device = ggml_backend_buft_is_host(type) ? nullptr : ggml_backend_buft_get_device(type);
    return std::string(device ? ggml_backend_dev_name(device) : "CPU") + "\t" + use + "\t" + std::to_string(size) + "\n";
}

}  // namespace

// "pageable" is a compute buffer of which only the pages that are written take memory.
SHIM_API int64_t shim_context_usage(const llama_context * context) {
    return shim::guarded([&] {
        const auto plain = ggml_backend_dev_buffer_type(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
        std::string text;
        for (const auto & [type, sizes] : llama_get_memory_breakdown(context)) {
            text += line(type, "weights", sizes.model) + line(type, "cache", sizes.context) +
                    line(type, type == plain ? "pageable" : "compute", sizes.compute);
        }
        return shim::return_text(text);
    });
}

SHIM_API int64_t shim_lora_usage(const llama_adapter_lora * adapter) {
    return shim::guarded([&] {
        std::string text;
        for (const auto & buffer : adapter->bufs) {
            text += line(ggml_backend_buffer_get_type(buffer.get()), "weights", ggml_backend_buffer_get_size(buffer.get()));
        }
        return shim::return_text(text);
    });
}

// For an adapter that is not loaded. Each of its tensors will lie beside the weight that it changes.
SHIM_API int64_t shim_lora_file_usage(const llama_model * model, const char * path) {
    return shim::guarded([&] {
        const gguf_context_ptr file(gguf_init_from_file(path, {/*no_alloc=*/true, nullptr}));
        if (!file) {
            shim::Watch::fail();
        }
        const std::unordered_map<std::string, ggml_tensor *> weights(model->tensors_by_name.begin(),
                                                                     model->tensors_by_name.end());
        std::string text;
        for (int64_t i = 0; i < gguf_get_n_tensors(file.get()); i++) {
            const std::string name = gguf_get_tensor_name(file.get(), i);
            const auto weight = weights.find(name.substr(0, name.rfind(".lora_")));
            if (weight != weights.end()) {
                const auto type = ggml_backend_buffer_get_type(weight->second->buffer);
                text += line(type, "weights", gguf_get_tensor_size(file.get(), i));
            }
        }
        return shim::return_text(text);
    });
}

// The name of the device that mtmd chooses when it may use a GPU.
SHIM_API int64_t shim_projector_device() {
    return shim::guarded([] {
        ggml_backend_dev_t gpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU);
        gpu = gpu ? gpu : ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU);
        return shim::return_text(gpu ? ggml_backend_dev_name(gpu) : "CPU");
    });
}
