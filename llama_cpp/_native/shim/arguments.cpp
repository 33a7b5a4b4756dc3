#include "arguments.h"

#include <optional>
#include <vector>

#include "chat-peg-parser.h"
#include "json-schema-to-grammar.h"

namespace arguments {
namespace {

using Id = common_peg_parser_id;
using Tags = common_chat_peg_builder;

// The same as in _native/chat.py.
constexpr const char * TEXT_PLACEHOLDER = "__any_text__";
constexpr const char * JSON_PLACEHOLDER = "__any_json__";

template <class Kind> const Kind * as(const common_peg_arena & arena, Id id) {
    return std::get_if<Kind>(&arena.get(id));
}

// Passes over the nodes that match just what their child does.
Id bare(const common_peg_arena & arena, Id id) {
    if (const auto * rule = as<common_peg_rule_parser>(arena, id)) return bare(arena, rule->child);
    if (const auto * atomic = as<common_peg_atomic_parser>(arena, id)) return bare(arena, atomic->child);
    return id;
}

bool has_tag(const common_peg_arena & arena, Id id, const char * name) {
    const auto * tag = as<common_peg_tag_parser>(arena, bare(arena, id));
    return tag && tag->tag == name;
}

bool is_argument(const common_peg_arena & arena, Id id) {
    const auto * sequence = as<common_peg_sequence_parser>(arena, bare(arena, id));
    return has_tag(arena, sequence && !sequence->children.empty() ? sequence->children.back() : id, Tags::TOOL_ARG);
}

// The choice among a tool's arguments, if that is what `repeated` is but for white space.
std::optional<Id> choice_of_arguments(const common_peg_arena & arena, Id repeated) {
    const auto * sequence = as<common_peg_sequence_parser>(arena, repeated);
    for (const Id id : sequence ? sequence->children : std::vector<Id>{repeated}) {
        const auto * choice = as<common_peg_choice_parser>(arena, id);
        if (choice && choice->children.size() >= 2 && is_argument(arena, choice->children.back())) return id;
    }
    return std::nullopt;
}

// Writes the GBNF of one argument, and notes where its name is.
struct Writer {
    const common_peg_arena & arena;
    Id choice, chosen;
    std::optional<Id> name{}, after_name{};

    std::string text_of(Id id) const {
        id = bare(arena, id);
        if (const auto * tag = as<common_peg_tag_parser>(arena, id)) return text_of(tag->child);
        if (const auto * literal = as<common_peg_literal_parser>(arena, id)) return literal->literal;
        const auto * until = as<common_peg_until_parser>(arena, id);
        return until && !until->branches.empty() ? text_of(until->branches[0].delimiter) : "";
    }

    std::string joined(const std::vector<Id> & ids, const char * separator) {
        std::string text;
        for (const Id id : ids) text += (text.empty() ? "(" : separator) + write(id);
        return text.empty() ? text : text + ")";
    }

    std::string write(Id id) {
        id = bare(arena, id == choice ? chosen : id);
        if (const auto * tag = as<common_peg_tag_parser>(arena, id)) {
            if (tag->tag == Tags::TOOL_ARG_STRING_VALUE) return "\2" + text_of(id) + "\3";
            if (tag->tag == Tags::TOOL_ARG_VALUE) return "\2\3";
            if (tag->tag != Tags::TOOL_ARG_NAME) return write(tag->child);
            name = tag->child;
            return "\1";
        }
        if (const auto * literal = as<common_peg_literal_parser>(arena, id)) {
            if (name && !after_name && !literal->literal.empty()) after_name = id;
            return gbnf_format_literal(literal->literal);
        }
        if (const auto * token = as<common_peg_token_parser>(arena, id)) {
            return "<[" + std::to_string(token->token) + "]>";
        }
        if (const auto * sequence = as<common_peg_sequence_parser>(arena, id)) return joined(sequence->children, " ");
        if (const auto * options = as<common_peg_choice_parser>(arena, id)) return joined(options->children, " | ");
        if (const auto * maybe = as<common_peg_repetition_parser>(arena, id)) return "(" + write(maybe->child) + ")?";
        if (const auto * gbnf = as<common_peg_gbnf_parser>(arena, id)) {
            return arena.has_rule(gbnf->grammar) ? write(arena.get_rule(gbnf->grammar)) : gbnf->grammar;
        }
        if (const auto * until = as<common_peg_until_parser>(arena, id)) {
            // Without content it passes over an attribute, such as the name of a type.
            return until->include ? joined({until->content, until->branches[0].delimiter}, " ") : "[^<]{0,64}";
        }
        return as<common_peg_space_parser>(arena, id) ? "sp" : "";
    }

