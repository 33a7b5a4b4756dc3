#include "matcher.h"

#include "shim.h"

#include <algorithm>
#include <set>
#include <tuple>

namespace gbnf {

namespace {

// Steps of the budget. One step, the test of one stack against one character, takes a few nanoseconds.
constexpr uint64_t FRAME_STEPS = 20;
constexpr uint64_t SCOPE_STEPS = 50;
constexpr uint64_t STATE_STEPS = 200;
// Tables that took this many steps to fill hold some tens of megabytes, and are started afresh.
constexpr uint64_t STORED_STEPS = 8'000'000;
constexpr size_t LONGEST_FORCED = 256;  // bytes; more than one draft takes
constexpr size_t MOST_KEYS = 16;        // that a branch names

bool is_single(const Set & set) {
    return set.ranges.size() == 1 && set.ranges[0].first == set.ranges[0].second;
}

}  // namespace

Matcher::Matcher(Grammar parsed, const llama_vocab * vocab, uint64_t budget)
    : grammar(std::move(parsed)), vocab(vocab), budget(budget) {
    for (const Set & set : grammar.sets) {
        for (const auto & [low, high] : set.ranges) class_starts.insert(class_starts.end(), {low, high + 1});
    }
    std::sort(class_starts.begin(), class_starts.end());
    class_starts.erase(std::unique(class_starts.begin(), class_starts.end()), class_starts.end());

    for (const Guard & guard : grammar.guards) keeps_text |= guard.kind == Guard::BEGIN || guard.kind == Guard::END;

    read_vocabulary();
    clear_tables();
    std::vector<Id> starts;
    for (const uint32_t start : grammar.rules[grammar.root]) starts.push_back(push(start, BOTTOM, 0));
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
    moves_by_text.clear();
    branches.clear();
    scopes.clear();
    scope_ids.clear();
    new_scope = 0;
    intern(Scope{});
    intern(std::vector<Id>{});
}

void Matcher::start_token() {
    spent = 0;
    if (stored > STORED_STEPS) keep_only_current_state();
}

void Matcher::keep_only_current_state() {
    std::vector<Id> stacks = *states[here.state].stacks;
    const std::vector<Frame> old = std::move(frames);
    const auto old_scopes = std::move(scopes);
    const auto their_owner = std::move(scope_ids);
    clear_tables();

    // A frame is always younger than the one below it.
    std::vector<bool> live(old.size());
    for (const Id stack : stacks) live[stack] = true;
    for (size_t id = old.size() - 1; id > BOTTOM; id--) {
        if (live[id]) live[old[id].below] = true;
        if (live[id] && old[id].element == JOIN) live[old[id].count] = true;
    }
    std::vector<Id> renamed(old.size(), BOTTOM);
    for (size_t id = 1; id < old.size(); id++) {
        if (!live[id]) continue;
        const auto [element, count, below, scope] = old[id];
        renamed[id] = intern(
            Frame{element, element == JOIN ? renamed[count] : count, renamed[below], intern(*old_scopes[scope])});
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

Matcher::Id Matcher::intern(Scope scope) {
    const auto [entry, is_new] = scope_ids.try_emplace(std::move(scope), Id(scopes.size()));
    if (is_new) scopes.push_back(&entry->first);
    return entry->second;
}

// A finished sequence leaves no frame behind, so right recursion does not deepen the stack.
Matcher::Id Matcher::push(uint32_t element, Id below, Id scope) {
    spend(FRAME_STEPS);
    if (grammar.elements[element].kind == Element::END) return resume(below, scope);
    return intern(Frame{element, 0, below, scope});
}

Matcher::Id Matcher::resume(Id stack, Id scope) {
    Frame frame = frames[stack];
    if (!scope || stack == BOTTOM || frame.element >= JOIN) return stack;
    frame.scope = scope;
    return intern(frame);
}

// The stack once the element on top has matched one more time.
Matcher::Id Matcher::advance(Frame frame) {
    const Element & element = grammar.elements[frame.element];
    if (frame.count + 1 == element.max) return push(frame.element + 1, frame.below, frame.scope);
    spend(FRAME_STEPS);
    if (element.max != UNBOUNDED || frame.count < element.min) frame.count++;
    return intern(frame);
}

void Matcher::pass_guard(Frame frame, std::vector<Id> & todo) {
    const Guard & guard = grammar.guards[grammar.elements[frame.element].index];
    const Scope & before = *scopes[frame.scope];
    if (guard.kind == Guard::FREE || guard.kind == Guard::MORE || guard.kind == Guard::DONE) {
        if (before.allows(guard)) todo.push_back(push(frame.element + 1, frame.below, frame.scope));
        return;
    }
    if (!before.allows(guard)) return;
    read_text |= guard.kind == Guard::BEGIN || guard.kind == Guard::END;
    spend(SCOPE_STEPS + before.taken.size() / 8 + before.scalar(said).size() * (guard.kind == Guard::END));
    Scope scope = before;
    if (!scope.apply(guard, said)) return;
    if (guard.kind == Guard::OPEN) frame.below = intern(Frame{LEAVE, 0, frame.below, frame.scope});
    todo.push_back(push(frame.element + 1, frame.below, intern(std::move(scope))));
}

// Makes one stack of those that differ only outside their scope. Until its tag is said an object may be of many
// kinds, and the stacks of the objects inside it would multiply with each level.
void Matcher::join_scopes(std::vector<Id> & stacks) {
    const auto first = std::partition(stacks.begin(), stacks.end(),
                                      [&](Id stack) { return frames[frames[stack].below].element != LEAVE; });
    const auto top = [&](Id id) { return std::make_tuple(frames[id].element, frames[id].count, frames[id].scope); };
    std::sort(first, stacks.end(), [&](Id a, Id b) { return std::make_pair(top(a), a) < std::make_pair(top(b), b); });
    auto kept = first;
    for (auto next = first; next != stacks.end(); ++next) {
        if (kept == first || top(kept[-1]) != top(*next)) {
            *kept++ = *next;
            continue;
        }
        spend(2 * FRAME_STEPS);
        Frame joined = frames[kept[-1]];
        joined.below = intern(Frame{JOIN, frames[*next].below, joined.below});
        kept[-1] = intern(joined);
    }
    stacks.erase(kept, stacks.end());
}

// Enters rules and skips what is optional, until every stack waits for a character or a token.
Matcher::Id Matcher::expand(std::vector<Id> todo) {
    std::vector<Id> waiting;
    expansions++;
    read_text = false;
    while (!todo.empty()) {
        const Id stack = todo.back();
        todo.pop_back();
        if (std::exchange(visits[stack], expansions) == expansions) continue;
        if (stack == BOTTOM) {
            waiting.push_back(stack);
            continue;
        }
        const Frame frame = frames[stack];
        if (frame.element >= JOIN) {
            spend(FRAME_STEPS);
            todo.push_back(resume(frame.below, frame.scope));
            if (frame.element == JOIN) todo.push_back(frame.count);
            continue;
        }
        const Element & element = grammar.elements[frame.element];
        if (frame.count >= element.min) todo.push_back(push(frame.element + 1, frame.below, frame.scope));
        if (element.max == 0) continue;
        if (element.kind == Element::RULE) {
            const Id rest = advance({frame.element, frame.count, frame.below});
            for (const uint32_t start : grammar.rules[element.index]) todo.push_back(push(start, rest, frame.scope));
        } else if (element.kind == Element::GUARD) {
            pass_guard(frame, todo);
        } else {
            waiting.push_back(stack);
        }
    }
    if (!grammar.guards.empty()) join_scopes(waiting);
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

// `said` must end with the character.
Matcher::Id Matcher::move(Id state, uint32_t code_point) {
    const auto entry = [&]() -> Id & {
        if (code_point < ASCII) return states[state].moves[code_point];
        return wide_moves.try_emplace(uint64_t(state) << 32 | class_of(code_point), UNKNOWN).first->second;
    };
    const Id known = entry();
    if (known < BY_TEXT) return known;
    if (known == BY_TEXT) {
        const auto found = moves_by_text.find({state, said.substr(accepted)});
        if (found != moves_by_text.end()) return found->second;
    }
    spend(FRAME_STEPS);
    const Id next = expand(advanced(state, Element::CHARS, code_point));
    entry() = read_text ? BY_TEXT : next;
    if (read_text) moves_by_text[{state, said.substr(accepted)}] = next;
    return next;
}

// Whether the unfinished character can still become one that the grammar takes.
bool Matcher::may_finish(Position position) {
    const auto [low, high] = position.character.completions();
    if (!keeps_text && class_of(low) == class_of(high)) return move(position.state, low) != DEAD;
    return !matching(position.state, Element::CHARS, low, high).empty();
}

// Whether the text can go on to a scalar that {end} takes. A model must not be let into one that can only be a repeat.
bool Matcher::may_be_new(Position position) {
    const auto is_new = [&](Id state) {
        const std::vector<Id> & stacks = *states[state].stacks;
        return std::any_of(stacks.begin(), stacks.end(), [&](Id id) {
            return frames[id].scope == new_scope || scopes[frames[id].scope]->is_new(said);
        });
    };
    if (is_new(position.state)) return true;

    // The search adds to `said`, and an unfinished character leaves a choice only of its last bytes.
    const size_t base = said.size();
    const size_t missing = position.character.missing;
    std::vector<std::pair<Id, std::string>> todo{{position.state, ""}};
    std::set<std::pair<Id, std::string>> seen;
    bool found = false;
    while (!todo.empty() && !found) {
        const auto [state, text] = std::move(todo.back());
        todo.pop_back();
        const bool finishes = missing && text.empty();
        const auto range = finishes ? position.character.completions() : std::make_pair(0u, 0x10FFFFu);
        const Set characters = expected(state, Element::CHARS);
        for (const auto & [low, high] : characters.ranges) {
            for (uint32_t c = std::max(low, range.first); c <= std::min(high, range.second) && !found; c++) {
                spend(FRAME_STEPS + text.size());
                std::string bytes;
                append_utf8(bytes, c);
                said.replace(base, said.npos, finishes ? bytes.substr(bytes.size() - missing) : text + bytes);
                const Id next = move(state, c);
                if (next == DEAD || (found = is_new(next))) continue;
                // The white space in front of a scalar makes no difference.
                const Scope & scope = *scopes[frames[states[next].stacks->front()].scope];
                if (seen.emplace(next, scope.scalar(said)).second) todo.emplace_back(next, said.substr(base));
            }
        }
    }
    said.resize(base);
    return found;
}

Matcher::Id Matcher::move_by_id(Id state, uint32_t token, bool named, std::string_view text) {
    if (!named && states[state].unnamed_move != UNKNOWN) return states[state].unnamed_move;
    said += text;
    const Id next = expand(advanced(state, Element::TOKENS, token));
    said.resize(said.size() - text.size());
    if (!named && !read_text) states[state].unnamed_move = next;
    return next;
}

Matcher::Outcome Matcher::after(llama_token token, std::string_view text) {
    if (said.size() != accepted) said.resize(accepted);
    const bool unusual = first_bytes[size_t(token)] == 0;
    if (unusual && llama_vocab_is_eog(vocab, token)) {
        const std::vector<Id> & stacks = *states[here.state].stacks;
        const bool may_end = !stacks.empty() && stacks[0] == BOTTOM && (!here.character.missing || stacks.size() == 1);
        return {may_end ? here : Position{}};
    }
    if (text.empty() || text[0] == '\0') return {};

    const auto id = uint32_t(token);
    const bool named = unusual && grammar.named_tokens.overlaps(id, id);
    const Id by_id = move_by_id(here.state, id, named, text);
    Position next{named ? DEAD : here.state, here.character};
    for (const char byte : text) {
        if ((next.state == DEAD && by_id == DEAD) || !next.character.push(uint8_t(byte))) return {};
        if (keeps_text) said += byte;
        if (!next.character.missing) next.state = move(next.state, next.character.value);
    }
    if (next.character.missing && !may_finish(next)) next.state = DEAD;
    if (keeps_text && next.state != DEAD && !may_be_new(next)) next.state = DEAD;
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
    accepted = said.size();
    new_scope = 0;
    for (const Id stack : *states[here.state].stacks) {
        if (keeps_text && !new_scope && scopes[frames[stack].scope]->is_new(said)) new_scope = frames[stack].scope;
    }
    moves_by_text.clear();
    branches.clear();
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

// The rest of each key that the text is inside, by slot.
std::string Matcher::keys(Id state) {
    std::set<std::pair<uint32_t, std::string>> found;
    for (const Id stack : matching(state, Element::CHARS, 0, UINT32_MAX)) {
        const Element * element = &grammar.elements[frames[stack].element];
        if (!frames[stack].element || element[-1].kind != Element::CHARS) continue;
        std::string rest;
        for (; element->kind == Element::CHARS && is_single(grammar.sets[element->index]); element++) {
            append_utf8(rest, grammar.sets[element->index].ranges[0].first);
        }
        spend(rest.size());
        if (element->kind == Element::GUARD && grammar.guards[element->index].kind == Guard::TAKE) {
            if (rest.find('\0') == rest.npos) found.emplace(grammar.guards[element->index].numbers[0], rest);
            if (found.size() > MOST_KEYS) found.erase(std::prev(found.end()));
        }
    }
    std::string all;
    for (const auto & [slot, rest] : found) all += KEY + rest;
    return all;
}

Matcher::Branch Matcher::look_ahead(uint32_t start, std::string_view text) {
    shim::require(start <= branches.size(), shim::invalid_argument, "The grammar has no such state");
    if (!start) start_token();
    Position at = start ? Position{branches[start - 1].first, {}} : here;
    said.replace(accepted, said.npos, start ? branches[start - 1].second : "");
    for (const char byte : text) {
        if (!at.character.push(uint8_t(byte))) return {};
        said += byte;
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
            if (!grammar.guards.empty()) branch.options += keys(at.state);
            break;
        }
        const uint32_t value = only.ranges[0].first;
        if (branch.forced.size() >= LONGEST_FORCED) break;
        if (tokens.ranges.empty()) {
            if (value > 0x10FFFF) break;
            append_utf8(branch.forced, value);
            append_utf8(said, value);
            at.state = move(at.state, value);
        } else {
            if (value >= first_bytes.size() || piece(llama_token(value)).empty()) break;
            branch.forced += piece(llama_token(value));
            at.state = move_by_id(at.state, value, true, piece(llama_token(value)));
            said += piece(llama_token(value));
        }
    }
    if (at.state == DEAD) return {};
    branches.emplace_back(at.state, said.substr(accepted));
    branch.state = uint32_t(branches.size());
    return branch;
}

}  // namespace gbnf
