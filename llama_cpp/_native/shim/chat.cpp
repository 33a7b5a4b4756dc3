// llama.cpp's chat code: templates in, and prompts, grammars and parsed replies out. All of it as JSON.
//
// common_chat_session is left out on purpose: it aborts when it is fed out of turn, and parsing needs no state.
#include <algorithm>
#include <memory>
#include <mutex>

#include "arguments.h"
#include "chat-peg-parser.h"
#include "chat.h"
#include "json-schema-to-grammar.h"
#include "llama.h"
#include "log.h"
#include "shim.h"

using shim::guarded;
using json = common_json;

namespace {

// The reply as a parser wants it: the first byte of each of its special tokens carries that token's id.
common_chat_input marked(const std::string & text, const llama_token * tokens, size_t count,
                         const common_peg_tokens & specials) {
    common_chat_input input(text);
    for (size_t at = 0; at < text.size(); at++) {
        if ((text[at] & 0xC0) != 0x80) {
            input.tokens[at] = INT32_MAX;  // some ordinary token begins here
        }
    }
    size_t cursor = 0;
    for (size_t index = 0; index < count; index++) {
        const auto special = specials.tokens.find(tokens[index]);
        if (special == specials.tokens.end() || special->second.text.empty()) {
            continue;
        }
        const size_t at = text.find(special->second.text, cursor);
        if (at != std::string::npos) {
            cursor = at + special->second.text.size();
            std::fill(input.tokens.begin() + at, input.tokens.begin() + cursor, LLAMA_TOKEN_NULL);
            input.tokens[at] = tokens[index];
        }
    }
    return input;
}

// llama.cpp's grammar for a required call admits any text before it. A model that would rather talk is then
// forbidden to stop, and runs on to the end of the context.
void limit_content(common_peg_arena & parser, const std::string & gbnf) {
    for (common_peg_parser_id id = 0; id < parser.size(); id++) {
        const auto * node = std::get_if<common_peg_tag_parser>(&parser.get(id));
        if (node && node->tag == common_chat_peg_builder::CONTENT) {
            parser.get(id) = common_peg_gbnf_parser{node->child, gbnf};
        }
    }
}

// For the templates that wrap each JSON call in tags, llama.cpp repeats the calls whatever parallel_tool_calls says.
void forbid_second_call(common_peg_arena & parser) {
    if (!parser.has_rule("tool-calls")) {
        return;
    }
    const auto * rule = std::get_if<common_peg_rule_parser>(&parser.get(parser.get_rule("tool-calls")));
    auto * calls = rule ? std::get_if<common_peg_repetition_parser>(&parser.get(rule->child)) : nullptr;
    if (calls) {
        calls->max_count = 1;
    }
}

// The listed ones leave out tokens that the family's own vocabulary shows anyway.
std::vector<std::string> markers(const common_chat_params & applied) {
    std::vector<std::string> found = applied.preserved_tokens;
    for (common_peg_parser_id id = 0; id < applied.parser.size(); id++) {
        if (const auto * token = std::get_if<common_peg_token_parser>(&applied.parser.get(id))) {
            found.push_back(token->piece);
        }
    }
    return found;
}

// What may stand before a required call: a prefill and the rest of its line. Empty if the prefill has markup, with
// which it may have begun the call.
std::string words_before_call(const common_chat_params & applied, const common_chat_templates_inputs & inputs) {
    const bool continues = inputs.continue_final_message != COMMON_CHAT_CONTINUATION_NONE && !inputs.messages.empty();
    const std::string words = continues ? inputs.messages.back().render_content() : "";
    if (words.empty()) {
        return "space";
    }
    const auto all = markers(applied);
    const auto is_written = [&](const std::string & marker) { return words.find(marker) != std::string::npos; };
    if (words.front() == '{' || std::any_of(all.begin(), all.end(), is_written)) {
        return "";
    }
    return "((" + gbnf_format_literal(words) + R"( [^\n<>\[{]{0,200})? space))";
}

bool has_trigger_rules(const common_peg_arena & parser) {
    for (common_peg_parser_id id = 0; id < parser.size(); id++) {
        const auto * rule = std::get_if<common_peg_rule_parser>(&parser.get(id));
        if (rule && rule->trigger) {
            return true;
        }
    }
    return false;
}

// Corrects the parser and the grammar of a reply that may call tools.
arguments::Syntax adjust_calls(common_chat_params & applied, const common_chat_templates_inputs & inputs) {
    if (applied.grammar.empty() || !inputs.json_schema.empty()) {
        return {};
    }
    common_peg_arena grammar = applied.parser;
    const arguments::Syntax syntax = arguments::open(applied.parser, grammar);
    arguments::allow_space_before_closing(applied.parser);
    if (!inputs.parallel_tool_calls) {
        forbid_second_call(grammar);
    }
    const bool from_start = inputs.tool_choice == COMMON_CHAT_TOOL_CHOICE_REQUIRED && !applied.grammar_lazy;
    if (const std::string words = from_start ? words_before_call(applied, inputs) : ""; !words.empty()) {
        limit_content(grammar, words);
    }
    const bool lazy = !from_start && has_trigger_rules(grammar);
    applied.grammar = build_grammar([&](const auto & builder) { grammar.build_grammar(builder, lazy); });
    return syntax;
}

common_chat_templates_inputs read_inputs(const json & request) {
    common_chat_templates_inputs inputs;
    inputs.messages = common_chat_msgs_parse_oaicompat(request.at("messages"));
    inputs.tools = common_chat_tools_parse_oaicompat(request.at("tools"));
    inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(request.at("tool_choice"));
    inputs.parallel_tool_calls = request.at("parallel_tool_calls").get<bool>();
    inputs.add_generation_prompt = request.at("add_generation_prompt").get<bool>();
    inputs.enable_thinking = request.at("enable_thinking").get<bool>();
    inputs.continue_final_message = common_chat_continuation_parse(request.at("prefill"));
    inputs.reasoning_format = COMMON_REASONING_FORMAT_AUTO;
    inputs.chat_template_kwargs["actual_eos_token"] = request.at("eos").dump();
    if (!request.at("schema").is_null()) {
        inputs.json_schema = request.at("schema").dump();
    }
    for (const auto & [name, value] : request.at("variables").items()) {
        inputs.chat_template_kwargs[name] = value.dump();
    }
    return inputs;
}

json trigger_patterns(const std::vector<common_grammar_trigger> & triggers) {
    json patterns = json::array();
    for (const auto & trigger : triggers) {
        switch (trigger.type) {
            case COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN:
                patterns.push_back(trigger.value);
                break;
            case COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL:
                patterns.push_back("^(?:" + trigger.value + ")$");
                break;
            default:
                patterns.push_back(regex_escape(trigger.value));
        }
    }
    return patterns;
}

const llama_vocab * tokenizing_vocab(const llama_model * model) {
    const llama_vocab * vocab = llama_model_get_vocab(model);
    shim::require(llama_vocab_type(vocab) != LLAMA_VOCAB_TYPE_NONE, shim::failed, "the model has no tokenizer");
    return vocab;
}

}  // namespace

