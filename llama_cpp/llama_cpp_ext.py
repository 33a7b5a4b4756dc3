"""Functions that llama.cpp once kept out of llama.h. They are in `llama_cpp.llama_cpp` too."""

from .llama_cpp import (
    llama_get_ctx_other,
    llama_get_embeddings_nextn,
    llama_get_embeddings_nextn_ith,
    llama_set_embeddings_nextn,
    llama_set_nextn_layer_offset,
)

__all__ = [
    "llama_get_ctx_other",
    "llama_get_embeddings_nextn",
    "llama_get_embeddings_nextn_ith",
    "llama_set_embeddings_nextn",
    "llama_set_nextn_layer_offset",
]
