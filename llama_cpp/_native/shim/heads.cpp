// llama.cpp's drafters that read the target's hidden states: prediction heads (MTP) and EAGLE-3.
//
// They keep a memory of their own, which follows the target's batches. Where it cannot, as over a picture or a loaded
// state, it starts again from there. That makes drafts worse for a while, and never changes the output.
#include "devices.h"
#include "shim.h"
#include "span.h"

#include "llama-model.h"
#include "speculative.h"

#include <algorithm>

using shim::require;

namespace {

// Mirrors HeadSettings in heads.py.
struct Settings {
    int32_t n_max, n_min;
    float p_min;
    bool is_eagle, backend_sampling;
};

// llama.cpp aborts on each of these while it decodes.
void check_eagle(const llama_model * target, const llama_model * draft) {
    const int32_t width = llama_model_n_embd(target), n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(target));
    require(draft->arch == LLM_ARCH_EAGLE3, shim::invalid_argument, "it is no EAGLE-3 model");
    require(draft->hparams.n_embd_inp_enc_impl == 3 * uint32_t(width) && llama_model_n_embd_out(target) >= width,
            shim::invalid_argument, "it was trained for a model of another width");
    for (uint32_t i = 0; i < llama_model_target_layer_ids_n(draft); i++) {
        const int32_t layer = llama_model_target_layer_ids(draft)[i];
        require(layer >= 0 && layer <= llama_model_n_layer(target), shim::invalid_argument,
                "it reads a layer that the model does not have");
    }
    require(!draft->tok_embd || draft->tok_embd->ne[1] >= n_vocab, shim::invalid_argument,
            "it has embeddings for too few tokens");
    if (draft->d2t) {
        std::vector<int64_t> tokens(size_t(ggml_nelements(draft->d2t)));
        require(draft->d2t->type == GGML_TYPE_I64, shim::invalid_argument, "its table of tokens has the wrong type");
        ggml_backend_tensor_get(draft->d2t, tokens.data(), 0, ggml_nbytes(draft->d2t));
        require(std::all_of(tokens.begin(), tokens.end(), [&](int64_t id) { return id >= 0 && id < n_vocab; }),
                shim::invalid_argument, "its table of tokens points outside the vocabulary");
    }
}

void check_pair(const llama_model * target, const llama_model * draft, bool is_eagle) {
    require(llama_vocab_n_tokens(llama_model_get_vocab(target)) == llama_vocab_n_tokens(llama_model_get_vocab(draft)),
            shim::invalid_argument, "it has another vocabulary");
    if (is_eagle) {
        check_eagle(target, draft);
    } else {
        require(llama_model_n_embd_out(draft) == llama_model_n_embd_out(target), shim::invalid_argument,
                "it was trained for a model of another width");
    }
}

class Heads {
  public:
    Heads(llama_context * target, llama_context * context, const Settings & s)
        : context(context), is_eagle(s.is_eagle), tracks(llama_n_seq_max(context)) {
        check_pair(llama_get_model(target), llama_get_model(context), is_eagle);
        // Gemma 4's heads read the target's memory, and have none to keep in step.
        memory = !is_eagle && llama_get_ctx_other(context) == target ? nullptr : llama_get_memory(context);
        const llama_rope_type rope = llama_model_rope_type(llama_get_model(context));
        allows_gaps = rope == LLAMA_ROPE_TYPE_MROPE || rope == LLAMA_ROPE_TYPE_IMROPE;

        common_params_speculative params;
        params.types = {is_eagle ? COMMON_SPECULATIVE_TYPE_DRAFT_EAGLE3 : COMMON_SPECULATIVE_TYPE_DRAFT_MTP};
        params.draft.n_max = s.n_max;
        params.draft.n_min = s.n_min;
        params.draft.p_min = s.p_min;
        params.draft.backend_sampling = s.backend_sampling;
        params.draft.ctx_tgt = target;
        params.draft.ctx_dft = context;
        speculative.reset(common_speculative_init(params, uint32_t(tracks.size())));
    }

    // Call it right after the target has evaluated this batch.
    void observe(const llama_token * tokens, const shim::Span * spans, int32_t n_spans) {
        batch.clear();
        for (const shim::Span * span = spans; span < spans + n_spans; span++) {
            move_to(span->sequence, span->position);
            for (int32_t i = 0; i < span->n_tokens; i++) {
                batch.add(*tokens++, span->position + i, span->sequence, i >= span->n_tokens - span->n_outputs);
            }
        }
        const bool observed = attempt([&] { return common_speculative_process(speculative.get(), batch); });
        for (const shim::Span * span = spans; span < spans + n_spans; span++) {
            tracks[size_t(span->sequence)].start = span->position;
            tracks[size_t(span->sequence)].end = span->position + span->n_tokens;
            if (!observed) forget(span->sequence);
        }
    }