// The texts of the tokens that tokenizing reads as plain text unless it is told to parse special ones.
SHIM_API int64_t shim_control_tokens(const llama_model * model) {
    return guarded([&] {
        const llama_vocab * vocab = tokenizing_vocab(model);
        json texts = json::array();
        for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
            if (llama_vocab_get_attr(vocab, token) & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN)) {
                texts.push_back(llama_vocab_get_text(vocab, token));
            }
        }
        return shim::return_text(texts.dump_safe());
    });
}

// Returns the template's capabilities.
SHIM_API int64_t shim_chat_template_new(common_chat_templates ** out, const llama_model * model, const char * text) {
    return guarded([&] {
        static std::once_flag silenced;
        std::call_once(silenced, common_log_set_verbosity_thold, -1);

        const json request = json::parse(text);
        // The analysis takes an EOS that follows a call for part of the call (Mistral Small 3.2), so it sees none.
        const std::string source =
            "{% set eos_token = actual_eos_token | default('') %}{{ '' }}" + request.at("source").get<std::string>();
        // Without the model, the prompt keeps the BOS that the template writes, as it does under Jinja2.
        auto templates = common_chat_templates_init(nullptr, source, request.at("bos"), "");
        common_chat_templates_set_specials(templates.get(), common_peg_tokens(tokenizing_vocab(model)));
        *out = templates.release();
        return shim::return_text(common_chat_templates_get_caps(*out).dump_safe());
    });
}

