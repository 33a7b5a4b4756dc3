// Follows generated text through a grammar.
//
// A state is the set of parse stacks that the text so far leaves open. Stacks share their tails, and states and the
// moves between them are made on first use and kept, so testing a token is mostly a table look-up for each byte.
// Each stack carries the scope that its guards work on.
#pragma once

#include "grammar.h"

#include <array>
#include <map>
#include <unordered_map>

namespace gbnf {

class Matcher {
  public:
    Matcher(Grammar grammar, const llama_vocab * vocab, uint64_t budget);

    // The budget covers all the work from one call of this to the next.
    void start_token();

    bool allows(llama_token token) {
        // Most tokens fail on their first byte, and so do all others that begin with it.
        return first_verdicts[first_bytes[size_t(token)]] != REFUSED && test(token);
    }

    // Each returns false, and changes nothing, if the grammar forbids it. `text` may be the tail of the token's text.
    bool accept(llama_token token) { return accept(token, piece(token)); }
    bool accept(llama_token token, std::string_view text);

    // The next place at which the grammar leaves a choice.
    struct Branch {
        uint32_t state = 0;   // 0 if there is none; valid until the next token is accepted
        std::string forced;   // the text on the way there
        std::string options;  // the ASCII characters that may follow, then OTHER and END if they apply; then, inside
                              // a key, KEY and the rest of each of the first few keys that it can become
    };
    static constexpr char OTHER = '\x80', END = '\xFF', KEY = '\xFE';

    // Looks past `text`, from an earlier branch's state or, with 0, from the text so far. Accepts nothing.
    Branch look_ahead(uint32_t state, std::string_view text);

  private:
    using Id = uint32_t;
    static constexpr Id BOTTOM = 0;  // the empty stack
    static constexpr Id DEAD = 0;    // the state without stacks
    static constexpr Id UNKNOWN = UINT32_MAX;
    static constexpr Id BY_TEXT = UNKNOWN - 1;  // a move through {begin} or {end} depends on more than its state
    // In place of a frame's element. A LEAVE frame holds the scope to go back to. A JOIN frame stands for two
    // stacks, `count` and `below`.
    static constexpr uint32_t LEAVE = UINT32_MAX, JOIN = LEAVE - 1;
    static constexpr uint32_t ASCII = 128;
    enum Verdict : uint8_t { UNTRIED, REFUSED, POSSIBLE };

    // The top of a stack: `element` comes next, and has matched `count` times already.
    struct Frame {
        uint32_t element, count;
        Id below;
        Id scope = 0;  // a frame further down has none, and takes over that of the frame above it

        bool operator==(const Frame & other) const {
            return element == other.element && count == other.count && below == other.below && scope == other.scope;
        }
    };
    struct FrameHash {
        size_t operator()(const Frame & frame) const {
            const uint64_t mixed = (frame.element * 0x9E3779B97F4A7C15u + frame.count) * 0xC2B2AE3D27D4EB4Fu;
            return size_t(mixed >> 32) + frame.below + size_t(frame.scope) * 0x9E3779B1u;
        }
    };

    struct State {
        const std::vector<Id> * stacks;  // sorted; BOTTOM first if the text may end here
        Id unnamed_move;                 // by id, for any token that the grammar does not name
        std::array<Id, ASCII> moves;
    };

    struct Position {
        Id state = DEAD;
        Utf8 character;
    };

    // A token may match by its text and by its id.
    struct Outcome {
        Position by_text;
        Id by_id = DEAD;

        bool alive() const { return by_text.state != DEAD || by_id != DEAD; }
    };

    const Grammar grammar;
    const llama_vocab * vocab;
    const uint64_t budget;
    uint64_t spent = 0;

    std::string pieces;
    std::vector<size_t> piece_starts;
    std::vector<uint8_t> first_bytes;    // 0 for a token that is not judged by its text alone
    std::vector<uint32_t> class_starts;  // code points between two of these are alike to the grammar

    std::vector<Frame> frames;
    std::unordered_map<Frame, Id, FrameHash> frame_ids;
    std::vector<uint64_t> visits;  // for each frame, the last expansion that reached it
    uint64_t expansions = 0;
    std::vector<State> states;
    std::map<std::vector<Id>, Id> state_ids;
    std::unordered_map<uint64_t, Id> wide_moves;
    std::vector<const Scope *> scopes;
    std::map<Scope, Id> scope_ids;
    uint64_t stored = 0;  // the work that went into these tables since they were last cleared
    Position here;
    std::array<Verdict, 256> first_verdicts{};  // at `here`
    std::vector<std::pair<Id, std::string>> branches;  // each one's state, and the text from `here` to it

    bool keeps_text = false;  // whether the grammar has {begin} or {end}
    std::string said;         // the accepted text, then the text being tried
    size_t accepted = 0;
    Id new_scope = 0;         // one whose scalar the accepted text has made new, so that no token needs a look
    bool read_text = false;   // whether the last expansion did
    std::map<std::pair<Id, std::string>, Id> moves_by_text;  // from a state, with the text being tried

    std::string_view piece(llama_token token) const {
        const size_t start = piece_starts[size_t(token)];
        return {pieces.data() + start, piece_starts[size_t(token) + 1] - start};
    }

    void read_vocabulary();
    void clear_tables();
    void keep_only_current_state();
    void spend(uint64_t steps);

    Id intern(Frame frame);
    Id intern(std::vector<Id> stacks);
    Id intern(Scope scope);
    Id push(uint32_t element, Id below, Id scope);
    Id resume(Id stack, Id scope);
    Id advance(Frame frame);
    void pass_guard(Frame frame, std::vector<Id> & todo);
    void join_scopes(std::vector<Id> & stacks);
    Id expand(std::vector<Id> todo);
    std::vector<Id> matching(Id state, Element::Kind kind, uint32_t low, uint32_t high);
    std::vector<Id> advanced(Id state, Element::Kind kind, uint32_t value);
    uint32_t class_of(uint32_t code_point) const;
    Id move(Id state, uint32_t code_point);
    bool may_finish(Position position);
    bool may_be_new(Position position);
    Id move_by_id(Id state, uint32_t token, bool named, std::string_view text);
    Outcome after(llama_token token, std::string_view text);
    bool test(llama_token token);
    Set expected(Id state, Element::Kind kind);
    std::string keys(Id state);
};

}  // namespace gbnf
