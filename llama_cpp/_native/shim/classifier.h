#pragma once

#include "llama.h"

#include <vector>

namespace shim {

// Corrects what the file of a classifier does not say. Call it before the model has a context.
void complete_classifier(llama_model & model);

// BERT marks the second text of a pair with token type 1, and llama.cpp adds type 0 to every token.
// So the second text goes in as embeddings, which hold the difference.
class SecondText {
  public:
    explicit SecondText(const llama_context * context);

    // The index at which a sequence's second text begins, or `n_tokens` if it has none.
    int32_t start(const llama_token * tokens, int32_t n_tokens) const;

    // Valid until the next call.
    llama_embd embedding(llama_token token);

  private:
    const llama_model & model;
    std::vector<float> shift;  // empty unless the context scores pairs with token types
    std::vector<float> row;
};

}  // namespace shim
