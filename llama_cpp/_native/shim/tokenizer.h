#pragma once

#include "llama.h"

#include <string_view>
#include <vector>

namespace shim {

// What llama_tokenize gives, in near-linear time. A Watch stops it.
std::vector<llama_token> tokenize(const llama_model * model, std::string_view text, bool add_special,
                                  bool parse_special);

// Parts of `text` with few special tokens in each. Tokenized one by one, they give the tokens of the whole.
std::vector<std::string_view> split_at_special_tokens(const llama_model * model, std::string_view text,
                                                      bool parse_special);

}  // namespace shim
