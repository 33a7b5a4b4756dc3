"""A GBNF grammar as a request carries it. The shim parses it, once the vocabulary is known."""

from dataclasses import dataclass
from typing import Any

from .._errors import ArgumentTypeError, GrammarError
from .._limits import limits

JSON_GBNF = r"""
root     ::= object
object   ::= "{" ws members? "}" ws
members  ::= member ("," ws member)*
member   ::= string ":" ws value
array    ::= "[" ws elements? "]" ws
elements ::= value ("," ws value)*
value    ::= string | number | keyword | array | object
keyword  ::= ("null" | "false" | "true") ws
string   ::= ["] (plain | escape)* ["] ws
plain    ::= [^\x00-\x1F"\\\x7F]
escape   ::= [\\] (["/\\nrtbf] | "u" ([0-9A-CEFa-cef] hex{3} | [Dd] [0-7] hex{2} | pair))
pair     ::= [Dd] [89ABab] hex{2} "\\u" [Dd] [C-Fc-f] hex{2}
hex      ::= [0-9A-Fa-f]
number   ::= "-"? whole fraction? exponent? ws
whole    ::= "0" | [1-9] [0-9]{0,77}
fraction ::= "." [0-9]+
exponent ::= [Ee] [+-]? [0-9]{1,16}
ws       ::= (" " | "\n" [\t ]{0,20})?
"""


@dataclass(frozen=True)
class Grammar:
    """With triggers it is lazy: the text is free until one fires, and must match from there on.

    A pattern fires from its first group that is not empty, or else from the start of its match. `prefill` is the
    end of the prompt, which a grammar that is not lazy describes too.
    """

    text: str
    root: str = "root"
    trigger_patterns: tuple[str, ...] = ()
    trigger_tokens: tuple[int, ...] = ()
    prefill: str = ""

    def __post_init__(self) -> None:
        for part in (self.text, self.root):
            if not isinstance(part, str):
                raise ArgumentTypeError(f"A grammar and the name of its root are strings, not {type(part).__name__}")
        check_size(len(self.source()))

    @property
    def lazy(self) -> bool:
        return bool(self.trigger_patterns or self.trigger_tokens)

    def source(self) -> bytes:
        # The parser refuses a lone surrogate, and says where it is.
        return self.text.removeprefix("\ufeff").encode(errors="surrogatepass")


def check_size(size: int) -> None:
    if size > limits.grammar_bytes:
        raise GrammarError(f"The grammar or schema exceeds llama_cpp.limits.grammar_bytes, {limits.grammar_bytes}")


def as_grammar(grammar: Any) -> Grammar | None:
    """Accepts a `Grammar`, None, or anything shaped like a `LlamaGrammar`."""
    if grammar is None or isinstance(grammar, Grammar):
        return grammar
    if not hasattr(grammar, "_grammar"):
        raise ArgumentTypeError(
            f"grammar must be a LlamaGrammar, not {type(grammar).__name__}. Use LlamaGrammar.from_string(text)"
        )
    return Grammar(grammar._grammar, getattr(grammar, "_root", "root"))


def schema_to_gbnf(schema: Any, prop_order: list[str] | None = None, **options: Any) -> str:
    """A grammar whose texts are valid under `schema`, which is JSON text or what that text parses to.

    `options` are fields of the converter's `Options`.
    """
    from .._schema.converter import Options, convert

    grammar = convert(schema, Options(prop_order or (), **options))
    check_size(len(grammar))
    return grammar
