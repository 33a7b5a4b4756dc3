#include "grammar.h"

#include "shim.h"

#include <algorithm>
#include <unordered_map>

namespace gbnf {

void Set::normalise() {
    std::sort(ranges.begin(), ranges.end());
    size_t kept = 0;
    for (const auto & range : ranges) {
        if (range.first > range.second) continue;
        if (kept && range.first <= ranges[kept - 1].second) {
            ranges[kept - 1].second = std::max(ranges[kept - 1].second, range.second);
        } else {
            ranges[kept++] = range;
        }
    }
    ranges.resize(kept);
}

void Set::invert() {
    Set gaps;
    uint64_t next = 0;
    for (const auto & [low, high] : ranges) {
        if (low > next) gaps.ranges.emplace_back(uint32_t(next), low - 1);
        next = uint64_t(high) + 1;
    }
    if (next <= UINT32_MAX) gaps.ranges.emplace_back(uint32_t(next), UINT32_MAX);
    *this = std::move(gaps);
}

bool Set::overlaps(uint32_t low, uint32_t high) const {
    const auto found =
        std::partition_point(ranges.begin(), ranges.end(), [&](const auto & range) { return range.second < low; });
    return found != ranges.end() && found->first <= high;
}

namespace {

constexpr std::string_view HIDDEN = "#::";

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
bool is_name(char c) { return is_letter(c) || is_digit(c) || c == '-'; }
bool is_line_end(char c) { return c == '\n' || c == '\r'; }
bool is_continuation(char c) { return (c & 0xC0) == 0x80; }

// Nothing here recurses, so no grammar can overflow the stack.
class Parser {
  public:
    Parser(std::string_view text, const llama_vocab * vocab, size_t max_depth)
        : text(text), vocab(vocab), max_depth(max_depth) {}

    Grammar run(const std::string & root) {
        if (const size_t nul = text.find('\0'); nul != text.npos) fail(nul, "a NUL character (write \\x00)");
        for (skip_space(true); peek(); skip_space(true)) read_rule();
        for (size_t rule = 0; rule < origins.size(); rule++) {
            if (grammar.rules[rule].empty()) fail(origins[rule].place, "the rule " + label(rule) + " is not defined");
        }
        const auto found = names.find(root);
        if (found == names.end()) {
            throw shim::Failure(shim::bad_grammar, "The grammar is blank or has no rule named '" + root + "'");
        }
        grammar.root = found->second;
        grammar.named_tokens.normalise();
        refuse_left_recursion();
        return std::move(grammar);
    }

  private:
    using Sequence = std::vector<Element>;

    struct Origin {
        std::string_view name;  // empty for a group
        size_t place;
    };

    // A rule body or a parenthesis that is still being read.
    struct Group {
        size_t place;
        std::vector<uint32_t> alternatives{};
        Sequence sequence{};
        size_t last_item = 0;  // where the item that a repetition would apply to starts in the sequence
    };

    std::string_view text;
    const llama_vocab * vocab;
    size_t max_depth;
    size_t at = 0;
    Grammar grammar;
    std::vector<Origin> origins;
    std::unordered_map<std::string_view, uint32_t> names;
    std::unordered_map<uint32_t, uint32_t> single_characters;

    [[noreturn]] void fail(size_t place, const std::string & reason) const {
        size_t line = 1, column = 1;
        for (size_t i = 0; i < place; i++) {
            if (text[i] == '\n' || (text[i] == '\r' && text.substr(i + 1, 1) != "\n")) {
                line++;
                column = 1;
            } else if (!is_continuation(text[i])) {
                column++;
            }
        }
        size_t end = place;
        while (end < text.size() && text[end] && !is_line_end(text[end]) &&
               (end - place < 24 || is_continuation(text[end]))) {
            end++;
        }
        const std::string excerpt = end > place ? ", at `" + std::string(text.substr(place, end - place)) + "`" : "";
        throw shim::Failure(shim::bad_grammar, "Invalid grammar, line " + std::to_string(line) + ", column " +
                                                         std::to_string(column) + excerpt + ": " + reason);
    }

    std::string label(size_t rule) const { return "'" + std::string(origins[rule].name.substr(0, 80)) + "'"; }

