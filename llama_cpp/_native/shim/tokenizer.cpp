// llama.cpp's tokenizer cannot be interrupted, and takes time in the square of the count of special tokens, and of
// the characters that a SentencePiece vocabulary spells as bytes. So a long text goes to it in pieces. This file
// only chooses cuts that change no token; tests/native/test_tokenizer.py holds it to that.
#include "tokenizer.h"

#include "shim.h"
#include "stack.h"

#include <algorithm>
#include <cctype>
#include <optional>

using std::string_view;
using Tokens = std::vector<llama_token>;

namespace {

constexpr size_t piece_bytes = 16 << 10, piece_fragments = 128;
// Finding cuts in plain text starts with a pass over the vocabulary, which a shorter text does not repay.
constexpr size_t longest_uncut = 64 << 10;

void stop_if_asked() {
    shim::require(!shim::Watch::fired(), shim::interrupted, "interrupted");
}

std::string metadata(const llama_model * model, const char * key) {
    char value[64] = "";
    llama_model_meta_val_str(model, key, value, sizeof value);
    return value;
}

size_t utf8_length(unsigned char lead) {
    return lead < 0xC0 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
}

struct Character {
    uint32_t code;
    size_t size;
};

// The first character of `text`. A malformed byte counts as U+FFFD, as in llama.cpp.
Character first_character(string_view text) {
    const unsigned char lead = text[0];
    const size_t size = utf8_length(lead);
    if (size == 1 || size > text.size() || lead >= 0xF8) {
        return {lead < 0x80 ? lead : 0xFFFDu, 1};
    }
    uint32_t code = lead & (0x7F >> size);
    for (const unsigned char byte : text.substr(1, size - 1)) {
        if ((byte & 0xC0) != 0x80) {
            return {0xFFFD, 1};
        }
        code = code << 6 | (byte & 0x3F);
    }
    return {code, size};
}

bool is_ascii_digit(uint32_t c) {
    return c >= '0' && c <= '9';
}

bool is_ascii_alphanumeric(uint32_t c) {
    return is_ascii_digit(c) || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

bool is_ideograph(uint32_t c) {
    return c >= 0x4E00 && c <= 0x9FFF;
}

bool is_blank(uint32_t c) {
    return c == ' ' || c == '\t' || c == '\v' || c == '\f' || c == 0x85 || c == 0xA0 || c == 0x1680 ||
           (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 || c == 0x202F || c == 0x205F || c == 0x3000;
}

bool may_be_number(uint32_t c) {
    return is_ascii_digit(c) || (c >= 0x80 && !is_ideograph(c));
}

// These pre-tokenizers scan to the end of a run from each of its characters, and no cut inside a run is safe.
// A run of the longest length takes about half a second.
const struct {
    string_view pre_tokenizer;
    bool (*belongs)(uint32_t);
    const char * name;
    size_t longest;
} costly_runs[] = {
    {"deepseek-llm", is_blank, "spaces", 4096},
    {"jais-2", is_blank, "spaces", 65536},
    {"superbpe", is_ascii_digit, "digits", 4096},
    {"tekken-num3", may_be_number, "digits or symbols", 16384},
};

void refuse_costly_runs(const llama_model * model, string_view text) {
    if (text.size() <= 4096) {
        return;
    }
    const std::string pre_tokenizer = metadata(model, "tokenizer.ggml.pre");
    for (const auto & costly : costly_runs) {
        for (size_t at = 0, run = 0; costly.pre_tokenizer == pre_tokenizer && at < text.size();) {
            const Character character = first_character(text.substr(at));
            at += character.size;
            run = costly.belongs(character.code) ? run + 1 : 0;
            if (run > costly.longest) {
                throw shim::Failure(shim::invalid_argument,
                                    "The text has more than " + std::to_string(costly.longest) + " " + costly.name +
                                        " in a row, which this model's tokenizer takes too long over. Shorten the run.");
            }
        }
    }
}

struct Fragment {
    string_view text;
    bool is_special;
};

// In the order in which llama.cpp looks for them. Among equal lengths that is whatever std::sort makes of all of them.
Tokens special_tokens(const llama_vocab * vocab, bool parse_special) {
    constexpr int control = LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN;
    std::vector<std::pair<llama_token, size_t>> sized;
    for (llama_token token = 0, count = llama_vocab_n_tokens(vocab); token < count; token++) {
        if (llama_vocab_get_attr(vocab, token) & (control | LLAMA_TOKEN_ATTR_USER_DEFINED)) {
            sized.emplace_back(token, string_view(llama_vocab_get_text(vocab, token)).size());
        }
    }
    std::sort(sized.begin(), sized.end(), [](const auto & a, const auto & b) { return a.second > b.second; });
    Tokens tokens;
    for (const auto & [token, size] : sized) {
        if (size && (parse_special || !(llama_vocab_get_attr(vocab, token) & control))) {
            tokens.push_back(token);
        }
    }
    return tokens;
}

// The special tokens that llama.cpp will find, and the text between them less the white space that they swallow.
std::vector<Fragment> fragments_of(const llama_vocab * vocab, string_view text, bool parse_special) {
    std::vector<Fragment> fragments{{text, false}}, finer;
    for (const llama_token token : special_tokens(vocab, parse_special)) {
        stop_if_asked();
        const string_view spelling = llama_vocab_get_text(vocab, token);
        if (text.find(spelling) == text.npos) {
            continue;
        }
        const int attributes = llama_vocab_get_attr(vocab, token);
        finer.clear();
        for (auto [rest, is_special] : fragments) {
            for (size_t at; !is_special && (at = rest.find(spelling)) != rest.npos;) {
                string_view before = rest.substr(0, at);
                while (attributes & LLAMA_TOKEN_ATTR_LSTRIP && !before.empty() && std::isspace(uint8_t(before.back()))) {
                    before.remove_suffix(1);
                }
                if (!before.empty()) {
                    finer.push_back({before, false});
                }
                finer.push_back({rest.substr(at, spelling.size()), true});
                rest.remove_prefix(at + spelling.size());
                while (attributes & LLAMA_TOKEN_ATTR_RSTRIP && !rest.empty() && std::isspace(uint8_t(rest.front()))) {
                    rest.remove_prefix(1);
                }
            }
            if (!rest.empty()) {
                finer.push_back({rest, is_special});
            }
        }
        fragments.swap(finer);
    }
    return fragments;
}

// Finds places in plain text that no token can span, and where the pre-tokenizer starts afresh.
class PlainCuts {
  public:
    explicit PlainCuts(const llama_model * model)
        : vocab(llama_model_get_vocab(model)), type(llama_vocab_type(vocab)), joined(1 << hash_bits) {
        // The other tokenizers are linear, and carry state from word to word.
        possible = type == LLAMA_VOCAB_TYPE_SPM || type == LLAMA_VOCAB_TYPE_WPM || type == LLAMA_VOCAB_TYPE_UGM ||
                   (type == LLAMA_VOCAB_TYPE_BPE && metadata(model, "tokenizer.ggml.model") != "hybriddna");
        std::string piece(256, '\0');
        for (llama_token token = 0; possible && token < llama_vocab_n_tokens(vocab); token++) {
            if (type == LLAMA_VOCAB_TYPE_SPM) {
                note_pairs(llama_vocab_get_text(vocab, token));
                continue;
            }
            int32_t size;
            while ((size = llama_token_to_piece(vocab, token, piece.data(), piece.size(), 0, false)) < 0) {
                piece.resize(-size);
            }
            // A special token has been taken out before plain text is tokenized.
            if (!(llama_vocab_get_attr(vocab, token) & LLAMA_TOKEN_ATTR_USER_DEFINED)) {
                note_pairs(string_view(piece).substr(0, size));
            }
        }
    }

    // The character before the first cut that lies a piece's length into `text`, or nothing if there is none.
    string_view next(string_view text) const {
        string_view left;
        for (size_t at = 0; possible && at < text.size(); at += left.size()) {
            const string_view right = symbol(text.substr(at));
            if (at >= piece_bytes && can_cut(left, right)) {
                return left;
            }
            left = right;
        }
        return {};
    }

  private:
    static constexpr int hash_bits = 23;
    static constexpr string_view escaped_space = "\xE2\x96\x81";

    const llama_vocab * vocab;
    enum llama_vocab_type type;
    bool possible;
    // By hash, the neighbours that some token holds. A collision only forbids a cut.
    std::vector<bool> joined;

    static size_t slot(string_view left, string_view right) {
        uint64_t hash = 0;
        for (const string_view side : {left, right}) {
            for (const unsigned char byte : side == " " ? escaped_space : side) {
                hash = (hash + byte + 1) * 0x9E3779B97F4A7C15;
            }
        }
        return hash >> (64 - hash_bits);
    }

    string_view symbol(string_view text) const {
        if (type != LLAMA_VOCAB_TYPE_SPM) {
            return text.substr(0, first_character(text).size);
        }
        // SentencePiece trusts a lead byte, and by then each space has become three bytes.
        size_t size = 1;
        for (int missing = utf8_length(text[0]) - 1; missing > 0 && size < text.size(); size++) {
            missing -= text[size] == ' ' ? escaped_space.size() : 1;
        }
        return text.substr(0, size);
    }

    // SentencePiece joins characters. The tokens of the others may hold parts of characters.
    void note_pairs(string_view token) {
        string_view left;
        for (size_t at = 0; at < token.size(); at += left.size()) {
            const string_view right = type == LLAMA_VOCAB_TYPE_SPM ? symbol(token.substr(at)) : token.substr(at, 1);
            if (at) {
                joined[slot(left, right)] = true;
            }
            left = right;
        }
    }

    bool can_cut(string_view left, string_view right) const {
        if (type == LLAMA_VOCAB_TYPE_SPM) {
            return !joined[slot(left, right)];
        }
        const uint32_t last = first_character(left).code;
        const bool is_ascii = left.size() == 1 && last < 0x80;
        bool ends_word = is_ascii && is_ascii_alphanumeric(last) && right == " ";
        // Unigram normalises the text first, so what other characters become is unknown.
        if (type != LLAMA_VOCAB_TYPE_UGM) {
            const bool is_letter = is_ascii ? is_ascii_alphanumeric(last) : left.size() == 3 && is_ideograph(last);
            const bool is_visible = is_ascii ? last > ' ' && last < 0x7F : left.size() == 2 && last >= 0xC0;
            const bool is_stop = right == "\xEF\xBC\x8C" || right == "\xE3\x80\x82" ||  // Chinese comma and full stop
                                 string_view(" \n,.;/\"").find(right) != right.npos;
            ends_word = (is_letter && is_stop) || (is_visible && right == " ");
        }
        return ends_word && !joined[slot(left.substr(left.size() - 1), right.substr(0, 1))];
    }
};

struct Piece {
    string_view text;
    // The bytes at its start that end the piece before. They keep llama.cpp from taking the rest for the start of a
    // text, which may get a space put before it. Their tokens are dropped.
    size_t overlap;
};

std::vector<Piece> pieces_of(const llama_model * model, string_view text, bool parse_special, bool cut_plain_text) {
    refuse_costly_runs(model, text);
    if (text.size() <= piece_bytes) {
        return {{text, 0}};
    }
    std::vector<Piece> pieces;
    std::optional<PlainCuts> cuts;
    const char *start = text.data(), *end = start;
    size_t overlap = 0, count = 0;
    const auto cut = [&](const char * next_start, size_t next_overlap) {
        pieces.push_back({{start, size_t(end - start)}, overlap});
        start = next_start, overlap = next_overlap, count = 0;
    };
    for (auto [rest, is_special] : fragments_of(llama_model_get_vocab(model), text, parse_special)) {
        // Before a special token and not after it: plain text is tokenized differently at the very start.
        if (is_special && (count >= piece_fragments || size_t(end - start) >= piece_bytes)) {
            cut(rest.data(), 0);
        }
        if (cut_plain_text && !is_special && rest.size() > piece_bytes && text.size() > longest_uncut) {
            if (!cuts) {
                cuts.emplace(model);
            }
            for (string_view last; !(last = cuts->next(rest)).empty(); stop_if_asked()) {
                end = last.data() + last.size();
                cut(last.data(), last.size());
                rest.remove_prefix(end - rest.data());
            }
        }
        end = rest.data() + rest.size();
        count++;
    }
    cut(nullptr, 0);
    return pieces;
}

Tokens tokenize_at_once(const llama_vocab * vocab, string_view text, bool add_special, bool parse_special) {
    const bool uses_regex = llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_BPE;
    Tokens tokens;
    int32_t count = -int32_t(text.size() + 8);
    shim::with_stack_for(uses_regex ? shim::longest_stretch(text) : 0, [&] {
        while (count < 0) {
            tokens.resize(-int64_t(count));
            count = llama_tokenize(vocab, text.data(), text.size(), tokens.data(), tokens.size(), add_special,
                                   parse_special);
        }
    });
    tokens.resize(count);
    return tokens;
}

}  // namespace

Tokens shim::tokenize(const llama_model * model, string_view text, bool add_special, bool parse_special) {
    const llama_vocab * vocab = llama_model_get_vocab(model);
    const std::vector<Piece> pieces = pieces_of(model, text, parse_special, true);
    Tokens tokens = tokenize_at_once(vocab, pieces[0].text, add_special, parse_special);
    // The end token that the first piece was given belongs after the last one.
    Tokens ending;
    if (add_special && pieces.size() > 1) {
        ending = tokenize_at_once(vocab, "", true, false);
        if (!ending.empty() && (llama_vocab_get_add_bos(vocab) || llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_WPM)) {
            ending.erase(ending.begin());
        }
        tokens.resize(tokens.size() - ending.size());
    }
    for (size_t i = 1; i < pieces.size(); i++) {
        stop_if_asked();
        const auto & [piece, overlap] = pieces[i];
        const Tokens more = tokenize_at_once(vocab, piece, false, parse_special);
        const size_t repeated = tokenize_at_once(vocab, piece.substr(0, overlap), false, parse_special).size();
        tokens.insert(tokens.end(), more.begin() + std::min(repeated, more.size()), more.end());
    }
    tokens.insert(tokens.end(), ending.begin(), ending.end());
    return tokens;
}

std::vector<string_view> shim::split_at_special_tokens(const llama_model * model, string_view text,
                                                       bool parse_special) {
    std::vector<string_view> parts;
    for (const Piece & piece : pieces_of(model, text, parse_special, false)) {
        parts.push_back(piece.text);
    }
    return parts;
}
