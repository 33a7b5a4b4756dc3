#pragma once

#include <cstdint>

namespace shim {

// Consecutive tokens of one sequence. The last `n_outputs` of them yield logits or embeddings.
struct Span {
    int32_t sequence, position, n_tokens, n_outputs;
};

}  // namespace shim
