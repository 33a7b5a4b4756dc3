// Loads a file's metadata and builds its graph without weights, in a process that may die. See preflight.py.
#include "gguf.h"
#include "llama-ext.h"
#include "llama.h"
#include "mtmd.h"

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#else
#include <sys/resource.h>
#endif

namespace {

template <class Value> Value read() {
    Value value{};
    std::cin.read(reinterpret_cast<char *>(&value), sizeof value);
    return value;
}

std::string read_path() {
    std::string path;
    std::getline(std::cin, path, '\0');
    return path;
}

[[noreturn]] void refuse(const std::string & reason) {
    std::fputs(reason.c_str(), stderr);
    std::_Exit(1);
}

// These pass the load and abort in the first computation, which a preflight without weights never reaches.
void check_value(const std::string & key, double value) {
    const auto mentions = [&](const char * word) { return key.find(word) != std::string::npos; };
    if ((mentions("epsilon") && !(value >= 0)) || ((mentions("min_pixels") || mentions("max_pixels")) && value < 1)) {
        refuse(key + " is " + std::to_string(value));
    }
}

const gguf_context * read_metadata(const std::string & path) {
    return gguf_init_from_file(path.c_str(), {/*no_alloc=*/true, nullptr});
}

// With a `target` the model drafts for it. An empty path then stands for the target's own model.
llama_context * preflight_model(llama_context * target = nullptr) {
    auto model_params = llama_model_default_params();
    model_params.vocab_only = read<bool>();
    model_params.load_mtp = read<bool>();
    auto context_params = read<llama_context_params>();
    context_params.ctx_other = target;
    std::vector<llama_model_kv_override> overrides;
    do {
        overrides.push_back(read<llama_model_kv_override>());
    } while (overrides.back().key[0]);

    ggml_backend_dev_t no_devices[] = {nullptr};
    model_params.devices = no_devices;
    model_params.kv_overrides = overrides.data();
    model_params.no_alloc = true;
    model_params.load_mode = LLAMA_LOAD_MODE_NONE;
    const std::string path = read_path();
    llama_model * model = target && path.empty() ? const_cast<llama_model *>(llama_get_model(target))
                                                 : llama_model_load_from_file(path.c_str(), model_params);
    return model ? llama_init_from_model(model, context_params) : nullptr;
}

void report_compute(const llama_context * context) {
    size_t n_bytes = 0;
    for (const auto & [type, sizes] : llama_get_memory_breakdown(context)) {
        n_bytes += sizes.compute;
    }
    std::printf("computes in %zu\n", n_bytes);
}

// Most architectures abort when they are asked for the hidden states that EAGLE reads.
void preflight_heads() {
    llama_context * target = preflight_model();
    const llama_context * heads = target ? preflight_model(target) : nullptr;
    if (!heads) {
        return;
    }
    const llama_model * model = llama_get_model(heads);
    for (uint32_t i = 0; i < llama_model_target_layer_ids_n(model); i++) {
        const int32_t layer = llama_model_target_layer_ids(model)[i];
        if (layer >= 0 && layer < llama_model_n_layer(llama_get_model(target))) {
            llama_set_embeddings_layer_inp(target, layer, true);
        }
    }
    llama_graph_reserve(target, 1, 1, 1);
}

uint32_t number(const gguf_context * file, const char * name, uint32_t otherwise) {
    const int64_t key = gguf_find_key(file, name);
    return key >= 0 && gguf_get_kv_type(file, key) == GGUF_TYPE_UINT32 ? gguf_get_val_u32(file, key) : otherwise;
}

// The pixels along one side of a token of Gemma 3.
uint32_t token_side(const gguf_context * file) {
    return number(file, "clip.vision.patch_size", 1) * number(file, "clip.vision.projector.scale_factor", 4);
}

// Shapes that build a graph, on which the first picture then aborts.
void check_vision_shape(const gguf_context * file) {
    if (number(file, "clip.vision.block_count", 1) == 0 && gguf_find_tensor(file, "v.blk.0.attn_out.weight") >= 0) {
        refuse("clip.vision.block_count is 0");
    }
    const int64_t type = gguf_find_key(file, "clip.projector_type");
    if (type >= 0 && std::string(gguf_get_val_str(file, type)) == "gemma3") {
        if (token_side(file) == 0 || number(file, "clip.vision.image_size", 0) % token_side(file) != 0) {
            refuse("clip.vision.projector.scale_factor does not divide the picture");
        }
    }
}

void preflight_projector() {
    auto params = mtmd_context_params_default();
    params.use_gpu = false;
    params.image_min_tokens = read<int32_t>();
    params.image_max_tokens = read<int32_t>();
    params.flash_attn_type = llama_flash_attn_type(read<int32_t>());
    const auto file_size = read<uint64_t>();
    const std::string path = read_path();
    const gguf_context * file = read_metadata(path);
    for (int64_t key = 0; file && key < gguf_get_n_kv(file); key++) {
        if (gguf_get_kv_type(file, key) == GGUF_TYPE_FLOAT32) {
            check_value(gguf_get_key(file, key), gguf_get_val_f32(file, key));
        } else if (gguf_get_kv_type(file, key) == GGUF_TYPE_UINT32) {
            check_value(gguf_get_key(file, key), gguf_get_val_u32(file, key));
        }
    }
    // mtmd reads past the end of a truncated file without noticing.
    for (int64_t i = 0; file && i < gguf_get_n_tensors(file); i++) {
        const size_t end = gguf_get_data_offset(file) + gguf_get_tensor_offset(file, i) + gguf_get_tensor_size(file, i);
        if (end > file_size) {
            refuse("it ends before its last tensor; download it again");
        }
    }
    if (file) {
        check_vision_shape(file);
    }
    const mtmd_memory_usage usage = mtmd_get_memory_usage(path.c_str(), params);
    size_t n_bytes = 0;
    for (const auto & [device, size] : usage.backend_mem_usage) {
        n_bytes += size;
    }
    int n_tokens = usage.use_non_causal ? usage.image_max_tokens : 0;
    if (n_tokens < 0) {
        // Gemma 3's pictures all have one size, for which mtmd gives no count.
        const uint32_t across = number(file, "clip.vision.image_size", 0) / token_side(file);
        n_tokens = across * across;
    }
    std::printf("needs %zu %d\n", n_bytes, n_tokens);
}

// The reads of llama.cpp's adapter loader that abort on a value of another type.
void preflight_adapter() {
    const gguf_context * file = read_metadata(read_path());
    if (!file) {
        return;
    }
    for (const char * name : {"general.type", "general.architecture", "adapter.type"}) {
        if (const int64_t key = gguf_find_key(file, name); key >= 0) {
            gguf_get_val_str(file, key);
        }
    }
    if (const int64_t key = gguf_find_key(file, "adapter.lora.alpha"); key >= 0) {
        gguf_get_val_f32(file, key);
    }
}

void report(const char * stage) {
    std::puts(stage);
    std::fflush(stdout);
}

}  // namespace

