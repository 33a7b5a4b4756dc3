#include "classifier.h"
#include "shim.h"
#include "tokenizer.h"

#include "llama-adapter.h"
#include "llama-model.h"
#include "llama.h"

#include <algorithm>
#include <limits>

using shim::require;

namespace {

const llama_vocab * tokenizer_of(const llama_model * model) {
    const llama_vocab * vocab = llama_model_get_vocab(model);
    require(llama_vocab_type(vocab) != LLAMA_VOCAB_TYPE_NONE, shim::failed, "This model has no tokenizer.");
    return vocab;
}

// llama.cpp asserts that each token it is told to add exists.
void check_added_tokens(const llama_vocab * vocab) {
    const bool wordpiece = llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_WPM;
    const bool adds_first = wordpiece || llama_vocab_get_add_bos(vocab);
    const bool adds_last = wordpiece || llama_vocab_get_add_eos(vocab);
    const llama_token last = wordpiece ? llama_vocab_sep(vocab) : llama_vocab_eos(vocab);
    require(!(adds_first && llama_vocab_bos(vocab) < 0) && !(adds_last && last < 0), shim::failed,
            "The model asks for a BOS or EOS token that its vocabulary lacks. Pass add_bos=False.");
}

// llama.cpp compares only the first two dimensions with the model's, and aborts on the rest while it decodes.
void check_adapter(const llama_adapter_lora & adapter, const llama_model & model) {
    for (const auto & [name, weight] : model.tensors_by_name) {
        const auto pair = adapter.ab_map.find(name);
        if (pair == adapter.ab_map.end()) {
            continue;
        }
        for (const ggml_tensor * half : {pair->second.a, pair->second.b}) {
            const bool multiplies = half->type == GGML_TYPE_F32 || ggml_get_type_traits(half->type)->to_float;
            if (!multiplies || ggml_is_empty(half) || half->ne[2] != weight->ne[2] || half->ne[3] != weight->ne[3]) {
                throw shim::Failure(shim::failed, "Its tensor for " + name + " has the wrong type or shape.");
            }
        }
    }
}

}  // namespace

SHIM_API int64_t shim_model_load(llama_model ** out, const char * path, const llama_model_params * given,
                                 const int32_t * flag) {
    return shim::guarded([&] {
        shim::Watch watch(flag);
        llama_model_params params = *given;
        params.progress_callback_user_data = const_cast<llama_model_params *>(given);
        params.progress_callback = [](float progress, void * data) {
            const auto * user = static_cast<const llama_model_params *>(data);
            return !shim::Watch::fired() &&
                   (!user->progress_callback || user->progress_callback(progress, user->progress_callback_user_data));
        };
        if (!(*out = llama_model_load_from_file(path, params))) {
            shim::Watch::fail();
        }
        const llama_hparams & sizes = (*out)->hparams;
        require(params.vocab_only || (sizes.f_norm_eps >= 0 && sizes.f_norm_rms_eps >= 0), shim::failed,
                "Its norm epsilon is negative or NaN, which aborts the first computation");
        shim::complete_classifier(**out);
    });
}

// The rows of a learned position table, or 0 without one. A position beyond them aborts.
SHIM_API int64_t shim_model_learned_positions(const llama_model * model) {
    return model->pos_embd ? model->pos_embd->ne[1] : 0;
}

// Whether its cache reuses the cells that have left a window. `llama_model_n_swa` hides some, and counts encoders'.
SHIM_API int64_t shim_model_has_window(const llama_model * model) {
    return model->hparams.swa_type == LLAMA_SWA_TYPE_STANDARD || model->hparams.swa_type == LLAMA_SWA_TYPE_CHUNKED;
}

// Returns the count of tokens, which were stored only if it is at most `capacity`.
SHIM_API int64_t shim_tokenize(const llama_model * model, const char * text, int64_t size, llama_token * out,
                               int32_t capacity, bool add_special, bool parse_special, const int32_t * flag) {
    return shim::guarded([&]() -> int64_t {
        shim::Watch watch(flag);
        const llama_vocab * vocab = tokenizer_of(model);
        require(size < std::numeric_limits<int32_t>::max() / 4, shim::invalid_argument,
                "The text is too long to tokenize at once. Split it.");
        if (add_special) {
            check_added_tokens(vocab);
        }
        const auto tokens = shim::tokenize(model, {text, size_t(size)}, add_special, parse_special);
        std::copy_n(tokens.begin(), std::min<size_t>(tokens.size(), capacity), out);
        return tokens.size();
    });
}

SHIM_API int64_t shim_pieces(const llama_model * model, const llama_token * tokens, int64_t count, bool special) {
    return shim::guarded([&] {
        const llama_vocab * vocab = tokenizer_of(model);
        std::string text, piece(64, '\0');
        for (int64_t i = 0; i < count; i++) {
            require(tokens[i] >= 0 && tokens[i] < llama_vocab_n_tokens(vocab), shim::invalid_token,
                    "A token id is outside the vocabulary.");
            int32_t size;
            while ((size = llama_token_to_piece(vocab, tokens[i], piece.data(), piece.size(), 0, special)) < 0) {
                piece.resize(-size);
            }
            text.append(piece, 0, size);
        }
        return shim::return_text(std::move(text));
    });
}

SHIM_API int64_t shim_end_tokens(const llama_model * model) {
    return shim::guarded([&] {
        const llama_vocab * vocab = llama_model_get_vocab(model);
        std::string packed;
        for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
            if (llama_vocab_is_eog(vocab, token)) {
                packed.append(reinterpret_cast<const char *>(&token), sizeof token);
            }
        }
        return shim::return_text(std::move(packed));
    });
}

SHIM_API int64_t shim_lora_load(llama_adapter_lora ** out, llama_model * model, const char * path,
                                const int32_t * flag) {
    return shim::guarded([&] {
        shim::Watch watch(flag);
        if (!(*out = llama_adapter_lora_init(model, path))) {
            shim::Watch::fail();
        }
        check_adapter(**out, *model);
    });
}
