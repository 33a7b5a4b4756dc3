"""Caption pictures as a ComfyUI node does: keep one handler, and hold the model only while it answers.

python examples/load_answer_unload.py MODEL.gguf MMPROJ.gguf PICTURE...
"""

import argparse

from llama_cpp import ChatCompletionRequestMessageContentPart, Llama, live_handles
from llama_cpp.llama_chat_format import MTMDChatHandler


class CaptionNode:
    def __init__(self, model_path: str, mmproj_path: str) -> None:
        self.model_path = model_path
        # Between runs the handler holds no native memory.
        self.handler = MTMDChatHandler(clip_model_path=mmproj_path, verbose=False)

    def run(self, picture: str) -> str:
        content: list[ChatCompletionRequestMessageContentPart] = [
            {"type": "image_url", "image_url": {"url": picture}},
            {"type": "text", "text": "Describe this."},
        ]
        # Leaving the block frees the projector and then the model, also after an error.
        with Llama(self.model_path, chat_handler=self.handler, n_ctx=4096, n_gpu_layers=-1, verbose=False) as llm:
            reply = llm.create_chat_completion([{"role": "user", "content": content}], max_tokens=64, temperature=0)
        return reply["choices"][0]["message"]["content"] or ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Caption pictures, loading the model anew for each.")
    parser.add_argument("model")
    parser.add_argument("mmproj")
    parser.add_argument("pictures", nargs="+")
    arguments = parser.parse_args()

    node = CaptionNode(arguments.model, arguments.mmproj)
    for picture in arguments.pictures:
        print(f"{picture}: {node.run(picture)}")
        print("native objects alive:", sum(live_handles().values()))
