// Copies one hidden state out of a graph while it is computed. llama.cpp's own call for that aborts on most
// architectures, whereas nearly all give these tensors the same names.
#include "shim.h"

#include "llama-model.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

struct Tap {
    const llama_model * model;
    int32_t index;  // 0 is what enters the first layer, i what leaves the i-th, and the last has the final norm too
    float * rows = nullptr;
    int32_t n_rows = 0;
    bool found = false;
};

namespace {

bool is_named(const ggml_tensor * node, std::initializer_list<std::string_view> names) {
    return std::find(names.begin(), names.end(), node->name) != names.end();
}

bool ends_norm(const ggml_tensor * node, const ggml_tensor * weight, const ggml_tensor * bias) {
    return weight && node->src[1] == (bias ? bias : weight);
}

bool is_last(const Tap & tap) {
    return tap.index == llama_model_n_layer(tap.model);
}

bool is_wanted(const Tap & tap, const ggml_tensor * node) {
    const llama_model & model = *tap.model;
    if (is_last(tap)) {
        // Without pooling, "result_embd_pooled" is only a new name for one of the others.
        return !tap.found && is_named(node, {"result_norm", "result_embd", "result_embd_pooled"});
    }
    if (tap.index == 0) {
        // Embeddings may be scaled, given positions and normed. The latest of these overwrites the others.
        return ends_norm(node, model.tok_norm, model.tok_norm_b) ||
               is_named(node, {"embd", "inp_embd", "model.input_embed", "model.embed_tokens", "embedding_output", "inpL",
                               "inp_scaled", "inp_embd_scaled", "inp_norm", "embd_norm", "emb_norm"});
    }
    // BERT's layers end in a norm, which has no name.
    const llama_layer & layer = model.layers[tap.index - 1];
    return node->name == "l_out-" + std::to_string(tap.index - 1) ||
           (!model.hparams.causal_attn && ends_norm(node, layer.layer_out_norm, layer.layer_out_norm_b));
}

bool observe(ggml_tensor * node, bool asking_whether_to_pause, void * data) {
    Tap & tap = *static_cast<Tap *>(data);
    const int64_t width = llama_model_n_embd(tap.model);
    if (asking_whether_to_pause) {
        return node->type == GGML_TYPE_F32 && node->nb[0] == sizeof(float) && node->ne[0] == width &&
               node->ne[1] == tap.n_rows && ggml_nrows(node) == tap.n_rows && is_wanted(tap, node);
    }
    // A view may leave gaps between its rows.
    const int64_t at_once = ggml_is_contiguous(node) ? tap.n_rows : 1;
    for (int64_t row = 0; row < tap.n_rows; row += at_once) {
        ggml_backend_tensor_get(node, tap.rows + row * width, row * node->nb[1], at_once * width * sizeof(float));
    }
    tap.found = true;
    return !is_last(tap);  // only the logits are left
}

}  // namespace

// A context that is made with `params` then fills the tap, which has to outlive it.
SHIM_API int64_t shim_tap_new(Tap ** out, const llama_model * model, int32_t index, llama_context_params * params) {
    return shim::guarded([&] {
        shim::require(index >= 0 && index <= llama_model_n_layer(model), shim::invalid_argument, "There is no such layer.");
        params->cb_eval = observe;
        params->cb_eval_user_data = *out = new Tap{model, index};
    });
}

SHIM_API int64_t shim_tap_free(Tap * tap) {
    delete tap;
    return 0;
}

// For the next batch, which has `n_rows` tokens.
SHIM_API int64_t shim_tap_aim(Tap * tap, float * rows, int32_t n_rows) {
    *tap = {tap->model, tap->index, rows, n_rows};
    return 0;
}

SHIM_API int64_t shim_tap_found(const Tap * tap) {
    return tap->found;
}