SHIM_API int64_t shim_chat_template_free(common_chat_templates * templates) {
    return guarded([&] { common_chat_templates_free(templates); });
}

// Makes the parser of the reply, and returns the prompt and how to sample.
SHIM_API int64_t shim_chat_apply(common_chat_parser_params ** out, const common_chat_templates * templates,
                                 const llama_model * model, const char * text) {
    return guarded([&] {
        const llama_vocab * vocab = tokenizing_vocab(model);
        const common_chat_templates_inputs inputs = read_inputs(json::parse(text));
        common_chat_params applied = common_chat_templates_apply(templates, inputs);
        // It is found by comparing two prompts. After a reply, gpt-oss's part inside "<|end|>" and "<|return|>".
        if (const std::string_view rest = "end|><|start|>"; applied.generation_prompt.rfind(rest, 0) == 0) {
            applied.generation_prompt.erase(0, rest.find('<'));
        }
        const arguments::Syntax syntax = adjust_calls(applied, inputs);
        const json result = {
            {"prompt", applied.prompt.str()},
            {"generation_prompt", applied.generation_prompt},
            {"grammar", applied.grammar},
            {"syntax", syntax.name},
            {"text_form", syntax.text_form},
            {"json_form", syntax.json_form},
            {"triggers", applied.grammar_lazy ? trigger_patterns(applied.grammar_triggers) : json::array()},
            {"markers", markers(applied)},
            {"stops", applied.additional_stops},
            {"thinking_start", applied.thinking_start_tag},
            {"thinking_ends", applied.thinking_end_tags},
        };

        auto parser = std::make_unique<common_chat_parser_params>(applied);
        parser->parser = std::move(applied.parser);
        const llama_tokens cue = common_tokenize(vocab, applied.generation_prompt, false, true);
        parser->generation_prompt = marked(applied.generation_prompt, cue.data(), cue.size(), parser->parser.tokens());
        *out = parser.release();
        return shim::return_text(result.dump_safe());
    });
}

SHIM_API int64_t shim_chat_parser_free(common_chat_parser_params * parser) {
    return guarded([&] { delete parser; });
}

// Returns the message, or null for a reply that does not fit the parser.
SHIM_API int64_t shim_chat_parse(const common_chat_parser_params * parser, const char * text, int64_t size,
                                 const llama_token * tokens, int64_t count, bool complete) {
    return guarded([&] {
        common_chat_msg message;
        try {
            const auto input = marked(std::string(text, size), tokens, count, parser->parser.tokens());
            message = common_chat_parse(input, !complete, *parser);
        } catch (const std::bad_alloc &) {
            throw;
        } catch (const std::exception &) {
            return shim::return_text("null");
        }
        json calls = json::array();
        for (const auto & call : message.tool_calls) {
            calls.push_back(json{{"name", call.name}, {"arguments", call.arguments}, {"id", call.id}});
        }
        const json result = {{"content", message.content}, {"reasoning", message.reasoning_content}, {"calls", calls}};
        return shim::return_text(result.dump_safe());
    });
}
