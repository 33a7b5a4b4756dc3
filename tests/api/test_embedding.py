import numpy as np
import pytest

import llama_cpp
from llama_cpp import ContextLengthError, EngineError, Llama, LlamaTokenizer
from llama_cpp.llama_embedding import NORM_MODE_MAX_INT16, NORM_MODE_TAXICAB, LlamaEmbedding
from tests.support import models
from tests.support.llamas import letters, load, say

TEXTS = ["A cat sits on the mat.", "Stocks fell.", "A kitten lies on a rug, fast asleep in the sun."]
PEOPLE = "How many people live in Berlin?"
DOCUMENTS = ["Cats sleep a lot.", "Berlin has 3.5 million inhabitants.", "Berlin is known for its museums."]


def minilm(**options):
    return Llama(models.minilm(), embedding=True, verbose=False, **options)


def test_similar_texts_lie_close():
    vectors = minilm().embed(TEXTS, normalize=True, as_numpy=True)
    assert (vectors.shape, vectors.dtype) == ((3, 384), np.float32)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert vectors[0] @ vectors[2] > vectors[0] @ vectors[1] + 0.3


@pytest.mark.parametrize("pooling", ["NONE", "MEAN", "CLS", "LAST"])
@pytest.mark.parametrize("model", [models.minilm, models.tiny, models.tiny_recurrent])
def test_each_of_a_list_equals_the_text_embedded_alone(model, pooling):
    llm = load(model(), embedding=True, pooling_type=getattr(llama_cpp, f"LLAMA_POOLING_TYPE_{pooling}"))
    for text, vectors in zip(TEXTS, llm.embed(TEXTS), strict=True):
        assert np.ndim(vectors) == (2 if pooling == "NONE" else 1)
        np.testing.assert_allclose(vectors, llm.embed(text), atol=2e-2)


def test_more_tokens_than_one_micro_batch_and_no_input_at_all():
    llm = minilm(n_ctx=1024, n_batch=1024)
    assert np.shape(llm.embed([f"{word} " * 248 for word in ("cat", "dog", "sun")])) == (3, 384)
    assert llm.embed([]) == llm.create_embedding([])["data"] == []


def test_an_over_long_text_keeps_its_separator_and_warns_once(caplog):
    llm = minilm(n_batch=64, verbosity=2)
    caplog.clear()
    vectors, count = llm.embed(["cat " * 100, "cat " * 200], return_count=True)
    assert [record.message for record in caplog.records] == ["2 of 2 inputs were cut to 64 tokens (n_batch)."]
    assert count == 128
    assert vectors[0] == pytest.approx(llm.embed("cat " * 62), abs=1e-3)
    with pytest.raises(ContextLengthError, match="exceed batch size of 64"):
        llm.embed("cat " * 100, truncate=False)


def test_only_the_start_of_a_huge_text_is_tokenized():
    class Counting(LlamaTokenizer):
        def tokenize(self, text, *options):
            sizes.append(len(text))
            return super().tokenize(text, *options)

    sizes, start = [], " " * 10_000 + " ".join(DOCUMENTS * 30)
    book = start + " and so on" * 100_000
    embedder, reranker = minilm(), Llama(models.reranker(), embedding=True, verbose=False)
    whole = embedder.embed(embedder.tokenize(start.encode())), reranker.rerank(PEOPLE, [start])
    embedder.tokenizer_, reranker.tokenizer_ = Counting(embedder), Counting(reranker)
    assert (embedder.embed(book), reranker.rerank(PEOPLE, [book])) == whole
    assert len(start) < sum(sizes) < len(book) / 10


def test_a_huge_text_keeps_a_closing_token_that_is_typed_in_it():
    class Literal(LlamaTokenizer):
        def tokenize(self, text, *_):
            return super().tokenize(text, False, True)

    llm = minilm()
    llm.tokenizer_ = Literal(llm)
    assert llm.embed("cat " * 10_000 + "[SEP]") == llm.embed("cat " * 511 + "[SEP]")


def test_token_ids_are_taken_as_they_are():
    llm = minilm()
    ids = llm.tokenize(TEXTS[0].encode())
    assert (
        llm.embed(ids)
        == llm.embed([ids])[0]
        == llm.create_embedding(ids)["data"][0]["embedding"]
        == llm.embed(TEXTS[0])
    )


@pytest.mark.parametrize("pooling", [llama_cpp.LLAMA_POOLING_TYPE_NONE, llama_cpp.LLAMA_POOLING_TYPE_MEAN])
def test_a_language_model_embeds_in_the_middle_of_a_stream(pooling):
    llm, prompt = load(embedding=True, pooling_type=pooling), letters(20, 0)
    before = llm.embed("abc")
    stream = llm(prompt, temperature=0, stream=True)
    start = next(stream)
    assert llm.embed("abc") == before
    assert "".join(chunk["choices"][0]["text"] for chunk in (start, *stream)) == say(load(), prompt)


def test_rerank_puts_the_answer_first():
    llm = Llama(models.reranker(), embedding=True, verbose=False)
    ranked = llm.rerank(PEOPLE, DOCUMENTS)
    assert [entry["index"] for entry in ranked] == [1, 2, 0]
    assert llm.rerank(PEOPLE, DOCUMENTS, top_n=1) == ranked[:1]
    assert llm.rerank(PEOPLE, []) == []
    assert llm.rerank(PEOPLE, ["cats " * 2000, DOCUMENTS[1] + " and" * 2000])[0]["index"] == 1

    pair = llm.tokenize(f"{PEOPLE}[SEP]{DOCUMENTS[1]}".encode(), special=True)
    assert llm.embed(pair) == pytest.approx([ranked[0]["relevance_score"]], abs=0.02)


def test_rerank_needs_a_reranker():
    with pytest.raises(EngineError, match="reranking model"):
        minilm().rerank("a", ["b"])


def test_the_forks_embedding_class():
    llm = LlamaEmbedding(models.minilm(), verbose=False)
    assert np.linalg.norm(llm.embed(TEXTS[0])) == pytest.approx(1, abs=1e-5)
    assert np.abs(llm.embed(TEXTS[0], NORM_MODE_TAXICAB)).sum() == pytest.approx(1, abs=1e-5)
    assert np.abs(llm.embed(TEXTS[0], NORM_MODE_MAX_INT16)).max() == pytest.approx(32760)
    assert llm.embed("|".join(TEXTS), separator="|") == llm.create_embedding(TEXTS, output_format="array")
    assert np.diag(llm.create_embedding(TEXTS, output_format="json+")["cosineSimilarity"]) == pytest.approx(1, abs=1e-5)
    assert np.argmax(LlamaEmbedding(models.reranker(), verbose=False).rank(PEOPLE, DOCUMENTS)) == 1
    assert len(Llama(models.minilm(), embeddings=True, verbose=False).embed("a")) == 384
