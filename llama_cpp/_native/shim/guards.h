// What plain GBNF cannot say of JSON in little space: keys in any order and each once, counts, and unique items.
//
// A guard matches no text. It reads or changes the scope of its parse stack, and ends that stack if it does not hold.
//
//   {open SLOTS REQUIRED MIN MAX "text"...}  a new scope, until the sequence ends. The first REQUIRED slots must be
//                                            taken, the count must end from MIN to MAX, and the texts are used up
//   {free N}  {take N}                       slot N may be taken; take it, and count one
//   {more}                                   some slot may be taken
//   {step LEAST MOST}                        count one, after which from LEAST to MOST more can follow
//   {begin}  {end}                           the JSON scalar between them, after any comma, is new to the scope
//   {done}                                   the scope may end
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace gbnf {

constexpr uint32_t UNBOUNDED = UINT32_MAX;

void append_utf8(std::string & text, uint32_t code_point);

// One spelling for all those of a JSON scalar. That of an unfinished string is a prefix of what it can become.
std::string canonical(std::string_view json);

// A set whose copies share their nodes, so that each parse stack can have its own.
class Texts {
  public:
    void add(const std::string & text);
    bool has(const std::string & text) const;
    bool has_prefix(const std::string & prefix) const;
    uint64_t digest() const { return sum; }

  private:
    struct Node {
        std::string text;
        uint64_t rank;  // a hash, which keeps the tree shallow as in a treap
        std::shared_ptr<const Node> sides[2]{};
    };
    std::shared_ptr<const Node> root;
    uint64_t sum = 0;

    static Node with(const Node * node, const Node & leaf);
    const std::string * first_from(const std::string & text) const;
};

struct Guard {
    enum Kind : uint8_t { OPEN, FREE, TAKE, MORE, STEP, BEGIN, END, DONE };

    Kind kind;
    uint32_t numbers[4] = {UNBOUNDED, UNBOUNDED, UNBOUNDED, UNBOUNDED};
    Texts texts{};
};

struct Scope {
    static constexpr size_t NOWHERE = SIZE_MAX;

    uint32_t slots = 0, required = 0, min = 0, max = UNBOUNDED;
    uint32_t count = 0, n_taken = 0, missing = 0;
    std::vector<bool> taken;
    Texts used;
    size_t start = NOWHERE;  // in the text, from {begin} to {end}

    bool operator<(const Scope & other) const;

    bool allows(const Guard & guard) const;
    // For a guard that is allowed, after the text `said`. False if {end} finds a repeat.
    bool apply(const Guard & guard, std::string_view said);
    // Whether {end} is sure to hold, however the text goes on.
    bool is_new(std::string_view said) const;
    std::string_view scalar(std::string_view said) const;
};

}  // namespace gbnf
