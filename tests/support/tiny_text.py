"""Writers of tiny language models with random weights.

Weights are scaled so that attention and recurrent state outweigh the current token. Greedy text then changes with
any change of history, which is what shows a wrongly reused cache.
"""

import string

import gguf
import numpy as np

WIDTH = 128
HEADS = 4
KV_HEADS = 2
HEAD_WIDTH = WIDTH // HEADS  # 32, the block size of a quantised KV cache
KV_WIDTH = KV_HEADS * HEAD_WIDTH
FEED_FORWARD = 64
LAYERS = 2
CONTEXT = 8192
WINDOW = 16
EXPERTS = 4
LORA_RANK = 4
# With embeddings this strong, the current token alone tells the next about half the time, so a head can guess it.
GUESSABLE = 8.0

MERGES = [
    *[("t", "h"), ("th", "e"), (" ", "the"), ("i", "n"), ("in", "g"), ("e", "r"), ("a", "n"), ("an", "d"), ("o", "n")],
    *[("r", "e"), ("e", "s"), ("o", "r"), ("l", "l"), ("i", "s"), (" ", "a"), (" ", "w"), (" ", "is"), ("\n", "\n")],
]
BOS, EOS = "<s>", "<|im_end|>"
CONTROL_TOKENS = [
    *[BOS, "<|im_start|>", EOS, "<|endoftext|>", "<image>", "<audio>"],
    # What the projectors put around a picture.
    *["<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<|vision_start|>", "<|vision_end|>"],
    *["<start_of_image>", "<end_of_image>"],
]
SPOKEN = frozenset(string.ascii_letters + string.digits + string.punctuation + " ")


def chatml(content):
    return (
        "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
        + content
        + "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


TEXT_TEMPLATE = chatml("{{ message['content'] }}")
PARTS_TEMPLATE = chatml(
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] or [] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% elif 'audio' in part['type'] %}<audio>{% else %}<image>{% endif %}"
    "{% endfor %}{% endif %}"
)
RERANK_TEMPLATE = "<|im_start|>Query: {query}\nDocument: {document}\n<|im_end|>"


class RandomFile:
    """A GGUF file being filled with seeded random tensors. Shapes are NumPy's: the input dimension comes last."""

    def __init__(self, path, architecture, seed):
        self.writer = gguf.GGUFWriter(path, architecture)
        self.random = np.random.default_rng(seed)

    def add(self, name, values, dtype=np.float32):
        self.writer.add_tensor(name, np.asarray(values, dtype))

    def normal(self, name, *shape, scale=1.0, dtype=np.float32):
        self.add(name, self.random.standard_normal(shape) * scale, dtype)

    def linear(self, name, *shape, gain=1.0):
        self.normal(f"{name}.weight", *shape, scale=gain / np.sqrt(shape[-1]))

    def norm(self, name, width=WIDTH, gain=1.0):
        self.add(f"{name}.weight", np.full(width, gain))

    def save(self):
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()


