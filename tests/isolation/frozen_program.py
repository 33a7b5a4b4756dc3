"""What `scripts/check-frozen` freezes. It has no `__main__` guard, and notes each time that its code runs."""

import os
import shutil
import sys
from pathlib import Path

with open(os.environ["STARTS"], "a") as starts:
    print("started", file=starts)
    if starts.tell() > 30:
        sys.exit("It would have gone on for ever.")

from PIL import Image

import llama_cpp
from llama_cpp._hub.convert import run_converter, run_quantizer

model, mmproj, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
assert getattr(sys, "frozen", False)
assert all(hasattr(llama_cpp, name) for name in llama_cpp.__all__)

Image.new("RGB", (64, 64), "red").save(picture := folder / "red.png")
messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": str(picture)}}]}]
replies = []
for isolated in (False, True):
    with llama_cpp.Llama(model, mmproj_path=mmproj, isolated=isolated, n_threads=1, verbose=False) as llm:
        replies.append(llm.create_chat_completion(messages, max_tokens=4, temperature=0)["choices"])
        assert bool(llm.worker_pid) == isolated
assert replies[0] == replies[1], replies
print("A picture gets the same answer in this process and in a worker.")

(draft := folder / "draft").mkdir()
shutil.copy(model, draft / "model.gguf")
run_quantizer(draft, "tiny", "Q8_0")
assert os.path.getsize(draft / "model.gguf") < os.path.getsize(model)
print("The quantizer ran.")

try:
    run_converter(folder, draft, "tiny", model_type="auto", projector_type="f16")
    failure = ""
except llama_cpp.ModelLoadError as error:
    failure = str(error)
assert "No module named 'torch'" in failure, failure
print("The converter started, and found that PyTorch was left out.")
