#include "guards.h"

#include <algorithm>
#include <charconv>
#include <tuple>

namespace gbnf {

void append_utf8(std::string & text, uint32_t code_point) {
    const int trailing = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
    text += char(trailing ? 0xFF80u >> trailing | code_point >> 6 * trailing : code_point);
    for (int i = trailing - 1; i >= 0; i--) text += char(0x80 | (code_point >> 6 * i & 0x3F));
}

namespace {

uint32_t number_in(std::string_view text, int base) {
    uint32_t value = 0;
    std::from_chars(text.data(), text.data() + text.size(), value, base);
    return value;
}

bool is_number(std::string_view json) {
    return json[0] < 'A' && json.find_first_not_of("+-.0123456789eE ") == json.npos;
}

std::string canonical_string(std::string_view json) {
    std::string text = "\"";
    for (size_t at = 1; at < json.size();) {
        if (json[at] == json[0]) return text + '\xFF';
        if (json[at] != '\\') {
            text += json[at++];
        } else if (at + 1 == json.size()) {
            break;
        } else if (json[at + 1] != 'u') {
            const size_t known = std::string_view("bfnrt").find(json[at + 1]);
            text += known == json.npos ? json[at + 1] : "\b\f\n\r\t"[known];
            at += 2;
        } else {
            const uint32_t unit = number_in(json.substr(at + 2, 4), 16);
            const bool is_pair = (unit & 0xFC00) == 0xD800;
            if ((at += is_pair ? 12 : 6) > json.size()) break;
            const uint32_t last = number_in(json.substr(at - 4, 4), 16);
            append_utf8(text, is_pair ? 0x10000 + ((unit & 0x3FF) << 10 | (last & 0x3FF)) : unit);
        }
    }
    return text;
}

std::string canonical_number(std::string_view json) {
    const size_t mark = std::min(json.find_first_of("eE"), json.size());
    const std::string_view tail = json.substr(std::min(json.find_first_of("0123456789", mark), json.size()));
    int64_t exponent = int64_t(number_in(tail, 10)) * (json.find('-', mark) == json.npos ? 1 : -1);
    std::string digits;
    bool in_fraction = false;
    for (const char c : json.substr(0, mark)) {
        in_fraction |= c == '.';
        if (c < '0' || c > '9') continue;
        exponent -= in_fraction;
        if (c != '0' || !digits.empty()) digits += c;
    }
    for (; !digits.empty() && digits.back() == '0'; exponent++) digits.pop_back();
    return digits.empty() ? "0" : (json[0] == '-' ? "-" : "") + digits + "e" + std::to_string(exponent);
}

}  // namespace

std::string canonical(std::string_view json) {
    if (json.empty()) return "";
    // Besides true, false and null, tool calls have bare keys, and strings in single quotes.
    if (json[0] == '"' || json[0] == '\'') return canonical_string(json);
    return is_number(json) ? canonical_number(json) : std::string(json.substr(0, json.find_last_not_of(' ') + 1));
}

Texts::Node Texts::with(const Node * node, const Node & leaf) {
    if (!node) return leaf;
    const bool side = node->text < leaf.text;
    Node parent = *node, child = with(node->sides[side].get(), leaf);
    if (child.rank > parent.rank) {
        parent.sides[side] = child.sides[!side];
        child.sides[!side] = std::make_shared<const Node>(std::move(parent));
        return child;
    }
    parent.sides[side] = std::make_shared<const Node>(std::move(child));
    return parent;
}

void Texts::add(const std::string & text) {
    if (has(text)) return;
    uint64_t rank = 0;
    for (const char byte : text) {
        rank = (rank + uint8_t(byte) + 1) * 0x9E3779B97F4A7C15u;
        rank ^= rank >> 29;
    }
    root = std::make_shared<const Node>(with(root.get(), {text, rank}));
    sum += rank;
}

const std::string * Texts::first_from(const std::string & text) const {
    const std::string * found = nullptr;
    for (const Node * node = root.get(); node; node = node->sides[node->text < text].get()) {
        if (node->text >= text) found = &node->text;
    }
    return found;
}

bool Texts::has(const std::string & text) const {
    const std::string * found = first_from(text);
    return found && *found == text;
}

bool Texts::has_prefix(const std::string & prefix) const {
    const std::string * found = first_from(prefix);
    return found && found->compare(0, prefix.size(), prefix) == 0;
}

bool Scope::operator<(const Scope & other) const {
    const auto key = [](const Scope & s) {
        return std::make_tuple(s.start, s.count, s.n_taken, s.slots, s.required, s.min, s.max, s.used.digest());
    };
    return key(*this) != key(other) ? key(*this) < key(other) : taken < other.taken;
}

bool Scope::allows(const Guard & guard) const {
    const uint64_t first = guard.numbers[0], second = guard.numbers[1];
    const auto has_room = [&](uint64_t more) { return max == UNBOUNDED || more + count + missing <= max; };
    switch (guard.kind) {
        case Guard::FREE:
        case Guard::TAKE:
            return first < slots && (first >= taken.size() || !taken[first]) && has_room(first >= required);
        case Guard::MORE:
            return missing || (n_taken < slots && has_room(1));
        case Guard::STEP:
            return has_room(1 + first) && count + 1 + second >= min;
        case Guard::DONE:
            return !missing && count >= min;
        default:
            return true;
    }
}

bool Scope::apply(const Guard & guard, std::string_view said) {
    const auto [first, second, third, fourth] = guard.numbers;
    if (guard.kind == Guard::OPEN) {
        // A string that counts its characters may be the scalar that the outer scope is reading.
        *this = {first, second, third, fourth, 0, 0, second, {}, start == NOWHERE ? guard.texts : used, start};
    } else if (guard.kind == Guard::BEGIN) {
        start = said.size();
    } else if (guard.kind == Guard::END) {
        const std::string text = canonical(scalar(said));
        if (used.has(text)) return false;
        used.add(text);
        start = NOWHERE;
    } else {
        // Without an upper bound all counts from `min` on are alike, and need no states of their own.
        count += max != UNBOUNDED || count < min;
        if (guard.kind == Guard::STEP) return true;
        taken.resize(std::max<size_t>(taken.size(), first + 1));
        taken[first] = true;
        n_taken++;
        missing -= first < required;
    }
    return true;
}

std::string_view Scope::scalar(std::string_view said) const {
    return said.substr(std::min(said.find_first_not_of(", \t\n", start), said.size()));
}

bool Scope::is_new(std::string_view said) const {
    if (start == NOWHERE || !used.digest()) return true;
    const std::string_view json = scalar(said);
    if (json.empty() || is_number(json)) return false;
    // Its first bytes mostly settle it, however long the string has grown.
    for (size_t length = 16;; length *= 4) {
        if (!used.has_prefix(canonical(json.substr(0, length)))) return true;
        if (length >= json.size()) return false;
    }
}

}  // namespace gbnf
