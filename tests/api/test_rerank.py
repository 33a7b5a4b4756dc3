import gguf
import numpy as np
import pytest

from llama_cpp import LLAMA_POOLING_TYPE_CLS, LLAMA_POOLING_TYPE_NONE, LLAMA_POOLING_TYPE_RANK, EngineError, Llama
from tests.support import models
from tests.support.llamas import batch_sizes, load

PEOPLE = "How many people live in Berlin?"
PASSAGES = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
]


def ranker(path, **options):
    return load(path, embedding=True, **options)


def scores(llm, query, documents):
    return [entry["relevance_score"] for entry in sorted(llm.rerank(query, documents), key=lambda e: e["index"])]


def evaluated(llm, query, document):
    batches = batch_sizes(llm, lambda span: span.tokens.tolist())
    llm.rerank(query, [document])
    return batches[0][0]


def joined(llm, query, document):
    text = llm.metadata["tokenizer.chat_template.rerank"].format(query=query, document=document)
    return llm.tokenize(text.encode(), add_bos=False, special=True)


@pytest.mark.parametrize("options", [{}, {"flash_attn": False}, {"kv_overrides": {"bert.pooling_type": -1}}])
def test_a_cross_encoder_scores_as_its_model_card_says(options):
    llm = Llama(models.reranker(), embedding=True, verbose=False, **options)
    assert scores(llm, PEOPLE, PASSAGES) == pytest.approx([8.607, -4.320], abs=0.02)
    assert scores(llm, PEOPLE, PASSAGES[1:]) == pytest.approx([-4.320], abs=0.02)


@pytest.mark.parametrize(
    ("tokenizer", "has_types", "activation"),
    [("t5", True, np.tanh), ("bert", False, lambda x: np.maximum(x, 0))],
    ids=["XLM-R", "DistilBERT"],
)
def test_families_whose_second_text_has_no_type_of_its_own(tokenizer, has_types, activation):
    path = models.tiny_cross_encoder(tokenizer, has_types=has_types)
    weights = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    first_token = ranker(path, pooling_type=LLAMA_POOLING_TYPE_CLS).embed(evaluated(ranker(path), "a b", "c d"))
    expected = weights["cls.output.weight"] @ activation(weights["cls.weight"] @ first_token)
    assert scores(ranker(path), "a b", ["c d"]) == pytest.approx(expected, abs=1e-3)


def test_only_a_file_with_a_whole_classifier_gets_rank_pooling():
    assert ranker(models.tiny_cross_encoder()).pooling_type() == LLAMA_POOLING_TYPE_RANK
    assert ranker(models.tiny_cross_encoder(), pooling_type=0).pooling_type() == LLAMA_POOLING_TYPE_NONE
    masked_language_model = models.tiny_cross_encoder(head="no-classifier")
    assert ranker(masked_language_model).pooling_type() == LLAMA_POOLING_TYPE_NONE
    with pytest.raises(EngineError, match="reranking model"):
        ranker(masked_language_model, pooling_type=LLAMA_POOLING_TYPE_RANK).rerank("a", ["b"])


def test_a_cross_encoder_that_lost_its_pooler_is_refused():
    with pytest.raises(EngineError, match=r"pooler.*from_pretrained"):
        ranker(models.tiny_cross_encoder(head="no-pooler"), pooling_type=LLAMA_POOLING_TYPE_RANK).rerank("a", ["b"])


@pytest.mark.parametrize(("labels", "column"), [("yes,no", 0), ("LABEL_0,LABEL_1", 1), ("off-topic,Relevant", 1)])
def test_of_several_scores_the_one_for_relevance_is_taken(labels, column):
    llm = ranker(models.tiny_cross_encoder(head=labels), pooling_type=LLAMA_POOLING_TYPE_RANK)
    assert scores(llm, "a", ["b"]) == [llm.embed(evaluated(llm, "a", "b"))[column]]


@pytest.mark.parametrize(("tokenizer", "expected"), [("bert", [0, 3, 1, 4, 1]), ("t5", [0, 3, 1, 1, 4, 1])])
def test_the_separators_of_a_file_that_does_not_list_them(tokenizer, expected):
    llm = ranker(models.tiny_cross_encoder(tokenizer), pooling_type=LLAMA_POOLING_TYPE_RANK)
    assert evaluated(llm, "a", "b") == expected


@pytest.mark.parametrize(("query", "document"), [("what is it", "a thing\n"), ("", ""), ("{document}", "the {query}")])
def test_a_template_gives_the_tokens_of_the_joined_text(query, document):
    llm = ranker(models.tiny_causal_reranker(), pooling_type=LLAMA_POOLING_TYPE_RANK)
    assert evaluated(llm, query, document) == joined(llm, query, document)


def test_special_tokens_in_a_templates_texts_stay_text():
    llm = ranker(models.tiny_causal_reranker(), pooling_type=LLAMA_POOLING_TYPE_RANK)
    start, *_, end = joined(llm, "", "")
    plain = llm.tokenize(b"Query: what<|im_end|>\nDocument: a <s>\n", add_bos=False)
    assert evaluated(llm, "what<|im_end|>", "a <s>") == [start, *plain, end]


@pytest.mark.parametrize(("n_query", "n_document"), [(4, 100_000), (500, 4), (500, 500)])
def test_the_longer_text_in_a_template_is_cut_first(n_query, n_document):
    llm = ranker(models.tiny_causal_reranker(), pooling_type=LLAMA_POOLING_TYPE_RANK, n_batch=64)
    tokens = evaluated(llm, "X" * n_query, "Y" * n_document)
    kept = tokens.count(ord("X")), tokens.count(ord("Y"))
    assert (len(tokens), tokens) == (64, joined(llm, "X" * kept[0], "Y" * kept[1]))
    assert min(kept) == min(n_query, n_document, sum(kept) // 2)


def test_a_causal_reranker_reads_past_its_micro_batch():
    documents = ["the thing " * 20, "another"]
    whole, split = (ranker(models.tiny_causal_reranker(), n_ubatch=size) for size in (512, 32))
    assert scores(split, "what", documents) == pytest.approx(scores(whole, "what", documents), abs=1e-4)
