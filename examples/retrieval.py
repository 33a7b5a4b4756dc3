"""Answer a question from the lines of a text file: embed, rerank, and show the best lines to a chat model.

python examples/retrieval.py EMBEDDER.gguf RERANKER.gguf MODEL.gguf DOCUMENTS.txt QUESTION
"""

import sys
from pathlib import Path

from llama_cpp import Llama

embedder_path, reranker_path, model_path, documents_path, question = sys.argv[1:]
documents = [line for line in Path(documents_path).read_text(encoding="utf-8-sig").splitlines() if line.strip()]

with Llama(embedder_path, embedding=True, verbose=False) as embedder:
    vectors = embedder.embed([question, *documents], normalize=True, as_numpy=True)
candidates = [documents[index] for index in (vectors[1:] @ -vectors[0]).argsort()[:20]]

with Llama(reranker_path, embedding=True, verbose=False) as reranker:
    notes = "\n".join(candidates[hit["index"]] for hit in reranker.rerank(question, candidates, top_n=3))

with Llama(model_path, n_ctx=4096, verbose=False) as llm:
    messages = [{"role": "user", "content": f"Notes:\n{notes}\n\nAnswer from the notes. {question}"}]
    response = llm.create_chat_completion(messages, literal_special_tokens=True, temperature=0, max_tokens=64)
print(response["choices"][0]["message"]["content"])
