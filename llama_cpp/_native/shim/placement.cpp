// Where a model's layers go: devices, remote workers, and fitting to free memory.
#include "shim.h"

#include "common.h"
#include "fit.h"
#include "ggml-backend.h"
#include "llama.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <vector>

using shim::require;

SHIM_API int64_t shim_cpu_buffer_type(ggml_backend_buffer_type_t * out) {
    *out = ggml_backend_cpu_buffer_type();
    return 0;
}

// The pattern for the expert weights of one layer, or of all layers if `layer` is negative.
SHIM_API int64_t shim_expert_pattern(int32_t layer) {
    return shim::guarded([&] {
        return shim::return_text((layer < 0 ? "" : "blk\\." + std::to_string(layer)) + LLM_FFN_EXPS_REGEX);
    });
}

namespace {

bool is_same_card(ggml_backend_dev_t one, ggml_backend_dev_t other) {
    ggml_backend_dev_props first, second;
    ggml_backend_dev_get_props(one, &first);
    ggml_backend_dev_get_props(other, &second);
    return first.device_id && second.device_id && std::strcmp(first.device_id, second.device_id) == 0;
}

// What llama.cpp takes when it is given no list. Two backends may offer one GPU, and only cards have an id that tells.
std::vector<ggml_backend_dev_t> local_gpus() {
    std::vector<ggml_backend_dev_t> cards, integrated;
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        if (ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_GPU) {
            if (std::none_of(cards.begin(), cards.end(), [&](auto card) { return is_same_card(card, device); })) {
                cards.push_back(device);
            }
        } else if (ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_IGPU) {
            if (integrated.empty() ||
                ggml_backend_dev_backend_reg(device) == ggml_backend_dev_backend_reg(integrated[0])) {
                integrated.push_back(device);
            }
        }
    }
    return cards.empty() ? integrated : cards;
}

}  // namespace

// Appends the devices of one RPC worker, or the local GPUs if `endpoint` is null. Returns how many.
SHIM_API int64_t shim_list_devices(const char * endpoint, ggml_backend_dev_t * out, int64_t capacity) {
    return shim::guarded([&] {
        std::vector<ggml_backend_dev_t> found;
        if (endpoint) {
            ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
            require(rpc, shim::failed, "this build has no RPC backend; reinstall with CMAKE_ARGS=-DGGML_RPC=on");
            const auto connect = reinterpret_cast<ggml_backend_reg_t (*)(const char *)>(
                ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server"));
            ggml_backend_reg_t worker = connect(endpoint);
            require(worker, shim::failed, "no RPC worker answers there");
            for (size_t i = 0; i < ggml_backend_reg_dev_count(worker); i++) {
                found.push_back(ggml_backend_reg_dev_get(worker, i));
            }
        } else {
            found = local_gpus();
        }
        require(int64_t(found.size()) <= capacity, shim::failed, "there are more devices than llama.cpp supports");
        std::copy(found.begin(), found.end(), out);
        return int64_t(found.size());
    });
}

namespace {

// llama.cpp gives up if the user has placed tensors or split the devices. Then only the number of layers is left.
bool fit_layer_count(const char * path, llama_model_params & model, const llama_context_params & context,
                     int64_t margin) {
    std::vector<ggml_backend_dev_t> devices;
    uint32_t n_layers = 0, n_skipped = 0, unused = 0;
    const auto fits = [&](int32_t count) {
        model.n_gpu_layers = count;
        const auto uses = common_get_device_memory_data({path}, &model, &context, devices, n_layers, n_skipped, unused,
                                                        unused, GGML_LOG_LEVEL_ERROR);
        return std::all_of(uses.begin(), uses.begin() + devices.size(), [&](const common_device_memory_data & use) {
            const int64_t needed = use.model + use.context + use.compute;
            return !needed || use.free - needed >= margin;
        });
    };
    if (fits(-1)) {
        return !devices.empty();
    }
    // The output counts as a layer.
    int32_t fitting = 0, too_many = n_layers + n_skipped + 1;
    while (too_many - fitting > 1) {
        const int32_t middle = (fitting + too_many) / 2;
        (fits(middle) ? fitting : too_many) = middle;
    }
    model.n_gpu_layers = fitting;
    return fitting > 0;
}

}  // namespace

// Changes the parameters to fit free device memory less `margin` bytes a device. Returns 0 if nothing fits.
SHIM_API int64_t shim_fit(const char * path, llama_model_params * model, llama_context_params * context, float * split,
                          llama_model_tensor_buft_override * overrides, int64_t margin) {
    return shim::guarded([&]() -> int64_t {
        static std::mutex swaps_the_logger;
        const std::lock_guard<std::mutex> lock(swaps_the_logger);
        std::vector<size_t> margins(llama_max_devices(), margin);
        constexpr uint32_t least_context = 4096;
        const auto status = common_fit_params({path}, model, context, split, overrides, margins.data(), least_context,
                                              nullptr, GGML_LOG_LEVEL_ERROR);
        return status == COMMON_PARAMS_FIT_STATUS_FAILURE ? fit_layer_count(path, *model, *context, margin)
                                                          : status == COMMON_PARAMS_FIT_STATUS_SUCCESS;
    });
}
