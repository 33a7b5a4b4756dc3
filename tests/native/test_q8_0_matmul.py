"""Our Q8_0 kernel gives ggml's results to the bit. Without AVX512-VNNI both runs use ggml's."""

from tests.support import models
from tests.support.process import run_python

LOGITS_BY_BATCH_WIDTH = """
import hashlib, sys
from llama_cpp import Llama
llm = Llama(sys.argv[1], verbose=False, logits_all=True, n_ctx=256, flash_attn=False, n_threads=2, n_threads_batch=3)
for width in (*range(1, 10), 17, 70):
    llm.eval(range(1000 + width, 1000 + 2 * width))
print(hashlib.sha256(llm._scores.tobytes()).hexdigest(), llm._scores.std() > 1)
"""


def test_logits_equal_the_stock_kernels():
    ours = run_python(LOGITS_BY_BATCH_WIDTH, models.smollm()).stdout
    assert ours.endswith("True\n")
    assert ours == run_python(LOGITS_BY_BATCH_WIDTH, models.smollm(), env={"LLAMA_CPP_STOCK_KERNELS": "1"}).stdout
