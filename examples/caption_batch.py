"""Caption pictures four at a time. One that is broken does not stop the others.

python examples/caption_batch.py MODEL.gguf MMPROJ.gguf PICTURE...
"""

import json
import sys

from llama_cpp import ChatCompletionRequestMessage, ChatCompletionRequestMessageContentPart, Llama

model_path, mmproj_path, *pictures = sys.argv[1:]
question: ChatCompletionRequestMessageContentPart = {"type": "text", "text": "Describe this picture in one sentence."}
conversations: list[list[ChatCompletionRequestMessage]] = [
    [{"role": "user", "content": [{"type": "image", "image": path}, question]}] for path in pictures
]

with Llama(model_path, mmproj_path=mmproj_path, n_ctx=8192, n_parallel=4, verbose=False) as llm:
    replies = llm.create_chat_completions(conversations, max_tokens=32, temperature=0, return_exceptions=True)

for path, reply in zip(pictures, replies, strict=True):
    if isinstance(reply, Exception):
        print(json.dumps({"file": path, "error": str(reply)}))
    else:
        print(json.dumps({"file": path, "caption": reply["choices"][0]["message"]["content"]}))