    char peek(size_t ahead = 0) const { return at + ahead < text.size() ? text[at + ahead] : '\0'; }

    bool take(char expected) {
        if (peek() != expected) return false;
        at++;
        return true;
    }

    void expect(char expected) {
        if (!take(expected)) fail(at, std::string("expected ") + expected);
    }

    // The whole head of a rule must follow, so that no comment is taken for one by chance.
    bool begins_hidden_rule() const {
        if (peek() != '#' || !at || !is_line_end(text[at - 1]) || text.substr(at, HIDDEN.size()) != HIDDEN) return false;
        size_t length = HIDDEN.size();
        while (is_name(peek(length))) length++;
        return length > HIDDEN.size() && text.substr(at + length, 4) == " ::=";
    }

    void skip_space(bool across_lines) {
        for (bool in_comment = false; peek(); at++) {
            if (across_lines && begins_hidden_rule()) at += HIDDEN.size();
            const char c = peek();
            in_comment = !is_line_end(c) && (in_comment || c == '#');
            if (!in_comment && c != ' ' && c != '\t' && !(across_lines && is_line_end(c))) return;
        }
    }

    uint32_t add_rule(Origin origin, std::vector<uint32_t> alternatives) {
        origins.push_back(origin);
        grammar.rules.push_back(std::move(alternatives));
        return uint32_t(origins.size() - 1);
    }

    uint32_t add_sequence(Sequence::const_iterator first, Sequence::const_iterator last) {
        const auto start = uint32_t(grammar.elements.size());
        grammar.elements.insert(grammar.elements.end(), first, last);
        grammar.elements.emplace_back();
        return start;
    }

    uint32_t add_set(Set set, bool inverted) {
        set.normalise();
        if (inverted) set.invert();
        grammar.sets.push_back(std::move(set));
        return uint32_t(grammar.sets.size() - 1);
    }

    void end_alternative(Group & group) {
        group.alternatives.push_back(add_sequence(group.sequence.begin(), group.sequence.end()));
        group.sequence.clear();
        group.last_item = 0;
    }

    uint32_t read_name() {
        const size_t start = at;
        while (is_name(peek())) at++;
        if (at == start) fail(at, "expected the name of a rule (a body that spans lines needs parentheses)");
        const auto name = text.substr(start, at - start);
        const auto found = names.find(name);
        return found != names.end() ? found->second : names[name] = add_rule({name, start}, {});
    }

    void read_rule() {
        const size_t start = at;
        const uint32_t rule = read_name();
        origins[rule].place = start;
        skip_space(false);
        if (text.substr(at, 3) != "::=") fail(at, "expected ::= (a name has letters, digits and hyphens only)");
        at += 3;
        skip_space(true);

        std::vector<Group> open{Group{start}};
        for (; peek() && !is_line_end(peek()); skip_space(open.size() > 1)) {
            Group & group = open.back();
            const size_t place = at;
            if (take('|')) {
                end_alternative(group);
                skip_space(true);
            } else if (take('(')) {
                if (open.size() > max_depth) {
                    fail(place, "nested deeper than llama_cpp.limits.grammar_depth, " + std::to_string(max_depth));
                }
                group.last_item = group.sequence.size();
                open.push_back(Group{place});
            } else if (open.size() > 1 && take(')')) {
                end_alternative(group);
                const uint32_t inner = add_rule({{}, group.place}, std::move(group.alternatives));
                open.pop_back();
                open.back().sequence.push_back({Element::RULE, inner});
            } else if (read_guard()) {
                group.sequence.push_back({Element::GUARD, uint32_t(grammar.guards.size() - 1)});
                group.last_item = group.sequence.size();
            } else if (std::string_view("*+?{").find(peek()) != text.npos) {
                read_repetition(group, open.size() > 1);
            } else {
                group.last_item = group.sequence.size();
                read_item(group.sequence);
            }
        }
        if (open.size() > 1) fail(open.back().place, "this parenthesis is never closed");
        end_alternative(open.back());
        grammar.rules[rule] = std::move(open.back().alternatives);
    }

