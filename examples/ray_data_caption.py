"""Caption a folder on a Ray cluster, one model an actor, into JSON Lines. See docs/scaling.md.

python examples/ray_data_caption.py MODEL.gguf MMPROJ.gguf FOLDER OUTPUT.jsonl --actors 2
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import ray

SUFFIXES = {".jpeg", ".jpg", ".png", ".webp"}
BATCH = 4


class Captioner:
    def __init__(self, model_path: str, mmproj_path: str, n_threads: int) -> None:
        from llama_cpp import Llama

        threads: dict[str, Any] = {"n_threads": n_threads, "n_threads_batch": n_threads}
        self.llm = Llama(
            model_path, mmproj_path, n_ctx=8192, n_parallel=BATCH, n_gpu_layers=-1, verbose=False, **threads
        )

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        question: Any = {"type": "text", "text": "Describe this picture in one sentence."}
        paths = [json.loads(quoted) for quoted in batch["item"]]
        chats: list[Any] = [
            [{"role": "user", "content": [{"type": "image", "image": path}, question]}] for path in paths
        ]
        replies = self.llm.create_chat_completions(chats, max_tokens=64, temperature=0, return_exceptions=True)
        node = ray.get_runtime_context().get_node_id()
        lines = []
        for path, reply in zip(paths, replies, strict=True):
            failed = isinstance(reply, Exception)
            outcome = {"error": str(reply)} if failed else {"caption": reply["choices"][0]["message"]["content"]}
            lines.append(json.dumps({"file": path, **outcome, "node": node}))
        return {"line": lines}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Caption a folder that every node can read.")
    for name in ("model", "mmproj", "folder", "output"):
        parser.add_argument(name, type=os.path.abspath)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="for each actor")
    parser.add_argument("--gpus", type=float, default=0, help="for each actor")
    arguments = parser.parse_args()

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init(log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    # Quoted, because Arrow refuses a file name that is not UTF-8.
    paths = [json.dumps(str(path)) for path in Path(arguments.folder).rglob("*") if path.suffix.lower() in SUFFIXES]
    # A block is what Ray does again when its worker dies.
    captions = ray.data.from_items(paths, override_num_blocks=len(paths) // BATCH or 1).map_batches(
        Captioner,
        fn_constructor_args=(arguments.model, arguments.mmproj, arguments.cpus),
        compute=ray.data.ActorPoolStrategy(size=arguments.actors),
        batch_size=BATCH,
        num_cpus=arguments.cpus,
        num_gpus=arguments.gpus,
    )
    with open(arguments.output, "w", encoding="ascii") as output:
        for batch in captions.iter_batches(batch_size=None, prefetch_batches=0):
            print(*batch["line"], sep="\n", file=output, flush=True)
