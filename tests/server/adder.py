"""A model whose weights are set by hand, so that agents can run on it unsteered, at any temperature.

It thinks, and then calls add(1234, 4321). Once 5555 is anywhere in its prompt, it thinks and answers.
"""

from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np

from tests.support import models
from tests.support.tiny_text import RandomFile

THOUGHT, REMARK, ANSWER, SUM = "I should add.", "Let me see.", "The sum is ready.", "5555"
ARGUMENTS = {"a": 1234, "b": 4321}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}

_END, _SURE = "<|im_end|>", 1e4
# Each piece is a token, and is followed by the next. A prompt ends with the first.
_THINKING = ["\n", "<think>", "\nI should", " add.\n", "</think>", "\n\n"]
_CALL = ['\n{"name": "add", "arguments": {"a": 1234,', ' "b": 4321}}\n']
_CALLING = ["\n\n", f"{REMARK}\n", "<tool_call>", *_CALL, "</tool_call>", _END]
_ANSWERING = ["The sum", " is ready.", _END]


def write(path, opening=_THINKING, width=64):
    pieces = list(dict.fromkeys([*opening[1:], *_CALLING, *_ANSWERING, SUM, "<|im_start|>"]))
    hidden = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    spelled = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    token = {"\n": ord("\n")} | {piece: 256 + index for index, piece in enumerate(pieces)}
    kinds = [gguf.TokenType.CONTROL if "|" in piece else gguf.TokenType.USER_DEFINED for piece in pieces]

    file = RandomFile(path, "llama", 0)
    writer = file.writer
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_block_count(1)
    writer.add_feed_forward_length(width)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(Path(models.template("Qwen-Qwen3-0.6B")).read_text(encoding="utf-8"))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(spelled + pieces)
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + kinds)
    writer.add_token_merges([f"{spelled[0]} {spelled[1]}"])  # llama.cpp wants one
    writer.add_eos_token_id(token[_END])
    writer.add_add_bos_token(False)

    # Each piece has a dimension, all other tokens share the first, and the last says that the sum was seen.
    axis = {piece: 1 + index for index, piece in enumerate(token)}
    embeddings, outputs = np.zeros((2, 256 + len(pieces), width))
    embeddings[:, 0] = 1
    for piece in token:
        embeddings[token[piece]] = np.eye(width)[axis[piece]]
    for script in (opening, _CALLING, _ANSWERING):
        for piece, following in pairwise(script):
            outputs[token[following], axis[piece]] = _SURE
    outputs[token[_ANSWERING[0]], [axis["\n\n"], -1]] = _SURE - 3, _SURE / 4
    file.add("token_embd.weight", embeddings)
    file.add("output.weight", outputs)

    # With no queries or keys, attention takes the mean of the prompt.
    weights = {name: np.zeros((width, width)) for name in ("attn_q", "attn_k", "attn_v", "attn_output")}
    weights["attn_v"][0, axis[SUM]], weights["attn_output"][-1, 0] = 1, 2
    weights |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), weights["attn_q"])
    for name, values in weights.items():
        file.add(f"blk.0.{name}.weight", values)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        file.norm(name, width)
    file.save()
    return str(path)
