"""Stream several answers at once from one model. Each piece is printed with the number of its question.

python examples/async_streaming.py MODEL.gguf QUESTION...
"""

import asyncio
import sys

from llama_cpp import AsyncLlama


async def answer(llm: AsyncLlama, number: int, question: str) -> None:
    messages = [{"role": "user", "content": question}]
    async for chunk in await llm.create_chat_completion(messages, max_tokens=32, temperature=0, stream=True):
        if piece := chunk["choices"][0]["delta"].get("content"):
            print(number, repr(piece), flush=True)


async def main(model_path: str, *questions: str) -> None:
    async with await AsyncLlama.load(model_path, n_ctx=4096, n_parallel=4, verbose=False) as llm:
        await asyncio.gather(*(answer(llm, number, question) for number, question in enumerate(questions, 1)))


asyncio.run(main(*sys.argv[1:]))