// The arguments are the kind of file, then any loadable CPU backends, of which the first that suits is used.
int main(int argc, char ** argv) {
    if (argc < 2) {
        return 2;
    }
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    // A crash must end this process at once, not open a dialog or a crash report.
    SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX);
    std::signal(SIGABRT, [](int) { std::_Exit(3); });
#else
    const rlimit no_core = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
#endif
    const auto silence = [](ggml_log_level, const char *, void *) {};
    llama_log_set(silence, nullptr);
    mtmd_log_set(silence, nullptr);
    ggml_set_abort_callback([](const char * message) { std::fputs(message, stderr); });
    for (int i = 2; i < argc && !ggml_backend_reg_by_name("CPU"); i++) {
        ggml_backend_load(argv[i]);
    }
    if (!ggml_backend_reg_by_name("CPU")) {
        refuse("no CPU backend loads");
    }
    llama_backend_init();
    report("started");
    try {
        const std::string kind = argv[1];
        if (kind == "model") {
            if (const llama_context * context = preflight_model()) {
                report_compute(context);
            }
        } else if (kind == "heads") {
            preflight_heads();
        } else if (kind == "projector") {
            preflight_projector();
        } else {
            preflight_adapter();
        }
    } catch (const std::exception &) {
        // The real load fails the same way, and reports it.
    }
    report("survived");
    std::_Exit(0);
}
