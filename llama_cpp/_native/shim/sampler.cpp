// Picks a token from a row of logits.
//
// llama.cpp's samplers do the arithmetic, but each is shown only the tokens that it can affect: the penalties see the
// recent ones, and the rest see those that can be among the top k. The grammar is asked about those alone.
#include "llama-cpp.h"
#include "matcher.h"
#include "shim.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>

namespace {

// Mirrors _Settings in sampler.py.
struct Settings {
    float temperature, top_p, min_p, typical_p, repeat_penalty, frequency_penalty, presence_penalty, mirostat_tau,
        mirostat_eta, top_n_sigma, dynatemp_range, dynatemp_exponent, xtc_probability, xtc_threshold, dry_multiplier,
        dry_base;
    int32_t top_k, penalty_last_n, mirostat_mode, min_keep, dry_allowed_length, dry_penalty_last_n;
    uint32_t seed;
    bool ignore_eos;
};

constexpr int32_t LONGEST_WINDOW = 1 << 20;  // llama.cpp allocates a whole window at once
constexpr int32_t HEAP_SELECTION = 128;      // up to this k, llama.cpp selects with a heap, as `gather` does
constexpr int32_t MIROSTAT_ESTIMATE = 100;
// Within these two, neither llama.cpp's bucket sort nor the division by the temperature overflows.
constexpr float HUGE_LOGIT = 1e8f;
constexpr float LOWEST_TEMPERATURE = 1e-30f;

// Without an early exit, so that the compiler vectorises it.
bool any_above(const float * values, int32_t count, float threshold) {
    int32_t above = 0;
    for (int32_t i = 0; i < count; i++) above += values[i] > threshold;
    return above;
}

class Sampler {
  public:
    Sampler(const llama_vocab * vocab, const Settings & s, const char ** breakers, size_t n_breakers)
        : vocab(vocab), n_vocab(llama_vocab_n_tokens(vocab)) {
        if (s.repeat_penalty != 1 || s.frequency_penalty != 0 || s.presence_penalty != 0) {
            window = std::clamp(s.penalty_last_n, 0, LONGEST_WINDOW);
            penalties.emplace_back(llama_sampler_init_penalties(n_vocab, window, s.repeat_penalty,
                                                                s.frequency_penalty, s.presence_penalty));
        }
        if (s.dry_multiplier != 0) {
            require_text();
            const int32_t last_n =
                s.dry_penalty_last_n < 0 ? LONGEST_WINDOW : std::min(s.dry_penalty_last_n, LONGEST_WINDOW);
            window = std::max(window, last_n);
            penalties.emplace_back(llama_sampler_init_dry(vocab, s.dry_multiplier, s.dry_base, s.dry_allowed_length,
                                                          last_n, breakers, n_breakers));
        }
        int32_t n_suppressed = 0;
        const llama_token * listed = llama_vocab_get_suppress_tokens(vocab, &n_suppressed);
        suppressed.assign(listed, listed + n_suppressed);
        for (llama_token token = 0; s.ignore_eos && token < n_vocab; token++) {
            if (llama_vocab_is_eog(vocab, token) && !std::count(suppressed.begin(), suppressed.end(), token)) {
                endings.push_back(token);
            }
        }

        if (s.temperature == 0) {
            keep = 1;
        } else if (s.temperature < 0) {
            choosers.emplace_back(llama_sampler_init_dist(s.seed));
        } else if (s.mirostat_mode == 1) {
            choosers.emplace_back(
                llama_sampler_init_mirostat(n_vocab, s.seed, s.mirostat_tau, s.mirostat_eta, MIROSTAT_ESTIMATE));
        } else if (s.mirostat_mode == 2) {
            choosers.emplace_back(llama_sampler_init_mirostat_v2(s.seed, s.mirostat_tau, s.mirostat_eta));
        } else {
            add_filters(s);
        }
        heap.reserve(size_t(keep));
    }

    void constrain(std::string_view text, const char * root, size_t max_depth, uint64_t budget) {
        require_text();
        matcher.emplace(gbnf::parse(text, root, vocab, max_depth), vocab, budget);
    }

    llama_token sample(const float * logits, bool constrained) {
        if (constrained) matcher->start_token();
        const float * row = adjusted(logits);
        gather(row, constrained);
        if (candidates.empty() && !endings.empty()) {
            // ignore_eos gives way when nothing else is left, as at the end of a grammar.
            for (const llama_token token : endings) scratch[size_t(token)] = logits[token];
            gather(row, constrained);
        }
        if (candidates.empty()) explain_dead_end(row);

        const llama_token token = choosers.empty() ? candidates.back().id : choose();
        if (constrained) matcher->accept(token);
        remember(token);
        return token;
    }

