// Opens llama.cpp's grammar and parser of tool calls to our own rules for the arguments.
//
// llama.cpp is given a stand-in for each tool's schema, in which nothing is required and the last two arguments are
// placeholders: one for text and one for JSON. They show how a family writes an argument.
#pragma once

#include <string>

#include "peg-parser.h"

namespace arguments {

struct Syntax {
    std::string name = "json";  // or "tags", "xml", "gemma" or "python"
    // With "tags", GBNF for one argument. \1 stands for its name, and \2...\3 for its value and the text that ends it.
    // With "gemma", the first is the quotation mark.
    std::string text_form, json_form;
};

// Lets `parser` read arguments in any order, and makes `grammar`, a copy of it, refer to a rule "tool-N-arguments" for
// each tool, unless it has a rule "tool-N-schema". A call of no particular tool has "tool-any-name" and
// "tool-any-arguments" in one rule.
Syntax open(common_peg_arena & parser, common_peg_arena & grammar);

// The grammar allows white space before the tag that ends a call, and some parsers do not.
void allow_space_before_closing(common_peg_arena & parser);

}  // namespace arguments