    void read_item(Sequence & sequence) {
        const size_t start = at;
        if (take('"')) {
            while (!take('"')) {
                const uint32_t c = read_character(start);
                const auto [known, is_new] = single_characters.try_emplace(c);
                if (is_new) known->second = add_set({{{c, c}}}, false);
                sequence.push_back({Element::CHARS, known->second});
            }
        } else if (take('[')) {
            const bool inverted = take('^');
            Set set;
            while (!take(']')) {
                const uint32_t low = read_character(start);
                set.ranges.emplace_back(low, peek(1) != ']' && take('-') ? read_character(start) : low);
            }
            if (!set.ranges.empty()) sequence.push_back({Element::CHARS, add_set(std::move(set), inverted)});
        } else if (take('.')) {
            sequence.push_back({Element::CHARS, add_set({}, true)});
        } else if (peek() == '<' || peek() == '!') {
            const bool inverted = take('!');
            Set set = read_tokens();
            auto & named = grammar.named_tokens.ranges;
            named.insert(named.end(), set.ranges.begin(), set.ranges.end());
            sequence.push_back({Element::TOKENS, add_set(std::move(set), inverted)});
        } else if (is_name(peek())) {
            sequence.push_back({Element::RULE, read_name()});
        } else {
            fail(at, "expected a \"literal\", a [class], a rule, a group or the end of the line");
        }
    }

    uint32_t read_character(size_t opening) {
        if (!peek()) fail(opening, std::string("this ") + text[opening] + " is never closed");
        const size_t start = at;
        if (!take('\\')) {
            Utf8 character;
            do {
                if (!character.push(uint8_t(peek()))) fail(start, "invalid UTF-8");
                at++;
            } while (character.missing);
            return character.value;
        }
        for (const char * escape : {"t\t", "r\r", "n\n", "\\\\", "\"\"", "[[", "]]", "--"}) {
            if (take(escape[0])) return uint32_t(escape[1]);
        }
        const int digits = take('x') ? 2 : take('u') ? 4 : take('U') ? 8 : 0;
        if (!digits) fail(start, "unknown escape (a backslash is written \\\\)");
        uint32_t value = 0;
        for (int i = 0; i < digits; i++, at++) {
            const size_t digit = std::string_view("0123456789abcdef").find(is_letter(peek()) ? peek() | 0x20 : peek());
            if (digit == text.npos) fail(start, "this escape needs " + std::to_string(digits) + " hexadecimal digits");
            value = value << 4 | uint32_t(digit);
        }
        return value;
    }

    // Saturates: no text is long enough to tell the difference.
    uint32_t read_number() {
        if (!is_digit(peek())) fail(at, "expected a number");
        uint64_t value = 0;
        for (; is_digit(peek()); at++) value = std::min<uint64_t>(value * 10 + uint64_t(peek() - '0'), UNBOUNDED - 1);
        return uint32_t(value);
    }

    bool read_guard() {
        // In the order of Guard::Kind.
        static constexpr std::string_view WORDS[] = {"open", "free", "take", "more", "step", "begin", "end", "done"};
        if (peek() != '{') return false;
        const size_t start = at;
        const auto word = std::find_if(std::begin(WORDS), std::end(WORDS),
                                       [&](auto known) { return text.substr(at + 1, known.size()) == known; });
        if (word == std::end(WORDS)) return false;
        at += 1 + word->size();
        Guard guard{Guard::Kind(word - WORDS)};
        for (uint32_t & number : guard.numbers) {
            skip_space(false);
            if (is_digit(peek())) number = read_number();
        }
        for (skip_space(false); take('"'); skip_space(false)) {
            std::string json;
            while (!take('"')) append_utf8(json, read_character(start));
            guard.texts.add(canonical(json));
        }
        expect('}');
        if (guard.kind == Guard::TAKE && guard.numbers[0] >= text.size()) fail(start, "there is no such slot");
        grammar.guards.push_back(std::move(guard));
        return true;
    }