    bool force(llama_token token, bool constrained) {
        require_token(token);
        if (constrained) matcher->start_token();
        if (constrained && !matcher->accept(token)) return false;
        remember(token);
        return true;
    }

    bool feed_grammar(llama_token token, std::string_view text) {
        require_token(token);
        matcher->start_token();
        return matcher->accept(token, text);
    }

    gbnf::Matcher::Branch look_ahead(uint32_t state, std::string_view text) {
        return matcher ? matcher->look_ahead(state, text) : gbnf::Matcher::Branch{};
    }

  private:
    using Chain = std::vector<llama_sampler_ptr>;

    const llama_vocab * vocab;
    const int32_t n_vocab;
    Chain penalties;
    Chain cuts;
    Chain choosers;      // none for greedy sampling
    int32_t keep = 0;    // if not 0, only this many of the best tokens matter
    int32_t window = 0;  // how far back the penalties look
    std::vector<llama_token> recent;
    size_t oldest = 0;
    std::vector<llama_token> endings;
    std::vector<llama_token> suppressed;  // the model's file says that these are never to be said
    std::optional<gbnf::Matcher> matcher;

    std::vector<float> scratch;
    std::vector<float> heap;
    std::vector<llama_token_data> candidates;

    void add_filters(const Settings & s) {
        const auto min_keep = size_t(std::max(s.min_keep, 1));
        if (s.top_n_sigma <= 0 && s.top_k > 0 && s.top_k <= HEAP_SELECTION) keep = s.top_k;
        cuts.emplace_back(llama_sampler_init_top_n_sigma(s.top_n_sigma));
        cuts.emplace_back(llama_sampler_init_top_k(s.top_k));
        choosers.emplace_back(llama_sampler_init_typical(s.typical_p, min_keep));
        choosers.emplace_back(llama_sampler_init_top_p(s.top_p, min_keep));
        choosers.emplace_back(llama_sampler_init_min_p(s.min_p, min_keep));
        choosers.emplace_back(llama_sampler_init_xtc(s.xtc_probability, s.xtc_threshold, min_keep, s.seed));
        choosers.emplace_back(llama_sampler_init_temp_ext(std::max(s.temperature, LOWEST_TEMPERATURE),
                                                          s.dynatemp_range, s.dynatemp_exponent));
        choosers.emplace_back(llama_sampler_init_dist(s.seed));
    }

    void require_text() const {
        shim::require(llama_vocab_type(vocab) != LLAMA_VOCAB_TYPE_NONE, shim::invalid_argument,
                      "Grammars and DRY work on text, and this model has no tokenizer");
    }

    void require_token(llama_token token) const {
        shim::require(token >= 0 && token < n_vocab, shim::invalid_token, "A token id lies outside the vocabulary");
    }

    static void apply(const Chain & chain, llama_token_data_array & array) {
        for (const auto & step : chain) llama_sampler_apply(step.get(), &array);
    }

    const float * adjusted(const float * logits) {
        if (recent.empty() && endings.empty() && suppressed.empty()) return logits;
        scratch.assign(logits, logits + n_vocab);
        candidates.clear();
        for (const llama_token token : recent) candidates.push_back({token, logits[token], 0});
        llama_token_data_array array{candidates.data(), candidates.size(), -1, false};
        apply(penalties, array);
        for (const auto & candidate : candidates) scratch[size_t(candidate.id)] = candidate.logit;
        for (const llama_token token : endings) scratch[size_t(token)] = -INFINITY;
        for (const llama_token token : suppressed) scratch[size_t(token)] = -INFINITY;
        return scratch.data();
    }

    // Collects, in order, each allowed token that is among the best `keep` so far. Selecting from those gives what
    // selecting from the whole row gives, ties included. NaN and -inf beat nothing, so they are never collected.
    void gather(const float * row, bool constrained) {
        if (constrained && keep == 1) {
            gather(row, false);
            if (candidates.empty()) return;
            candidates.erase(candidates.begin(), candidates.end() - 1);
            if (matcher->allows(candidates[0].id)) return;
        }
        constexpr int32_t BLOCK = 64;
        candidates.clear();
        heap.assign(size_t(keep), -INFINITY);
        float threshold = -INFINITY;
        for (llama_token start = 0; start < n_vocab; start += BLOCK) {
            if (start + BLOCK <= n_vocab && !any_above(row + start, BLOCK, threshold)) continue;
            for (llama_token token = start; token < std::min(start + BLOCK, n_vocab); token++) {
                if (!(row[token] > threshold) || (constrained && !matcher->allows(token))) continue;
                candidates.push_back({token, row[token], 0});
                if (!keep) continue;
                std::pop_heap(heap.begin(), heap.end(), std::greater<>());
                heap.back() = row[token];
                std::push_heap(heap.begin(), heap.end(), std::greater<>());
                threshold = heap.front();
            }
        }
    }

