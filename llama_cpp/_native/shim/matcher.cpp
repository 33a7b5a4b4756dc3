#include "matcher.h"

#include "shim.h"

#include <algorithm>

namespace gbnf {

namespace {

// Steps of the budget. One step, the test of one stack against one character, takes a few nanoseconds.
constexpr uint64_t FRAME_STEPS = 20;
constexpr uint64_t STATE_STEPS = 200;
// Tables that took this many steps to fill hold some tens of megabytes, and are started afresh.
constexpr uint64_t STORED_STEPS = 8'000'000;
constexpr size_t LONGEST_FORCED = 256;  // bytes; more than one draft takes

bool is_single(const Set & set) {
    return set.ranges.size() == 1 && set.ranges[0].first == set.ranges[0].second;
}

void append_utf8(std::string & text, uint32_t code_point) {
    const int trailing = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
    text += char(trailing ? 0xFF80u >> trailing | code_point >> 6 * trailing : code_point);
    for (int i = trailing - 1; i >= 0; i--) text += char(0x80 | (code_point >> 6 * i & 0x3F));
}

}  // namespace

Matcher::Matcher(Grammar parsed, const llama_vocab * vocab, uint64_t budget)
    : grammar(std::move(parsed)), vocab(vocab), budget(budget) {
    for (const Set & set : grammar.sets) {
        for (const auto & [low, high] : set.ranges) class_starts.insert(class_starts.end(), {low, high + 1});
    }
    std::sort(class_starts.begin(), class_starts.end());
    class_starts.erase(std::unique(class_starts.begin(), class_starts.end()), class_starts.end());

    read_vocabulary();
    clear_tables();
    std::vector<Id> starts;
    for (const uint32_t start : grammar.rules[grammar.root]) starts.push_back(push(start, BOTTOM));
    here.state = expand(std::move(starts));
}

void Matcher::read_vocabulary() {
    const llama_token count = llama_vocab_n_tokens(vocab);
    std::string buffer(256, '\0');
    piece_starts.assign(1, 0);
    for (llama_token token = 0; token < count; token++) {
        int32_t size;
        while ((size = llama_token_to_piece(vocab, token, buffer.data(), int32_t(buffer.size()), 0, true)) < 0) {
            buffer.resize(size_t(-size));
        }
        pieces.append(buffer, 0, size_t(size));
        piece_starts.push_back(pieces.size());
        const bool named = grammar.named_tokens.overlaps(uint32_t(token), uint32_t(token));
        first_bytes.push_back(size && !named && !llama_vocab_is_eog(vocab, token) ? uint8_t(buffer[0]) : 0);
    }
}

void Matcher::clear_tables() {
    frames.assign(1, Frame{});
    visits.assign(1, 0);
    frame_ids.clear();
    states.clear();
    state_ids.clear();
    wide_moves.clear();
    intern(std::vector<Id>{});
}

void Matcher::start_token() {
    spent = 0;
    if (stored > STORED_STEPS) keep_only_current_state();
}

void Matcher::keep_only_current_state() {
    std::vector<Id> stacks = *states[here.state].stacks;
    const std::vector<Frame> old = std::move(frames);
    clear_tables();

    // A frame is always younger than the one below it.
    std::vector<bool> live(old.size());
    for (const Id stack : stacks) live[stack] = true;
    for (size_t id = old.size() - 1; id > BOTTOM; id--) {
        if (live[id]) live[old[id].below] = true;
    }
    std::vector<Id> renamed(old.size(), BOTTOM);
    for (size_t id = 1; id < old.size(); id++) {
        if (live[id]) renamed[id] = intern(Frame{old[id].element, old[id].count, renamed[old[id].below]});
    }
    for (Id & stack : stacks) stack = renamed[stack];
    here.state = intern(std::move(stacks));
    stored = 0;
}

void Matcher::spend(uint64_t steps) {
    stored += steps;
    if ((spent += steps) > budget) {
        throw shim::Failure(shim::bad_grammar,
                            "The grammar is too ambiguous: one token took more than llama_cpp.limits.grammar_steps, " +
                                std::to_string(budget) + ". Move what its alternatives begin with in front of them");
    }
}

Matcher::Id Matcher::intern(Frame frame) {
    const auto [entry, is_new] = frame_ids.try_emplace(frame, Id(frames.size()));
    if (is_new) {
        frames.push_back(frame);
        visits.push_back(0);
    }
    return entry->second;
}

Matcher::Id Matcher::intern(std::vector<Id> stacks) {
    std::sort(stacks.begin(), stacks.end());
    const auto [entry, is_new] = state_ids.try_emplace(std::move(stacks), Id(states.size()));
    if (is_new) {
        states.push_back({&entry->first, UNKNOWN, {}});
        states.back().moves.fill(UNKNOWN);
        spend(STATE_STEPS);
    }
    return entry->second;
}

// A finished sequence leaves no frame behind, so right recursion does not deepen the stack.
Matcher::Id Matcher::push(uint32_t element, Id below) {
    spend(FRAME_STEPS);
    return grammar.elements[element].kind == Element::END ? below : intern(Frame{element, 0, below});
}

// The stack once the element on top has matched one more time.
Matcher::Id Matcher::advance(Frame frame) {
    const Element & element = grammar.elements[frame.element];
    if (frame.count + 1 == element.max) return push(frame.element + 1, frame.below);
    spend(FRAME_STEPS);
    if (element.max != UNBOUNDED || frame.count < element.min) frame.count++;
    return intern(frame);
}

// Enters rules and skips what is optional, until every stack waits for a character or a token.
Matcher::Id Matcher::expand(std::vector<Id> todo) {
    std::vector<Id> waiting;
    expansions++;
    while (!todo.empty()) {
        const Id stack = todo.back();
        todo.pop_back();
        if (std::exchange(visits[stack], expansions) == expansions) continue;
        if (stack == BOTTOM) {
            waiting.push_back(stack);
            continue;
        }
        const Frame frame = frames[stack];
        const Element & element = grammar.elements[frame.element];
        if (frame.count >= element.min) todo.push_back(push(frame.element + 1, frame.below));
        if (element.max == 0) continue;
        if (element.kind == Element::RULE) {
            const Id rest = advance(frame);
            for (const uint32_t start : grammar.rules[element.index]) todo.push_back(push(start, rest));
        } else {
            waiting.push_back(stack);
        }
    }
    return intern(std::move(waiting));
}

std::vector<Matcher::Id> Matcher::matching(Id state, Element::Kind kind, uint32_t low, uint32_t high) {
    std::vector<Id> found;
    spend(states[state].stacks->size());
    for (const Id stack : *states[state].stacks) {
        if (stack == BOTTOM) continue;
        const Element & element = grammar.elements[frames[stack].element];
        if (element.kind == kind && grammar.sets[element.index].overlaps(low, high)) found.push_back(stack);
    }
    return found;
}

std::vector<Matcher::Id> Matcher::advanced(Id state, Element::Kind kind, uint32_t value) {
    std::vector<Id> stacks = matching(state, kind, value, value);
    for (Id & stack : stacks) stack = advance(frames[stack]);
    return stacks;
}

uint32_t Matcher::class_of(uint32_t code_point) const {
    return uint32_t(std::upper_bound(class_starts.begin(), class_starts.end(), code_point) - class_starts.begin());
}

Matcher::Id Matcher::move(Id state, uint32_t code_point) {
    const auto compute = [&] { return expand(advanced(state, Element::CHARS, code_point)); };
    if (code_point < ASCII) {
        if (states[state].moves[code_point] == UNKNOWN) {
            const Id next = compute();
            states[state].moves[code_point] = next;
        }
        return states[state].moves[code_point];
    }
    const uint64_t key = uint64_t(state) << 32 | class_of(code_point);
    if (const auto known = wide_moves.find(key); known != wide_moves.end()) return known->second;
    spend(FRAME_STEPS);
    return wide_moves[key] = compute();
}

// Whether the unfinished character can still become one that the grammar takes.
bool Matcher::may_finish(Position position) {
    const auto [low, high] = position.character.completions();
    if (class_of(low) == class_of(high)) return move(position.state, low) != DEAD;
    return !matching(position.state, Element::CHARS, low, high).empty();
}

Matcher::Id Matcher::move_by_id(Id state, uint32_t token, bool named) {
    if (!named && states[state].unnamed_move != UNKNOWN) return states[state].unnamed_move;
    const Id next = expand(advanced(state, Element::TOKENS, token));
    if (!named) states[state].unnamed_move = next;
    return next;
}

Matcher::Outcome Matcher::after(llama_token token, std::string_view text) {
    const bool unusual = first_bytes[size_t(token)] == 0;
    if (unusual && llama_vocab_is_eog(vocab, token)) {
        const std::vector<Id> & stacks = *states[here.state].stacks;
        const bool may_end = !stacks.empty() && stacks[0] == BOTTOM && (!here.character.missing || stacks.size() == 1);
        return {may_end ? here : Position{}};
    }
    if (text.empty() || text[0] == '\0') return {};

    const auto id = uint32_t(token);
    const bool named = unusual && grammar.named_tokens.overlaps(id, id);
    const Id by_id = move_by_id(here.state, id, named);
    Position next{named ? DEAD : here.state, here.character};
    for (const char byte : text) {
        if ((next.state == DEAD && by_id == DEAD) || !next.character.push(uint8_t(byte))) return {};
        if (!next.character.missing) next.state = move(next.state, next.character.value);
    }
    if (next.character.missing && !may_finish(next)) next.state = DEAD;
    return {next, by_id};
}

bool Matcher::test(llama_token token) {
    const uint8_t first = first_bytes[size_t(token)];
    if (first && first_verdicts[first] == UNTRIED) {
        first_verdicts[first] = after(token, piece(token).substr(0, 1)).alive() ? POSSIBLE : REFUSED;
    }
    return after(token, piece(token)).alive();
}

bool Matcher::accept(llama_token token, std::string_view text) {
    const Outcome outcome = after(token, text);
    if (!outcome.alive()) return false;
    Position next = outcome.by_text;
    if (outcome.by_id != DEAD) {
        std::vector<Id> stacks = *states[outcome.by_id].stacks;
        stacks.insert(stacks.end(), states[next.state].stacks->begin(), states[next.state].stacks->end());
        next.state = expand(std::move(stacks));
    }
    here = next;
    first_verdicts.fill(UNTRIED);
    return true;
}

// The characters, or the tokens, that some stack waits for.
Set Matcher::expected(Id state, Element::Kind kind) {
    Set all;
    for (const Id stack : matching(state, kind, 0, UINT32_MAX)) {
        const auto & ranges = grammar.sets[grammar.elements[frames[stack].element].index].ranges;
        spend(ranges.size());
        all.ranges.insert(all.ranges.end(), ranges.begin(), ranges.end());
    }
    all.normalise();
    return all;
}

Matcher::Branch Matcher::look_ahead(Id state, std::string_view text) {
    shim::require(state < states.size(), shim::invalid_argument, "The grammar has no such state");
    if (state == DEAD) start_token();
    Position at = state == DEAD ? here : Position{state, {}};
    for (const char byte : text) {
        if (!at.character.push(uint8_t(byte))) return {};
        if (!at.character.missing) at.state = move(at.state, at.character.value);
    }
    if (at.character.missing) return {};

    Branch branch;
    while (at.state != DEAD) {
        const Set characters = expected(at.state, Element::CHARS), tokens = expected(at.state, Element::TOKENS);
        const bool may_end = states[at.state].stacks->front() == BOTTOM;
        const Set & only = tokens.ranges.empty() ? characters : tokens;
        const bool is_forced = !may_end && is_single(only) && (tokens.ranges.empty() || characters.ranges.empty());
        if (!is_forced) {
            for (uint32_t c = 1; c < ASCII; c++) {
                if (characters.overlaps(c, c)) branch.options += char(c);
            }
            if (characters.overlaps(ASCII, UINT32_MAX) || !tokens.ranges.empty()) branch.options += OTHER;
            if (may_end) branch.options += END;
            break;
        }
        const uint32_t value = only.ranges[0].first;
        if (branch.forced.size() >= LONGEST_FORCED) break;
        if (tokens.ranges.empty()) {
            if (value > 0x10FFFF) break;
            append_utf8(branch.forced, value);
            at.state = move(at.state, value);
        } else {
            if (value >= first_bytes.size() || piece(llama_token(value)).empty()) break;
            branch.forced += piece(llama_token(value));
            at.state = move_by_id(at.state, value, true);
        }
    }
    branch.state = at.state;
    return branch;
}

}  // namespace gbnf
