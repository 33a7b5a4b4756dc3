"""Search the lines of a text file: embeddings find candidates, and a cross-encoder puts them in order.

python examples/search_rerank.py EMBEDDER.gguf RERANKER.gguf DOCUMENTS.txt QUERY
"""

import sys
from pathlib import Path

from llama_cpp import Llama

embedder_path, reranker_path, documents_path, query = sys.argv[1:]
documents = [line for line in Path(documents_path).read_text(encoding="utf-8").splitlines() if line.strip()]

with Llama(embedder_path, embedding=True, verbose=False) as embedder:
    vectors = embedder.embed([query, *documents], normalize=True, as_numpy=True)
similarities = vectors[1:] @ vectors[0]
candidates = [documents[index] for index in (-similarities).argsort()[:20]]

with Llama(reranker_path, embedding=True, verbose=False) as reranker:
    for hit in reranker.rerank(query, candidates, top_n=3):
        print(f"{hit['relevance_score']:.2f}\t{candidates[hit['index']]}")