    Set read_tokens() {
        const size_t start = at;
        expect('<');
        Set set;
        if (take('[')) {
            do {
                const uint32_t low = read_number();
                const uint32_t high = take('-') ? read_number() : low;
                if (high < low) fail(start, "this range of tokens runs backwards");
                set.ranges.emplace_back(low, high);
            } while (take(','));
            expect(']');
            expect('>');
            return set;
        }
        const size_t end = text.find('>', at);
        if (end == text.npos) fail(start, "this < is never closed");
        at = end + 1;
        llama_token token = 0;
        if (llama_tokenize(vocab, text.data() + start, int32_t(at - start), &token, 1, false, true) != 1) {
            fail(start, "this is not a single token of the model (plain text goes in double quotes)");
        }
        set.ranges.emplace_back(token, token);
        return set;
    }

    void read_repetition(Group & group, bool across_lines) {
        const size_t start = at;
        uint32_t min = 0, max = UNBOUNDED;
        if (take('{')) {
            skip_space(across_lines);
            min = max = read_number();
            skip_space(across_lines);
            if (take(',')) {
                skip_space(across_lines);
                max = is_digit(peek()) ? read_number() : UNBOUNDED;
                skip_space(across_lines);
            }
            expect('}');
            if (max < min) fail(start, "the upper bound is below the lower");
        } else if (take('?')) {
            max = 1;
        } else {
            min = text[at++] == '+';
        }

        Sequence & sequence = group.sequence;
        if (group.last_item == sequence.size()) fail(start, "there is nothing to repeat");
        if (sequence.size() - group.last_item > 1 || sequence.back().min != 1 || sequence.back().max != 1) {
            const uint32_t item = add_sequence(sequence.begin() + ptrdiff_t(group.last_item), sequence.end());
            sequence.resize(group.last_item);
            sequence.push_back({Element::RULE, add_rule({{}, start}, {item})});
        }
        sequence.back().min = min;
        sequence.back().max = max;
    }

    // For each rule, the rules that it can enter before it has matched anything.
    std::vector<std::vector<uint32_t>> leftmost_rules() const {
        struct Cursor {
            uint32_t rule, element;
        };
        const size_t count = grammar.rules.size();
        std::vector<std::vector<uint32_t>> leftmost(count);
        std::vector<bool> may_be_empty(count);
        std::vector<std::vector<Cursor>> waiting(count);  // these move on if that rule proves to match nothing
        std::vector<Cursor> todo;
        for (uint32_t rule = 0; rule < count; rule++) {
            for (const uint32_t start : grammar.rules[rule]) todo.push_back({rule, start});
        }
        while (!todo.empty()) {
            const auto [rule, index] = todo.back();
            todo.pop_back();
            const Element & element = grammar.elements[index];
            const bool enters = element.kind == Element::RULE && element.max > 0;
            if (enters) leftmost[rule].push_back(element.index);
            if (element.kind == Element::END) {
                may_be_empty[rule] = true;
                todo.insert(todo.end(), waiting[rule].begin(), waiting[rule].end());
                waiting[rule].clear();
            } else if (element.min == 0 || element.kind == Element::GUARD || (enters && may_be_empty[element.index])) {
                todo.push_back({rule, index + 1});
            } else if (enters) {
                waiting[element.index].push_back({rule, index + 1});
            }
        }
        return leftmost;
    }

    void refuse_left_recursion() const {
        auto unexplored = leftmost_rules();
        std::vector<bool> on_path(unexplored.size());
        std::vector<uint32_t> path;
        for (uint32_t first = 0; first < unexplored.size(); first++) {
            for (path.assign(1, first); !path.empty();) {
                const uint32_t rule = path.back();
                on_path[rule] = !unexplored[rule].empty();
                if (!on_path[rule]) {
                    path.pop_back();
                    continue;
                }
                const uint32_t next = unexplored[rule].back();
                unexplored[rule].pop_back();
                if (on_path[next]) {
                    // A group has a higher number than its rule and one way in, so the cycle closes at a name.
                    fail(origins[next].place, "the rule " + label(next) +
                                                  " is left-recursive. Write `a ::= b c*` for `a ::= a c | b`");
                }
                path.push_back(next);
            }
        }
    }
};

}  // namespace

Grammar parse(std::string_view text, const std::string & root, const llama_vocab * vocab, size_t max_depth) {
    return Parser(text, vocab, max_depth).run(root);
}

}  // namespace gbnf
