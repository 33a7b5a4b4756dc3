// Rerankers and other models that end in a classifier.
#include "classifier.h"
#include "shim.h"

#include "llama-model.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace {

// The tokenizers of RoBERTa and XLM-R give no token types, even where the model has a table of them.
bool is_wordpiece(const llama_model & model) {
    return llama_vocab_type(&model.vocab) == LLAMA_VOCAB_TYPE_WPM;
}

std::vector<float> read_row(const ggml_tensor * table, int64_t index) {
    std::vector<char> stored(table->nb[1]);
    std::vector<float> row(table->ne[0]);
    ggml_backend_tensor_get(table, stored.data(), index * stored.size(), stored.size());
    if (table->type == GGML_TYPE_F32) {
        std::memcpy(row.data(), stored.data(), stored.size());
    } else {
        const ggml_to_float_t to_float = ggml_get_type_traits(table->type)->to_float;
        shim::require(to_float, shim::failed, "The model's embeddings have a type that cannot be read.");
        to_float(stored.data(), row.data(), row.size());
    }
    return row;
}

}  // namespace

namespace shim {

void complete_classifier(llama_model & model) {
    // DistilBERT is stored as a BERT without token types, and its head has a ReLU in place of BERT's tanh.
    const bool is_distilbert = model.arch == LLM_ARCH_BERT && model.cls && !model.type_embd && is_wordpiece(model);
    if (is_distilbert && !model.gguf_kv.count("bert.classifier.activation")) {
        model.hparams.act_cls = GGML_UNARY_OP_RELU;
    }
}

SecondText::SecondText(const llama_context * context) : model(*llama_get_model(context)) {
    const bool has_types = model.type_embd && model.type_embd->ne[1] > 1 && is_wordpiece(model);
    if (has_types && llama_pooling_type(context) == LLAMA_POOLING_TYPE_RANK) {
        const std::vector<float> first = read_row(model.type_embd, 0);
        shift = read_row(model.type_embd, 1);
        std::transform(shift.begin(), shift.end(), first.begin(), shift.begin(), std::minus<>());
    }
}

int32_t SecondText::start(const llama_token * tokens, int32_t n_tokens) const {
    if (shift.empty()) {
        return n_tokens;
    }
    const auto separator = std::find(tokens, tokens + n_tokens, llama_vocab_sep(&model.vocab)) - tokens;
    return std::min<int32_t>(separator + 1, n_tokens);
}

llama_embd SecondText::embedding(llama_token token) {
    require(token >= 0 && token < model.tok_embd->ne[1], invalid_token, "A token id is outside the vocabulary.");
    row = read_row(model.tok_embd, token);
    std::transform(row.begin(), row.end(), shift.begin(), row.begin(), std::plus<>());
    return {row.data(), 1, row.size()};
}

}  // namespace shim

// How many scores rank pooling yields, or 0 if the model has no head for it.
SHIM_API int64_t shim_model_rank_scores(const llama_model * model) {
    // Without `cls_out`, a wide `cls` is the hidden layer of some other head.
    return model->cls_out || (model->cls && model->cls->ne[1] == 1) ? llama_model_n_cls_out(model) : 0;
}

// Whether the file ends in a reranker's head and names no pooling. Other architectures use these tensors otherwise.
SHIM_API int64_t shim_model_implies_ranking(const llama_model * model) {
    const llm_arch ranking[] = {LLM_ARCH_BERT,     LLM_ARCH_JINA_BERT_V2, LLM_ARCH_MODERN_BERT,
                                LLM_ARCH_NEO_BERT, LLM_ARCH_QWEN3,        LLM_ARCH_QWEN3VL};
    return std::count(std::begin(ranking), std::end(ranking), model->arch) && shim_model_rank_scores(model) &&
           model->hparams.pooling_type == LLAMA_POOLING_TYPE_UNSPECIFIED && !model->hparams.n_layer_decision;
}

// llama.cpp's converter drops the layer between BERT and its classifier.
SHIM_API int64_t shim_model_lacks_pooler(const llama_model * model) {
    return model->arch == LLM_ARCH_BERT && model->cls_out && !model->cls;
}
