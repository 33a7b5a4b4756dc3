"""Describe a picture with SmolVLM. The first run downloads the model (0.5 GB) and converts it."""

import argparse
import sys

from PIL import Image, ImageDraw

from llama_cpp import ChatCompletionRequestMessage, Llama, LlamaError


def draw_house() -> Image.Image:
    picture = Image.new("RGB", (640, 320), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 250, 640, 320), fill="green")
    draw.ellipse((510, 25, 590, 105), fill="yellow")
    draw.rectangle((200, 140, 380, 270), fill="white")
    draw.polygon([(175, 140), (290, 50), (405, 140)], fill="red")
    draw.rectangle((225, 190, 270, 270), fill="saddlebrown")
    draw.rectangle((305, 170, 355, 220), fill="lightblue", outline="black", width=3)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", help="a path or URL (default: a drawing of a house)")
    parser.add_argument("question", nargs="?", default="Describe this picture in one sentence.")
    arguments = parser.parse_args()
    if arguments.picture is None:
        print("No picture was given, so this is about a drawing of a house.", file=sys.stderr)
    picture = arguments.picture or draw_house()
    message: ChatCompletionRequestMessage = {
        "role": "user",
        "content": [{"type": "image", "image": picture}, {"type": "text", "text": arguments.question}],
    }

    with Llama.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", verbose=False) as llm:
        for chunk in llm.create_chat_completion([message], max_tokens=256, temperature=0, stream=True):
            print(chunk["choices"][0]["delta"].get("content") or "", end="", flush=True)
    print()


if __name__ == "__main__":
    try:
        main()
    except LlamaError as error:
        sys.exit(str(error))
