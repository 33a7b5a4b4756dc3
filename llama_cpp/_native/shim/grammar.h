// GBNF, parsed into flat tables.
//
// llama.cpp's own parser prints its errors, drops upper bounds above 2000 and misses some left recursion,
// and nothing bounds the work of its matcher. The syntax here is the same, with guards added. A line that begins
// with `#::` is a rule here and a comment there, so one text can serve both.
#pragma once

#include "guards.h"
#include "llama.h"

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace gbnf {

// Code points or token ids, as sorted, disjoint, inclusive ranges.
struct Set {
    std::vector<std::pair<uint32_t, uint32_t>> ranges;

    void normalise();
    void invert();
    bool overlaps(uint32_t low, uint32_t high) const;
};

// One item of a sequence. Repetitions are counted while matching, so a bound costs nothing.
struct Element {
    enum Kind : uint8_t { END, RULE, CHARS, TOKENS, GUARD };

    Kind kind = END;
    uint32_t index = 0;  // into Grammar::rules, sets or guards
    uint32_t min = 1;
    uint32_t max = 1;
};

struct Grammar {
    std::vector<Element> elements;             // sequences, each closed by END
    std::vector<std::vector<uint32_t>> rules;  // for each rule, where its alternatives start
    std::vector<Set> sets;
    std::vector<Guard> guards;
    Set named_tokens;  // these match by id only, never by their text
    uint32_t root = 0;
};

Grammar parse(std::string_view text, const std::string & root, const llama_vocab * vocab, size_t max_depth);

// Reads UTF-8 byte by byte, and refuses overlong forms and surrogates.
struct Utf8 {
    uint32_t value = 0;
    uint8_t missing = 0;
    uint8_t low = 0x80;  // the range of the next continuation byte
    uint8_t high = 0xBF;

    bool push(uint8_t byte) {
        if (missing) {
            if (byte < low || byte > high) return false;
            *this = {value << 6 | (byte & 0x3Fu), uint8_t(missing - 1)};
        } else if (byte < 0x80) {
            value = byte;
        } else {
            if (byte < 0xC2 || byte > 0xF4) return false;
            missing = byte < 0xE0 ? 1 : byte < 0xF0 ? 2 : 3;
            value = byte & (0x3Fu >> missing);
            low = byte == 0xE0 ? 0xA0 : byte == 0xF0 ? 0x90 : 0x80;
            high = byte == 0xED ? 0x9F : byte == 0xF4 ? 0x8F : 0xBF;
        }
        return true;
    }

    // The code points that an unfinished character can still become.
    std::pair<uint32_t, uint32_t> completions() const {
        const int shift = 6 * (missing - 1);
        return {(value << 6 | (low & 0x3Fu)) << shift, (((value << 6 | (high & 0x3Fu)) + 1) << shift) - 1};
    }
};

}  // namespace gbnf
