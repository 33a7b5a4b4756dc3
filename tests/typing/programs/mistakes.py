"""Both checkers must report each marked line, and no other. This is never run."""

from llama_cpp import AsyncLlama, Llama, LlamaGrammar, limits
from llama_cpp import ContextLenghtError as Misspelt  # wrong  # noqa: F401
from llama_cpp.llama_chat_format import Turn  # wrong: it is not exported  # noqa: F401
from llama_cpp.llama_speculative import SpecConfig


def loading() -> None:
    Llama()  # wrong
    Llama("model.gguf", n_ctx="4096")  # wrong
    Llama("model.gguf", n_gpu_layers="most")  # wrong
    Llama("model.gguf", speculative=SpecConfig(draft_nmax=4))  # wrong
    Llama.from_pretrained("owner/name", quantize=4)  # wrong
    limits.media_per_requets = 3  # wrong


def completions(llm: Llama) -> None:
    llm.create_completoin("a")  # wrong
    llm.create_completion(42)  # wrong
    llm.create_completion("a", max_token=8)  # wrong
    llm.create_completion("a", dry_multiplier="high")  # wrong
    llm.create_completion("a", tools=[])  # wrong
    llm("a", temprature=0)  # wrong
    llm("a", grammar='root ::= "a"')  # wrong
    llm("a", stream=True)["choices"]  # wrong
    llm("a")["choices"][0]["message"]  # wrong
    next(llm("a"))  # wrong
    llm.create_completions(["a"], stream=True)  # wrong
    llm.create_completions(["a"])[0]["choice"]  # wrong
    LlamaGrammar.from_string(b"root")  # wrong


def chats(llm: Llama) -> None:
    chat = llm.create_chat_completion
    chat("Hello")  # wrong
    chat([{"role": "user", "content": 42}])  # wrong
    chat([{"role": "user", "content": [{"type": "picture", "picture": "a.jpg"}]}])  # wrong
    chat([{"role": "user", "content": [{"type": "image", "url": "a.jpg"}]}])  # wrong
    chat([{"role": "user", "content": [{"type": "image", "image": 42}]}])  # wrong
    chat([{"role": "user", "content": [{"type": "text"}]}])  # wrong
    chat([], tool_choice="always")  # wrong
    chat([], tools=[{"name": "add"}])  # wrong
    chat([], response_format={"type": "json"})  # wrong
    chat([], echo=True)  # wrong
    chat([], stream=True)["choices"]  # wrong
    chat([])["choices"][0]["delta"]  # wrong
    chat([])["choices"][0]["message"]["content"].strip()  # wrong: a reply that calls a tool has none
    next(chat([], stream=True))["choices"][0]["message"]  # wrong


def tokens_and_vectors(llm: Llama) -> None:
    llm.tokenize("text")  # wrong
    llm.n_vocab(1)  # wrong
    print(llm.n_vocab + 1)  # wrong
    print(llm.embed("a").shape)  # wrong
    llm.embed("a", as_numpy=True).append(1.0)  # wrong
    llm.rerank("a", ["b"])[0]["score"]  # wrong


async def awaiting(a: AsyncLlama, llm: Llama) -> None:
    AsyncLlama("model.gguf", n_ctx="4096")  # wrong
    await AsyncLlama.load("model.gguf", n_ctx="4096")  # wrong
    await AsyncLlama.load()  # wrong
    await AsyncLlama.from_pretrained(42)  # wrong
    await a.create_chat_completoin(42)  # wrong
    await a.create_chat_completion(42)  # wrong
    await a.create_chat_completion([], max_token=8)  # wrong
    await a("a", temprature=0)  # wrong
    await a.generate([1], temperature=0)  # wrong: it is `temp` here
    await a.tokenize("text")  # wrong
    await a.n_layer(0)  # wrong
    await llm.create_completion("a")  # wrong
    a.create_completion("a")["choices"]  # wrong
    a.reset()  # wrong
    (await a.create_completion("a", stream=True))["choices"]  # wrong
    for _chunk in await a.create_chat_completion([], stream=True):  # wrong
        pass
    async for _unawaited in a.create_chat_completion([], stream=True):  # wrong
        pass
    async for _blocking in llm.create_chat_completion([], stream=True):  # wrong
        pass
    with a:  # wrong
        pass