    static size_t drop_below(llama_token_data * data, size_t size, float lowest) {
        return size_t(std::remove_if(data, data + size, [&](const auto & c) { return c.logit < lowest; }) - data);
    }

    llama_token choose() {
        llama_token_data_array array{candidates.data(), candidates.size(), -1, false};
        float best = -INFINITY;
        for (const auto & candidate : candidates) best = std::max(best, candidate.logit);
        if (std::fabs(best) >= HUGE_LOGIT) {
            array.size = drop_below(array.data, array.size, best);
            for (size_t i = 0; i < array.size; i++) array.data[i].logit = 0;
        }
        apply(cuts, array);
        // top-n-sigma leaves -inf behind, which would make the entropy of later steps NaN.
        array.size = drop_below(array.data, array.size, std::numeric_limits<float>::lowest());
        apply(choosers, array);
        shim::require(array.selected >= 0 && size_t(array.selected) < array.size, shim::failed,
                      "The sampling options left no token to choose");
        return array.data[array.selected].id;
    }

    void remember(llama_token token) {
        for (const auto & step : penalties) llama_sampler_accept(step.get(), token);
        if (recent.size() < size_t(window)) {
            recent.push_back(token);
        } else if (window) {
            recent[oldest++ % recent.size()] = token;
        }
    }

    [[noreturn]] void explain_dead_end(const float * row) {
        if (!any_above(row, n_vocab, -INFINITY)) {
            shim::require(std::none_of(row, row + n_vocab, [](float logit) { return std::isnan(logit); }), shim::failed,
                          "The logits are NaN. Check the logits processors, the model file and the KV cache types");
            throw shim::Failure(shim::invalid_argument,
                                "Every logit is -inf: logit_bias, a logits processor or the model's file has "
                                "banned every token");
        }
        for (llama_token token = 0; token < n_vocab; token++) {
            shim::require(!matcher->allows(token), shim::bad_grammar,
                          "Every token that the grammar allows here is banned by logit_bias, a logits processor or "
                          "the model's file");
        }
        throw shim::Failure(shim::bad_grammar, "The grammar allows no token of this model here, and cannot end");
    }
};

}  // namespace

SHIM_API int64_t shim_sampler_new(Sampler ** out, const llama_vocab * vocab, const Settings * settings,
                                  const char ** breakers, size_t n_breakers) {
    return shim::guarded([&] { *out = new Sampler(vocab, *settings, breakers, n_breakers); });
}

SHIM_API int64_t shim_sampler_free(Sampler * sampler) {
    return shim::guarded([&] { delete sampler; });
}

SHIM_API int64_t shim_sampler_constrain(Sampler * sampler, const char * text, size_t size, const char * root,
                                        size_t max_depth, uint64_t budget) {
    return shim::guarded([&] { sampler->constrain({text, size}, root, max_depth, budget); });
}

SHIM_API int64_t shim_sampler_sample(Sampler * sampler, const float * logits, bool constrained) {
    return shim::guarded([&] { return sampler->sample(logits, constrained); });
}

SHIM_API int64_t shim_sampler_force(Sampler * sampler, llama_token token, bool constrained) {
    return shim::guarded([&] { return sampler->force(token, constrained); });
}

// Updates `*state`. The text returned is the branch's forced text, a NUL, and its options.
SHIM_API int64_t shim_sampler_look_ahead(Sampler * sampler, uint32_t * state, const char * text, size_t size) {
    return shim::guarded([&] {
        const auto branch = sampler->look_ahead(*state, {text, size});
        *state = branch.state;
        return shim::return_text(branch.forced + '\0' + branch.options);
    });
}

SHIM_API int64_t shim_sampler_feed_grammar(Sampler * sampler, llama_token token, const char * text, size_t size) {
    return shim::guarded([&] { return sampler->feed_grammar(token, {text, size}); });
}
