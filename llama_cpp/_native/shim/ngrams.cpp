// llama.cpp's n-gram drafters. Each serves one request: the maps abort or read out of bounds once their text shrinks.
#include "shim.h"

#include "speculative.h"

#include <algorithm>

namespace {

// Mirrors NgramSettings in ngrams.py.
struct Settings {
    int32_t size_n, size_m, min_hits, mod_n_match, mod_n_min, mod_n_max;
};

class Ngrams {
  public:
    Ngrams(const char * kind, const Settings & s) {
        common_params_speculative params;
        params.types = common_speculative_types_from_names({kind});
        params.ngram_simple = {uint16_t(s.size_n), uint16_t(s.size_m), uint16_t(s.min_hits)};
        params.ngram_map_k = params.ngram_map_k4v = params.ngram_simple;
        params.ngram_mod.n_match = s.mod_n_match;
        params.ngram_mod.n_min = s.mod_n_min;
        params.ngram_mod.n_max = s.mod_n_max;
        speculative.reset(common_speculative_init(params, 1));
        shim::require(bool(speculative), shim::invalid_argument, "llama.cpp has no such n-gram drafter.");
    }

    // llama.cpp takes the last token apart from the text before it.
    void observe(const llama_token * tokens, int64_t count) {
        if (count == 0) return;
        const bool is_prompt = last == LLAMA_TOKEN_NULL;
        if (!is_prompt) text.push_back(last);
        text.insert(text.end(), tokens, tokens + count - 1);
        last = tokens[count - 1];
        if (is_prompt) common_speculative_begin(speculative.get(), 0, text);
    }

    int64_t draft(llama_token * out, int32_t limit) {
        drafted.clear();
        auto & request = common_speculative_get_draft_params(speculative.get(), 0);
        request.drafting = last != LLAMA_TOKEN_NULL;
        request.pos0 = llama_pos(text.size());
        request.id_last = last;
        request.prompt = &text;
        request.result = &drafted;
        common_speculative_draft(speculative.get());
        return std::copy_n(drafted.begin(), std::min(drafted.size(), size_t(limit)), out) - out;
    }

    // The maps never draft further than was last accepted, so a draft that was only cut short counts as whole.
    void accept(int32_t count, bool all_checked_were_right) {
        if (drafted.empty()) return;
        common_speculative_accept(speculative.get(), 0, uint16_t(all_checked_were_right ? drafted.size() : count));
    }

  private:
    common_speculative_ptr speculative;
    llama_tokens text, drafted;
    llama_token last = LLAMA_TOKEN_NULL;
};

}  // namespace

SHIM_API int64_t shim_ngrams_new(Ngrams ** out, const char * kind, const Settings * settings) {
    return shim::guarded([&] { *out = new Ngrams(kind, *settings); });
}

SHIM_API int64_t shim_ngrams_free(Ngrams * ngrams) {
    return shim::guarded([&] { delete ngrams; });
}

SHIM_API int64_t shim_ngrams_observe(Ngrams * ngrams, const llama_token * tokens, int64_t count) {
    return shim::guarded([&] { ngrams->observe(tokens, count); });
}

SHIM_API int64_t shim_ngrams_draft(Ngrams * ngrams, llama_token * out, int32_t limit) {
    return shim::guarded([&] { return ngrams->draft(out, limit); });
}

SHIM_API int64_t shim_ngrams_accept(Ngrams * ngrams, int32_t count, bool all_checked_were_right) {
    return shim::guarded([&] { ngrams->accept(count, all_checked_were_right); });
}
