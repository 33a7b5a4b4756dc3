"""The ten handler classes give the reference's prompts and answers."""

import json

import pytest

from llama_cpp import llama_chat_format
from tests.media.chatting import chat, load, prompt_ids
from tests.media.samples import data_uri, encoded, noise, part, user
from tests.support import models
from tests.support.process import STOCK_KERNELS, run_function
from tests.support.reference import run_reference

FAMILIES = "MTMD Gemma4 Llava15 Llava16 Obsidian Moondream NanoLlava Llama3VisionAlpha MiniCPMv26 Qwen25VL"
# "-" leaves out the default system message.
CASES = [*FAMILIES.split(), "MiniCPMv26-", "Qwen25VL-"]
ONE, TWO = (data_uri(encoded(noise(seed))) for seed in range(2))
CONVERSATIONS = [
    user(part(ONE), "What is it?"),
    user("Compare ", part(ONE), " with\n", {"type": "image_url", "image_url": TWO}),
    [{"role": "user", "content": " Only text\n"}],
    [{"role": "system", "content": ""}, *user(part(ONE), part(ONE))],
    [
        {"role": "system", "content": "Be brief."},
        *user(part(TWO), "First <|im_end|>"),
        {"role": "assistant", "content": "A thing."},
        {"role": "tool", "content": "A result."},
        {"role": "user", "content": "Second"},
    ],
]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    job = tmp_path_factory.mktemp("reference") / "job.json"
    job.write_text(json.dumps([*models.tiny_vision(), CASES, CONVERSATIONS]))
    code = """
        import json, sys
        from llama_cpp import Llama, llama_chat_format

        model, mmproj, cases, conversations = json.load(open(sys.argv[1]))
        results = {case: [] for case in cases}
        for case in cases:
            handler = getattr(llama_chat_format, case.rstrip("-") + "ChatHandler")(mmproj, verbose=False)
            if case.endswith("-"):
                handler.DEFAULT_SYSTEM_MESSAGE = None
            llm = Llama(model, chat_handler=handler, n_ctx=2048, n_threads=1, n_threads_batch=1, verbose=False)
            for messages in conversations:
                llm.input_ids.fill(0)  # it writes nothing in a picture's cells
                reply = llm.create_chat_completion(messages, temperature=0, max_tokens=8)
                results[case].append([llm.input_ids[: reply["usage"]["prompt_tokens"]].tolist(), reply["choices"]])
            llm.close()
        print(json.dumps(results))
    """
    return json.loads(run_reference(code, job).stdout)


def check_prompts_and_answers(case, expected):
    handler = getattr(llama_chat_format, case.rstrip("-") + "ChatHandler")(models.tiny_vision().mmproj, verbose=False)
    if case.endswith("-"):
        handler.DEFAULT_SYSTEM_MESSAGE = None
    with load(chat_handler=handler, flash_attn=False) as llm:
        for messages, (ids, choices) in zip(CONVERSATIONS, json.loads(expected), strict=True):
            assert [max(token, 0) for token in prompt_ids(llm, messages)] == ids
            llm.reset()
            assert chat(llm, messages, max_tokens=8)["choices"] == choices


@pytest.mark.parametrize("case", CASES)
def test_prompts_and_answers(case, expected):
    run_function(check_prompts_and_answers, case, json.dumps(expected[case]), env=STOCK_KERNELS)