    // `last` is the token at `position`, which the target has picked and not yet evaluated.
    int64_t draft(llama_seq_id sequence, llama_pos position, llama_token last, llama_token * out, int32_t limit) {
        if (!move_to(sequence, position)) return 0;
        drafted.clear();
        auto & request = common_speculative_get_draft_params(speculative.get(), sequence);
        request.drafting = true;
        request.pos0 = position;
        request.id_last = last;
        request.prompt = &no_text;
        request.result = &drafted;
        const bool made = attempt([&] { return common_speculative_draft(speculative.get()), true; });
        request.drafting = false;
        if (!made) return 0;
        track(sequence).has_drafted |= !drafted.empty();
        // EAGLE has also written the cell before `position`, which `observe` then writes again.
        if (memory) llama_memory_seq_rm(memory, sequence, position - is_eagle, -1);
        return std::copy_n(drafted.begin(), std::min(drafted.size(), size_t(limit)), out) - out;
    }

    void forget(llama_seq_id sequence) {
        track(sequence).start = track(sequence).end = -1;
        if (memory) llama_memory_seq_rm(memory, sequence, 0, -1);
    }

  private:
    // The positions of a sequence's last batch, whose hidden states llama.cpp still has. It goes on from `end`.
    struct Track {
        llama_pos start = -1, end = -1;
        bool has_drafted = false;  // llama.cpp aborts on an accept before the first draft
    };

    llama_context * context;
    llama_memory_t memory;
    bool is_eagle, allows_gaps;
    std::vector<Track> tracks;
    common_speculative_ptr speculative;
    common_batch batch;
    llama_tokens drafted;
    const llama_tokens no_text;

    Track & track(llama_seq_id sequence) {
        require(sequence >= 0 && size_t(sequence) < tracks.size(), shim::invalid_argument,
                "The context has no such sequence.");
        return tracks[size_t(sequence)];
    }

    // Drops all from `position` on. Returns whether the hidden state just before it is at hand.
    bool move_to(llama_seq_id sequence, llama_pos position) {
        Track & t = track(sequence);
        if (t.has_drafted && t.start < position && position < t.end && position - t.start <= UINT16_MAX) {
            common_speculative_accept(speculative.get(), sequence, uint16_t(position - t.start - 1));
            t.end = position;
        }
        const bool follows = t.end == position;
        if (memory) {
            // EAGLE pairs each token with the state before it, so it writes a cell only once the next token is known.
            const llama_pos next = position - (is_eagle && follows);
            const bool cut = llama_memory_seq_rm(memory, sequence, next, -1);
            if (!cut || (!allows_gaps && llama_memory_seq_pos_max(memory, sequence) + 1 != next)) {
                llama_memory_seq_rm(memory, sequence, 0, -1);
            }
        }
        return follows;
    }

    // A drafter that fails only makes no draft.
    template <class Work> bool attempt(Work && work) {
        const shim::ExpectedFailure when_full_or_stopped;
        try {
            bool done = false;
            shim::compute([&] { done = work(); });
            if (shim::logged_errors().find("alloc") == std::string::npos) return done;
        } catch (const std::exception &) {
            // llama.cpp throws when it cannot reserve its buffers, and so does a GPU that fails.
        }
        if (memory) llama_memory_clear(memory, true);
        // Each change of this setting makes the next decode reserve its buffers anew.
        llama_set_embeddings(context, true);
        llama_set_embeddings(context, false);
        return false;
    }
};

}  // namespace

SHIM_API int64_t shim_heads_new(Heads ** out, llama_context * target, llama_context * context,
                                const Settings * settings) {
    return shim::guarded([&] { *out = new Heads(target, context, *settings); });
}

SHIM_API int64_t shim_heads_free(Heads * heads) {
    return shim::guarded([&] { delete heads; });
}

SHIM_API int64_t shim_heads_observe(Heads * heads, const llama_token * tokens, const shim::Span * spans,
                                    int32_t n_spans, const int32_t * flag) {
    return shim::guarded([&] {
        shim::Watch watch(flag);
        heads->observe(tokens, spans, n_spans);
    });
}

SHIM_API int64_t shim_heads_draft(Heads * heads, llama_seq_id sequence, llama_pos position, llama_token last,
                                  llama_token * out, int32_t limit, const int32_t * flag) {
    return shim::guarded([&] {
        shim::Watch watch(flag);
        return heads->draft(sequence, position, last, out, limit);
    });
}

SHIM_API int64_t shim_heads_forget(Heads * heads, llama_seq_id sequence) {
    return shim::guarded([&] { heads->forget(sequence); });
}
