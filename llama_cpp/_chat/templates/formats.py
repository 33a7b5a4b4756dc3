"""The named prompt formats, as data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..messages import checked_messages, text_of
from .formatter import ChatFormatterResponse

# Templates as models carry them. A GGUF with exactly one of these is served by the named format.
CHATML_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
MIXTRAL_INSTRUCT_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{% if (message['role'] == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Conversation roles must alternate user/assistant/user/assistant/...') }}{% endif %}"
    "{% if message['role'] == 'user' %}{{ '[INST] ' + message['content'] + ' [/INST]' }}"
    "{% elif message['role'] == 'assistant' %}{{ message['content'] + eos_token}}"
    "{% else %}{{ raise_exception('Only user and assistant roles are supported!') }}{% endif %}{% endfor %}"
)
MISTRAL_INSTRUCT_CHAT_TEMPLATE = MIXTRAL_INSTRUCT_CHAT_TEMPLATE.replace("eos_token}}", "eos_token + ' ' }}")
LLAMA3_INSTRUCT_CHAT_TEMPLATE = (
    "{% set loop_messages = messages %}{% for message in loop_messages %}{% set content = '<|start_header_id|>' + "
    "message['role'] + '<|end_header_id|>\n\n'+ message['content'] | trim + '<|eot_id|>' %}"
    "{% if loop.index0 == 0 %}{% set content = bos_token + content %}{% endif %}{{ content }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
_GUESSES = {
    CHATML_CHAT_TEMPLATE: "chatml",
    MISTRAL_INSTRUCT_CHAT_TEMPLATE: "mistral-instruct",
    MIXTRAL_INSTRUCT_CHAT_TEMPLATE: "mistral-instruct",
    LLAMA3_INSTRUCT_CHAT_TEMPLATE: "llama-3",
}


def guess_chat_format_from_gguf_metadata(metadata: Mapping[str, str]) -> str | None:
    """The name of the format whose template is the GGUF's to the letter, or None.

    Args:
        metadata: The GGUF's keys and values, as in `Llama.metadata`.
    """
    return _GUESSES.get(metadata.get("tokenizer.chat_template", ""))


@dataclass(frozen=True, eq=False)
class Layout:
    """A preamble, the turns of the roles it knows, and a cue for the answer. `{}` stands for a message's text."""

    turns: Mapping[str, str]
    cue: str
    preamble: str = ""  # around the first system message
    system: str = ""  # in place of a missing one
    stop: str | None = None
    closers: tuple[str, str] = ("", "")  # after the turns at even and at odd places, whoever speaks
    bare: str = ""  # what an empty turn leaves off its opening
    closes_empty_turns: bool = False

    def __call__(self, messages: list[Any], **kwargs: Any) -> ChatFormatterResponse:
        """Write the prompt.

        Args:
            messages: The conversation. Roles that the format does not know are left out.
            **kwargs: `add_generation_prompt=False` leaves off the cue. Any other is ignored.
        """
        known = (*self.turns, "system")
        said = [(m["role"], text_of(m)) for m in checked_messages(messages) if m["role"] in known]
        system = next((text for role, text in said if role == "system"), "") or self.system
        prompt = self._join(system, [(role, text) for role, text in said if role in self.turns])
        return ChatFormatterResponse(
            prompt + (self.cue if kwargs.get("add_generation_prompt", True) else ""), self.stop
        )

    def _join(self, system: str, turns: list[tuple[str, str]]) -> str:
        return self.preamble.replace("{}", system) + "".join(self._turn(n, *turn) for n, turn in enumerate(turns))

    def _turn(self, place: int, role: str, text: str) -> str:
        opening, _, closing = self.turns[role].partition("{}")
        if text or self.closes_empty_turns:
            return opening + text + closing + self.closers[place % 2]
        return opening.removesuffix(self.bare)


class _Llama2(Layout):
    """The system message and the first turn share one [INST]."""

    def _join(self, system: str, turns: list[tuple[str, str]]) -> str:
        written = [self._turn(place, *turn) + ("" if turn[1] else " ") for place, turn in enumerate(turns)]
        if system and turns:
            written[0] = turns[0][1] + self.closers[0]
        return "".join([self.preamble.replace("{}", system) if system else "", " ", *written])


def _tagged(user: str, assistant: str, closing: str, system: str = "", **rest: Any) -> Layout:
    """Each turn is an opening, its text and the common closing. The assistant's opening is also the cue."""
    openings = {"user": user, "assistant": assistant, "system": system}
    turns = {role: f"{opening}{{}}{closing}" for role, opening in openings.items() if opening}
    return Layout(turns, **{"cue": assistant.removesuffix(rest.get("bare", "")), **rest})


def _colons(user: str, assistant: str, closing: str, **rest: Any) -> Layout:
    return _tagged(f"{user}: ", f"{assistant}: ", closing, bare=" ", **rest)


def _headers(opening: str, closing: str) -> Layout:
    user, assistant, system = (opening.format(role) for role in ("user", "assistant", "system"))
    return _tagged(user, assistant, closing, system, stop=closing)


def _chatml(stop: str, system: str = "") -> Layout:
    turns = {role: f"<|im_start|>{role}\n{{}}<|im_end|>\n" for role in ("user", "assistant")}
    return Layout(turns, "<|im_start|>assistant\n", "<|im_start|>system\n{}<|im_end|>\n", system, stop)


VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_BUDDY_SYSTEM = (
    "You are a helpful, respectful and honest INTP-T AI Assistant named Buddy. You are talking to a human User.\n"
    "Always answer as helpfully and logically as possible, while being safe. Your answers should not include any "
    "harmful, political, religious, unethical, racist, sexist, toxic, dangerous, or illegal content. Please ensure "
    "that your responses are socially unbiased and positive in nature.\n"
    "If a question does not make any sense, or is not factually coherent, explain why instead of answering something "
    "not correct. If you don't know the answer to a question, please don't share false information.\n"
    "You can speak fluently in many languages, for example: English, Chinese.\n"
    "You cannot access the internet, but you have vast knowledge, cutoff: 2021-09.\n"
    "You are trained by OpenBuddy team, (https://openbuddy.ai, https://github.com/OpenBuddy/OpenBuddy), you are based "
    "on LLaMA and Falcon transformers model, not related to GPT or OpenAI.\n\n\n"
)
_SNOOZY_SYSTEM = (
    "The prompt below is a question to answer, a task to complete, or a conversation to respond to; "
    "decide which and write an appropriate response."
)
_PHIND_SYSTEM = "### System Prompt\nYou are an intelligent programming assistant.\n\n"
_ORCA_SYSTEM = (
    "You are a helpful assistant. Please answer truthfully and write out your thinking step by step to be sure you get "
    "the right answer. If you make a mistake or encounter an error in your thinking, say so out loud and attempt to "
    "correct it. If you don't know or aren't sure about something, say so clearly. You will act as a professional "
    "logician, mathematician, and physicist. You will also act as the most appropriate type of expert to answer any "
    "particular question or solve the relevant problem; state which expert type your are, if so. Also think of any "
    "particular named expert that would be ideal to answer the relevant question or solve the relevant problem; name "
    "and act as them, if appropriate.<|end_of_turn|>\n"
)
_SYS = "[INST] <<SYS>>\n{}\n<</SYS>>"
_EOT = "<|end_of_turn|>"

FORMATS: dict[str, Layout] = {
    "llama-2": _Llama2({"user": "<s>[INST]{} ", "assistant": "[/INST]{} "}, "[/INST]", _SYS, closers=(" ", "</s>")),
    "llama-3": _headers("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>"),
    "llama-4": _headers("<|header_start|>{}<|header_end|>\n\n", "<|eot|>"),
    "alpaca": _colons("### Instruction", "### Response", "", preamble="{}\n\n", closers=("\n\n", "</s>"), cue=""),
    "qwen": _chatml("<|endoftext|>", "You are a helpful assistant."),
    "vicuna": _colons("USER", "ASSISTANT", "", preamble=f"{VICUNA_SYSTEM} ", closers=(" ", "</s>")),
    "oasst_llama": _tagged("<|prompter|>", "<|assistant|>", "</s>", preamble=f"{_SYS}\n\n"),
    "baichuan-2": _tagged("<reserved_106>", "<reserved_107>", "", preamble="{}"),
    "baichuan": _tagged("<reserved_102>", "<reserved_103>", "", preamble="{}"),
    "openbuddy": _colons("User", "Assistant", "\n", preamble=_BUDDY_SYSTEM),
    "redpajama-incite": _colons("<human>", "<bot>", "\n", preamble="{}\n", stop="<human>"),
    "snoozy": Layout(
        {"user": "### Prompt: {}\n", "assistant": "### Response: {}\n"},
        cue="### Response:",
        preamble="{}\n",
        system=_SNOOZY_SYSTEM,
        stop="###",
        bare=" ",
    ),
    "phind": _colons("### User Message", "### Assistant", "\n\n", preamble=_PHIND_SYSTEM),
    "intel": _tagged("### User:\n", "### Assistant:\n", "\n", preamble="### System:\n{}\n"),
    "open-orca": _tagged("User: ", "Assistant: ", f"{_EOT}\n", preamble=_ORCA_SYSTEM, stop="User"),
    "mistrallite": _tagged("<|prompter|>", "</s>\n<|assistant|>", " ", preamble="<|system|>{}</s>"),
    "zephyr": _tagged("<|user|>\n\n", "<|assistant|>\n\n", "</s>\n", preamble="<|system|>\n{}</s>\n", stop="</s>"),
    "pygmalion": _tagged("<|user|>\n", "<|model|>\n", "\n\n", preamble="<|system|>{}\n\n", stop="\n"),
    "chatml": _chatml("<|im_end|>"),
    "mistral-instruct": Layout(
        {"user": "[INST] {}", "assistant": " [/INST]{}</s>"}, " [/INST]", stop="</s>", closes_empty_turns=True
    ),
    "chatglm3": _tagged("<|user|>\n ", "<|assistant|>\n ", "", preamble="<|system|>\n{}", stop="</s>", bare="\n "),
    "openchat": _tagged(
        "GPT4 Correct User: \n",
        f"{_EOT}GPT4 Correct Assistant: \n",
        f"{_EOT}\n",
        preamble=f"{{}}{_EOT}{_EOT}\n",
        stop=_EOT,
    ),
    "saiga": Layout(
        {"system": "<s>system\n{}</s>", "user": "<s>user\n{}</s>"}
        | dict.fromkeys(("assistant", "bot"), "<s>bot\n{}</s>"),
        "<s>bot",
    ),
    "gemma": _tagged("<start_of_turn>user\n", "<start_of_turn>model\n", "<end_of_turn>\n", stop="<end_of_turn>\n"),
}