    bool found(const char * placeholder) const { return after_name && text_of(*name) == placeholder; }
};

void read_any_name(common_peg_arena & parser, const Writer & argument) {
    common_peg_chars_parser name{"[^<]", {}, true, 1, -1};
    for (const unsigned char end : {argument.text_of(*argument.after_name)[0], '<', ')', '\n'}) {
        name.ranges.push_back({end, end});
    }
    parser.get(*argument.name) = name;
}

std::string rule_of(size_t tool) { return "tool-" + std::to_string(tool); }

// The first node under `id` that has the tag.
std::optional<Id> find(const common_peg_arena & arena, Id id, const char * name) {
    id = bare(arena, id);
    if (const auto * tag = as<common_peg_tag_parser>(arena, id)) {
        return tag->tag == name ? id : find(arena, tag->child, name);
    }
    if (const auto * sequence = as<common_peg_sequence_parser>(arena, id)) {
        for (const Id child : sequence->children) {
            if (const auto found = find(arena, child, name)) return found;
        }
    }
    return std::nullopt;
}

// Keeps a child, so that the rules and tokens which it names stay in the grammar.
void refer(common_peg_arena & grammar, Id tag, const std::string & rule) {
    grammar.get(tag) = common_peg_gbnf_parser{as<common_peg_tag_parser>(grammar, tag)->child, rule};
}

// For each tool, finds the loop over its arguments.
Syntax open_loops(common_peg_arena & parser, common_peg_arena & grammar) {
    Syntax syntax;
    size_t tool = 0;
    for (Id id = 0; id < parser.size(); id++) {
        const auto * repeated = as<common_peg_repetition_parser>(parser, id);
        const auto choice = repeated ? choice_of_arguments(parser, repeated->child) : std::nullopt;
        if (!choice) continue;
        const auto last = as<common_peg_choice_parser>(parser, *choice)->children.end();
        Writer text{parser, *choice, last[-2]}, json{parser, *choice, last[-1]};
        const Syntax found{"tags", text.write(repeated->child), json.write(repeated->child)};
        if (!text.found(TEXT_PLACEHOLDER) || !json.found(JSON_PLACEHOLDER)) continue;
        syntax = found;
        if (found.text_form.find(TEXT_PLACEHOLDER) != std::string::npos) {
            syntax.name = "xml";  // the closing tag repeats the name
        } else {
            read_any_name(parser, text);
            read_any_name(parser, json);
        }

        const std::string rule = rule_of(tool++);
        grammar.get(id) = common_peg_gbnf_parser{repeated->child, rule + "-arguments"};
        // Where no argument is required, llama.cpp holds a call back until it is whole.
        if (parser.has_rule(rule)) {
            auto & call = std::get<common_peg_rule_parser>(parser.get(parser.get_rule(rule)));
            call.child = bare(parser, call.child);
        }
    }
    return syntax;
}

}  // namespace

Syntax open(common_peg_arena & parser, common_peg_arena & grammar) {
    Syntax syntax = open_loops(parser, grammar);
    if (parser.has_rule("tool-undeclared")) {
        syntax.name = "python";
        std::get<common_peg_rule_parser>(grammar.get(grammar.get_rule("tool-undeclared"))).child = grammar.get_rule("tool-0");
    } else if (parser.has_rule("gemma4-dict")) {
        const Id string = bare(parser, parser.get_rule("gemma4-string"));
        const auto * parts = as<common_peg_sequence_parser>(parser, as<common_peg_tag_parser>(parser, string)->child);
        syntax = {"gemma", Writer{parser, string, string}.write(parts->children.front()), ""};
    } else if (syntax.name != "json") {
        return syntax;
    }
    const auto unchecked = [&](Id call) {
        const auto tag = find(grammar, call, Tags::TOOL_ARGS);
        return tag && !as<common_peg_schema_parser>(grammar, as<common_peg_tag_parser>(grammar, *tag)->child) ? tag : std::nullopt;
    };
    for (size_t tool = 0; grammar.has_rule(rule_of(tool)); tool++) {
        if (const auto tag = unchecked(grammar.get_rule(rule_of(tool)))) {
            refer(grammar, *tag, rule_of(tool) + "-arguments");
            if (syntax.name == "python") {  // its parser insists on an argument
                parser.get(*tag) = common_peg_repetition_parser{as<common_peg_tag_parser>(parser, *tag)->child, 0, 1};
            }
        }
    }
    if (!grammar.has_rule("tool-0") && grammar.has_rule("tool-call")) {
        const Id call = grammar.get_rule("tool-call");
        if (const auto name = find(grammar, call, Tags::TOOL_NAME), tag = unchecked(call); name && tag) {
            refer(grammar, *name, "tool-any-name");
            refer(grammar, *tag, "tool-any-arguments");
        }
    }
    return syntax;
}

void allow_space_before_closing(common_peg_arena & parser) {
    Id space = 0;
    while (space < parser.size() && !as<common_peg_space_parser>(parser, space)) space++;
    for (Id id = 0; space < parser.size() && id < parser.size(); id++) {
        auto * sequence = std::get_if<common_peg_sequence_parser>(&parser.get(id));
        if (!sequence || sequence->children.empty() || !has_tag(parser, sequence->children.back(), Tags::TOOL_CLOSE)) {
            continue;
        }
        const Id closing = as<common_peg_tag_parser>(parser, bare(parser, sequence->children.back()))->child;
        const auto * peek = as<common_peg_and_parser>(parser, closing);
        const auto * tag = peek ? as<common_peg_literal_parser>(parser, peek->child) : nullptr;
        if (tag && tag->literal.find_first_of(" \t\n") != 0) {
            sequence->children.insert(sequence->children.end() - 1, space);
        }
    }
}

}  // namespace arguments
