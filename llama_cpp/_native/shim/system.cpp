// What this build is, and what it runs on. Each list is text: a line an item, with tabs between its fields.
#include "shim.h"

#include "build-info.h"
#include "ggml-backend.h"

SHIM_API int64_t shim_commit() {
    return shim::guarded([] { return shim::return_text(llama_commit()); });
}

// A backend's name, then NAME=VALUE for each of its features.
SHIM_API int64_t shim_backends() {
    return shim::guarded([] {
        std::string text;
        for (size_t i = 0; i < ggml_backend_reg_count(); i++) {
            ggml_backend_reg_t backend = ggml_backend_reg_get(i);
            text += ggml_backend_reg_name(backend);
            const auto features = reinterpret_cast<ggml_backend_get_features_t>(
                ggml_backend_reg_get_proc_address(backend, "ggml_backend_get_features"));
            for (auto * feature = features ? features(backend) : nullptr; feature && feature->name; feature++) {
                text += std::string("\t") + feature->name + "=" + feature->value;
            }
            text += "\n";
        }
        return shim::return_text(text);
    });
}

// A device's name, its bytes of memory, and its description.
SHIM_API int64_t shim_devices() {
    return shim::guarded([] {
        std::string text;
        for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
            ggml_backend_dev_props device = {};
            ggml_backend_dev_get_props(ggml_backend_dev_get(i), &device);
            text += device.name + ("\t" + std::to_string(device.memory_total)) + "\t" + device.description + "\n";
        }
        return shim::return_text(text);
    });
}

SHIM_API int64_t shim_has_gpu() {
    return shim::guarded([] {
        return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) ||
               ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU);
    });
}