def add_vocabulary(writer):
    """Byte-level BPE in which token n < 256 is the byte n. Returns, for each token, whether the model may say it."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    spelling = {byte: 256 + index for index, byte in enumerate(hidden)}
    texts = [*map(chr, range(256)), *(left + right for left, right in MERGES)]
    tokens = [text.translate(spelling) for text in texts] + CONTROL_TOKENS
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * len(texts) + [gguf.TokenType.CONTROL] * len(CONTROL_TOKENS))
    writer.add_token_merges([" ".join(half.translate(spelling) for half in merge) for merge in MERGES])
    writer.add_bos_token_id(tokens.index(BOS))
    writer.add_eos_token_id(tokens.index(EOS))
    writer.add_add_bos_token(True)
    return np.array([SPOKEN.issuperset(text) for text in texts] + [False] * len(CONTROL_TOKENS))


def begin(path, architecture, seed, *, multimodal=False, kv_heads=KV_HEADS, embedding_scale=1.0, layers=LAYERS):
    file = RandomFile(path, architecture, seed)
    writer = file.writer
    writer.add_name(f"tiny-{architecture}-{seed}")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(PARTS_TEMPLATE if multimodal else TEXT_TEMPLATE)
    spoken = add_vocabulary(writer)
    embeddings, outputs = file.random.standard_normal((2, len(spoken), WIDTH))
    file.add("token_embd.weight", embeddings * embedding_scale)
    file.norm("token_embd_norm" if architecture == "lfm2" else "output_norm")
    # The other tokens' logits stay near zero, far below the best spoken one.
    gains = np.where(spoken, 3.0, 0.03)[:, None]
    # Subtracting a token's embedding keeps greedy text from sticking on that token.
    file.add("output.weight", (outputs - embeddings) * gains / np.sqrt(2 * WIDTH))
    return file


def add_attention(file, block):
    file.norm(f"{block}.attn_norm")
    file.linear(f"{block}.attn_q", WIDTH, WIDTH, gain=3.0)
    file.linear(f"{block}.attn_k", KV_WIDTH, WIDTH)
    file.linear(f"{block}.attn_v", KV_WIDTH, WIDTH)
    file.linear(f"{block}.attn_output", WIDTH, WIDTH, gain=2.0)


def add_feed_forward(file, block, experts=()):
    suffix = "_exps" if experts else ""
    file.norm(f"{block}.ffn_norm")
    file.linear(f"{block}.ffn_gate{suffix}", *experts, FEED_FORWARD, WIDTH)
    file.linear(f"{block}.ffn_up{suffix}", *experts, FEED_FORWARD, WIDTH)
    file.linear(f"{block}.ffn_down{suffix}", *experts, WIDTH, FEED_FORWARD, gain=3.0)


def add_transformer(file, experts=()):
    for layer in range(LAYERS):
        add_attention(file, f"blk.{layer}")
        add_feed_forward(file, f"blk.{layer}", experts)


def add_mamba(file, blocks, *, normed=False):
    inner, state, rank, kernel = 2 * WIDTH, 16, 8, 4
    file.writer.add_ssm_conv_kernel(kernel)
    file.writer.add_ssm_inner_size(inner)
    file.writer.add_ssm_state_size(state)
    file.writer.add_ssm_time_step_rank(rank)
    for block in blocks:
        file.norm(f"{block}.attn_norm")
        file.linear(f"{block}.ssm_in", 2 * inner, WIDTH)
        file.linear(f"{block}.ssm_conv1d", inner, kernel)
        file.normal(f"{block}.ssm_conv1d.bias", inner, scale=0.1)
        file.linear(f"{block}.ssm_x", rank + 2 * state, inner)
        file.linear(f"{block}.ssm_dt", inner, rank)
        file.add(f"{block}.ssm_dt.bias", np.full(inner, -1.0))
        # Slow decay: the state remembers hundreds of tokens.
        file.add(f"{block}.ssm_a", -np.tile(np.geomspace(0.005, 0.5, state), (inner, 1)))
        file.add(f"{block}.ssm_d", np.ones(inner))
        file.linear(f"{block}.ssm_out", WIDTH, inner)
        if normed:
            file.norm(f"{block}.ssm_dt_norm", rank)
            file.norm(f"{block}.ssm_b_norm", state, gain=0.5)
            file.norm(f"{block}.ssm_c_norm", state, gain=0.5)


def write_llama(path, seed, multimodal=False):
    file = begin(path, "llama", seed, multimodal=multimodal)
    add_transformer(file)
    file.save()


def write_moe(path, seed):
    file = begin(path, "llama", seed)
    file.writer.add_expert_count(EXPERTS)
    file.writer.add_expert_used_count(2)
    add_transformer(file, experts=(EXPERTS,))
    for layer in range(LAYERS):
        file.linear(f"blk.{layer}.ffn_gate_inp", EXPERTS, WIDTH)
    file.save()


def write_recurrent(path, seed):
    file = begin(path, "mamba", seed, kv_heads=0)
    add_mamba(file, [f"blk.{layer}" for layer in range(LAYERS)])
    file.save()


def write_hybrid(path, seed):
    file = begin(path, "jamba", seed, kv_heads=[0, KV_HEADS])
    add_mamba(file, ["blk.0"], normed=True)
    add_attention(file, "blk.1")
    for layer in range(LAYERS):
        add_feed_forward(file, f"blk.{layer}")
    file.save()


def write_sliding_window(path, seed, multimodal=False):
    """The first layer sees WINDOW tokens, the second all of them."""
    file = begin(path, "gemma3", seed, multimodal=multimodal, embedding_scale=WIDTH**-0.5)
    file.writer.add_sliding_window(WINDOW)
    file.writer.add_sliding_window_pattern(2)
    add_transformer(file)
    for layer in range(LAYERS):
        file.norm(f"blk.{layer}.attn_q_norm", HEAD_WIDTH, gain=3.0)
        file.norm(f"blk.{layer}.attn_k_norm", HEAD_WIDTH)
        file.norm(f"blk.{layer}.post_attention_norm", gain=1.5)
        file.norm(f"blk.{layer}.post_ffw_norm")
    file.save()


def write_windowed_hybrid(path, seed):
    """LFM2: a convolution, and then attention over WINDOW tokens."""
    file = begin(path, "lfm2", seed, kv_heads=[0, KV_HEADS])
    file.writer.add_sliding_window(WINDOW)
    file.writer.add_shortconv_l_cache(3)
    file.norm("blk.0.attn_norm")
    file.linear("blk.0.shortconv.conv", WIDTH, 3)
    file.linear("blk.0.shortconv.in_proj", 3 * WIDTH, WIDTH)
    file.linear("blk.0.shortconv.out_proj", WIDTH, WIDTH)
    add_attention(file, "blk.1")
    file.norm("blk.1.attn_q_norm", HEAD_WIDTH)
    file.norm("blk.1.attn_k_norm", HEAD_WIDTH)
    for layer in range(LAYERS):
        add_feed_forward(file, f"blk.{layer}")
    file.save()


def write_suppressing(path, seed, characters):
    file = begin(path, "llama", seed)
    file.writer.add_array("tokenizer.ggml.suppress_tokens", list(characters.encode()))
    add_transformer(file)
    file.save()


def write_causal_reranker(path, seed):
    """Like Qwen3-Reranker, but the file does not name its pooling."""
    file = begin(path, "qwen3", seed)
    file.writer.add_string("tokenizer.chat_template.rerank", RERANK_TEMPLATE)
    file.writer.add_classifier_output_labels(["yes", "no"])
    file.linear("cls.output", 2, WIDTH)
    add_transformer(file)
    for layer in range(LAYERS):
        file.norm(f"blk.{layer}.attn_q_norm", HEAD_WIDTH)
        file.norm(f"blk.{layer}.attn_k_norm", HEAD_WIDTH)
    file.save()


def write_cross_encoder(path, seed, tokenizer, head, has_types):
    """A BERT of one layer, whose words are single letters. `head` is its labels, or the layer that the head lacks."""
    file = RandomFile(path, "bert", seed)
    writer, tokens = file.writer, ["<s>", "</s>", "<unk>", *(f"\u2581{letter}" for letter in string.ascii_lowercase)]
    writer.add_context_length(64)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_eps(1e-5)
    writer.add_causal_attention(False)
    writer.add_tokenizer_model(tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * 26)
    writer.add_token_type_count(2)
    for name, token in [("bos", 0), ("eos", 1), ("sep", 1), ("unk", 2), ("pad", 2), ("mask", 2)]:
        getattr(writer, f"add_{name}_token_id")(token)
    writer.add_add_bos_token(True)
    writer.add_add_space_prefix(True)
    for name, rows in [("token_embd", len(tokens)), ("position_embd", 64)] + [("token_types", 2)] * has_types:
        file.normal(f"{name}.weight", rows, WIDTH)
    for name in ["token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"]:
        file.norm(name)
        file.add(f"{name}.bias", np.zeros(WIDTH))
    for name in ["attn_q", "attn_k", "attn_v", "attn_output"]:
        file.linear(f"blk.0.{name}", WIDTH, WIDTH)
    file.linear("blk.0.ffn_up", FEED_FORWARD, WIDTH)
    file.linear("blk.0.ffn_down", WIDTH, FEED_FORWARD)
    if head != "no-pooler":
        file.linear("cls", WIDTH, WIDTH)
    if head != "no-classifier":
        writer.add_classifier_output_labels(labels := head.split(","))
        file.linear("cls.output", len(labels), WIDTH)
    file.save()


def write_mrope(path, seed, multimodal):
    file = begin(path, "qwen2vl", seed, multimodal=multimodal)
    file.writer.add_rope_dimension_sections([4, 6, 6, 0])
    file.writer.add_rope_freq_base(100.0)  # low, so that the row and column sections turn too
    add_transformer(file)
    file.save()


def write_guessable(path, seed):
    file = begin(path, "llama", seed, embedding_scale=GUESSABLE)
    add_transformer(file)
    file.save()


def add_qwen35_block(file, block, *, gain=1.0, recurrent=False):
    file.norm(f"{block}.attn_norm")
    file.norm(f"{block}.post_attention_norm")
    if recurrent:
        file.linear(f"{block}.attn_qkv", 2 * KV_WIDTH + WIDTH, WIDTH)
        file.linear(f"{block}.attn_gate", WIDTH, WIDTH)
        file.linear(f"{block}.ssm_conv1d", 2 * KV_WIDTH + WIDTH, 4)
        file.add(f"{block}.ssm_dt.bias", np.zeros(HEADS))
        file.add(f"{block}.ssm_a", -np.geomspace(0.01, 0.3, HEADS))
        file.linear(f"{block}.ssm_beta", HEADS, WIDTH)
        file.linear(f"{block}.ssm_alpha", HEADS, WIDTH)
        file.norm(f"{block}.ssm_norm", HEAD_WIDTH)
        file.linear(f"{block}.ssm_out", WIDTH, WIDTH, gain=4.0 * gain)
    else:
        file.linear(f"{block}.attn_q", 2 * WIDTH, WIDTH)
        file.linear(f"{block}.attn_k", KV_WIDTH, WIDTH)
        file.linear(f"{block}.attn_v", KV_WIDTH, WIDTH)
        file.norm(f"{block}.attn_q_norm", HEAD_WIDTH, gain=3.0)
        file.norm(f"{block}.attn_k_norm", HEAD_WIDTH)
        file.linear(f"{block}.attn_output", WIDTH, WIDTH, gain=4.0 * gain)
    file.linear(f"{block}.ffn_gate", FEED_FORWARD, WIDTH)
    file.linear(f"{block}.ffn_up", FEED_FORWARD, WIDTH)
    file.linear(f"{block}.ffn_down", WIDTH, FEED_FORWARD, gain=gain)


def write_mtp(path, seed, parts):
    """Qwen 3.5: a recurrent layer, an attention layer and a prediction head. `parts` is "all", "trunk" or "head"."""
    file = begin(path, "qwen35", seed, multimodal=True, embedding_scale=GUESSABLE, layers=LAYERS + 1)
    writer = file.writer
    writer.add_nextn_predict_layers(1)
    writer.add_full_attention_interval(2)
    writer.add_rope_dimension_sections([4, 6, 6, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(WIDTH)
    writer.add_ssm_state_size(HEAD_WIDTH)
    writer.add_ssm_time_step_rank(HEADS)
    writer.add_ssm_group_count(KV_HEADS)
    if parts != "head":
        add_qwen35_block(file, "blk.0", recurrent=True)
        add_qwen35_block(file, "blk.1")
    if parts != "trunk":
        file.random, head = np.random.default_rng(seed + 1), f"blk.{LAYERS}"
        add_qwen35_block(file, head, gain=0.1)
        file.norm(f"{head}.nextn.enorm")
        file.norm(f"{head}.nextn.hnorm")
        # It passes the token on. The hidden state and its own memory sway it enough for a wrong one to show.
        sway = file.random.standard_normal((WIDTH, WIDTH)) * 0.25 / np.sqrt(WIDTH)
        file.add(f"{head}.nextn.eh_proj.weight", np.hstack([np.eye(WIDTH), sway]))
    file.save()


def write_eagle(path, seed, target_layers=(0, 1, 1), target_width=WIDTH):
    """An EAGLE-3 model that borrows its target's embeddings and output, and guesses from the last token."""
    file = RandomFile(path, "eagle3", seed)
    writer = file.writer
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_array("eagle3.target_layers", list(target_layers))
    writer.add_uint32("eagle3.target_hidden_size", target_width)
    writer.add_bool("eagle3.norm_before_residual", True)
    add_vocabulary(writer)
    file.linear("fc", WIDTH, 3 * target_width)
    file.norm("output_norm")
    file.norm("blk.0.attn_norm")
    file.norm("blk.0.attn_norm_2", gain=0.25)
    # Equal queries and keys make a token attend mostly to itself.
    token_half = np.eye(WIDTH, 2 * WIDTH)
    for name in ("attn_q", "attn_k", "attn_v"):
        file.add(f"blk.0.{name}.weight", token_half)
    file.add("blk.0.attn_output.weight", np.eye(WIDTH))
    file.norm("blk.0.ffn_norm", gain=0.1)
    file.linear("blk.0.ffn_gate", FEED_FORWARD, WIDTH)
    file.linear("blk.0.ffn_up", FEED_FORWARD, WIDTH)
    file.linear("blk.0.ffn_down", WIDTH, FEED_FORWARD)
    file.save()


def write_lora(path, seed, architecture="llama", invocation=""):
    """An adapter for `write_llama`. It changes keys and values, so that a cache made without it is wrong."""
    file = RandomFile(path, architecture, seed)
    file.writer.add_type(gguf.GGUFType.ADAPTER)
    file.writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    file.writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, LORA_RANK)
    if invocation:
        key, kinds = gguf.Keys.Adapter.ALORA_INVOCATION_TOKENS, gguf.GGUFValueType
        file.writer.add_key_value(key, list(invocation.encode()), kinds.ARRAY, kinds.UINT32)
    for layer in range(LAYERS):
        for name, rows in [("attn_q", WIDTH), ("attn_k", KV_WIDTH), ("attn_v", KV_WIDTH)]:
            file.normal(f"blk.{layer}.{name}.weight.lora_a", LORA_RANK, WIDTH, scale=WIDTH**-0.5)
            file.normal(f"blk.{layer}.{name}.weight.lora_b", rows, LORA_RANK, scale=0.3)
    file.save()
