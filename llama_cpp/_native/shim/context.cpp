#include "classifier.h"
#include "devices.h"
#include "shim.h"
#include "span.h"

#include "llama-model.h"
#include "llama.h"

#include <cstring>

using shim::require;
using shim::Span;

namespace {

void fill(const llama_context * context, llama_batch_ext * batch, const llama_token * tokens, const Span * spans,
          int32_t n_spans) {
    llama_batch_ext_clear(batch);
    shim::SecondText second_text(context);
    for (const Span * span = spans; span < spans + n_spans; span++) {
        const int32_t n_first = second_text.start(tokens, span->n_tokens);
        for (int32_t i = 0; i < span->n_tokens; i++, tokens++) {
            const int32_t index = i < n_first
                                      ? llama_batch_ext_add_token(batch, span->sequence, *tokens)
                                      : llama_batch_ext_add_embd(batch, span->sequence, second_text.embedding(*tokens));
            require(index != -2, shim::invalid_token, "A token id is outside the vocabulary.");
            require(index >= 0, shim::failed, "The batch is larger than n_batch, or names an unknown sequence.");
            // Models with several position axes read one value for each.
            const llama_pos position = span->position + i;
            const llama_pos axes[] = {position, position, position, 0};
            llama_batch_ext_set_pos(batch, index, axes);
            if (i >= span->n_tokens - span->n_outputs) {
                llama_batch_ext_set_output_logits(batch, index, true);
            }
        }
    }
}

void copy_row(float * out, const float * row, size_t width) {
    require(row, shim::failed, "The model produced no output of this kind. Is it meant for this task?");
    std::memcpy(out, row, width * sizeof(float));
}

}  // namespace

SHIM_API int64_t shim_context_create(llama_context ** out, llama_model * model, const llama_context_params * given,
                                     const int32_t * flag) {
    return shim::guarded([&] {
        shim::Watch watch(flag);
        llama_context_params params = *given;
        if (!params.abort_callback) {
            // The CPU backend polls this on the thread that called it.
            params.abort_callback = [](void *) { return shim::Watch::fired(); };
        }
        const auto make = [&] { *out = llama_init_from_model(model, params); };
        // Backends that share each tensor point into one another, so none of them can be replaced.
        const bool splits_tensors = !model->devices.empty() && model->devices[0].is_meta;
        splits_tensors ? make() : shim::with_watched_devices(make);
        if (!*out) {
            shim::Watch::fail();
        }
    });
}

SHIM_API int64_t shim_batch_create(llama_batch_ext ** out, llama_context * context) {
    return shim::guarded([&] { *out = llama_batch_ext_init(context); });
}

SHIM_API int64_t shim_decode(llama_context * context, llama_batch_ext * batch, const llama_token * tokens,
                             const Span * spans, int32_t n_spans, const int32_t * flag) {
    return shim::guarded([&] {
        uint32_t n_tokens = 0;
        for (int32_t i = 0; i < n_spans; i++) {
            n_tokens += spans[i].n_tokens;
        }
        require(llama_get_causal_attn(context) || n_tokens <= llama_n_ubatch(context), shim::invalid_argument,
                "This model reads its input in one pass, and the input is longer than n_ubatch. Raise n_ubatch.");
        fill(context, batch, tokens, spans, n_spans);
        shim::Watch watch(flag);
        const shim::ExpectedFailure when_full;
        int32_t result = 0;
        shim::compute(context, [&] { result = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch); });
        require(result != 1, shim::no_room, "The context is full.");
        if (result != 0) {
            shim::Watch::fail();
        }
    });
}

SHIM_API int64_t shim_copy_logits(llama_context * context, int32_t first, int32_t count, int64_t width, float * out) {
    return shim::guarded([&] {
        for (int32_t i = 0; i < count; i++) {
            copy_row(out + i * width, llama_get_logits_ith(context, first + i), width);
        }
    });
}

// Rows are those of the batch's tokens or, if `pooled`, of its sequences.
SHIM_API int64_t shim_copy_embeddings(llama_context * context, bool pooled, int32_t count, int64_t width, float * out) {
    return shim::guarded([&] {
        for (int32_t i = 0; i < count; i++) {
            copy_row(out + i * width, (pooled ? llama_get_embeddings_seq : llama_get_embeddings_ith)(context, i), width);
        }
    });
}

SHIM_API int64_t shim_use_adapters(llama_context * context, llama_adapter_lora ** adapters, int64_t count,
                                   float * scales) {
    return shim::guarded([&] {
        if (llama_set_adapters_lora(context, adapters, count, scales) != 0) {
            shim::Watch::fail();
        }
    });
}
