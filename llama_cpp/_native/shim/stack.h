#pragma once

#include <functional>
#include <string_view>

namespace shim {

// The most bytes of `text` that one match of a pre-tokenizer's pattern can span.
size_t longest_stretch(std::string_view text);

// Runs `tokenize` on a stack that holds such a match. It may run on another thread; its exception is passed on.
void with_stack_for(size_t stretch, const std::function<void()> & tokenize);

}  // namespace shim
