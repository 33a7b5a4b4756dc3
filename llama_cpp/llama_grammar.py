"""Grammars that constrain what a model says, written in GBNF or made from a JSON schema."""

import codecs
import io
from pathlib import Path
from typing import Any

from ._errors import GrammarError
from ._limits import limits
from ._native.grammar import JSON_GBNF as JSON_GBNF
from ._native.grammar import check_size, schema_to_gbnf

LLAMA_GRAMMAR_DEFAULT_ROOT = "root"


class LlamaGrammar:
    """The text of a grammar. It keeps no state, and is parsed by each call that uses it."""

    def __init__(self, *args: Any, _grammar: str, **kwargs: Any) -> None:
        """Programs use `from_string`, `from_file` or `from_json_schema` instead.

        Args:
            *args: Are ignored.
            _grammar: The GBNF text.
            **kwargs: Are ignored.
        """
        self._grammar = _grammar
        self._root = LLAMA_GRAMMAR_DEFAULT_ROOT

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> "LlamaGrammar":
        """A grammar from GBNF. A mistake in it raises `GrammarError` in the call that uses it.

        Args:
            grammar: The text, which starts at its rule `root`.
            verbose: Has no effect.
        """
        return cls(_grammar=grammar)

    @classmethod
    def from_file(cls, file: str | Path, verbose: bool = True) -> "LlamaGrammar":
        """A grammar from a file of GBNF.

        Args:
            file: Its path. It holds UTF-8, or UTF-16 with a byte order mark, with any kind of line ending.
            verbose: Has no effect.

        Raises:
            GrammarError: The file is unreadable, empty or too large.
        """
        try:
            with open(file, "rb") as stream:
                data = stream.read(limits.grammar_bytes + 1)
            check_size(len(data))
            wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.StringIO(data.decode("utf-16" if wide else "utf-8-sig"), newline=None).read()
        except OSError as error:
            raise GrammarError(f"Cannot read the grammar file: {error}") from None
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise GrammarError(f"Line {line} of the grammar file {file} is not UTF-8. Save it as UTF-8") from None
        if not text:
            raise GrammarError(f"The grammar file {file} is empty")
        return cls.from_string(text, verbose=verbose)

    @classmethod
    def from_json_schema(
        cls, json_schema: str | dict[str, Any], verbose: bool = True, *, open_objects: bool = False
    ) -> "LlamaGrammar":
        """A grammar for the JSON that a schema allows.

        Args:
            json_schema: The schema, as JSON text or as a dict.
            verbose: Has no effect.
            open_objects: Allow all that the specification does, such as keys beyond `properties`.

        Raises:
            GrammarError: The schema is broken or too costly.
        """
        return cls.from_string(json_schema_to_gbnf(json_schema, open_objects=open_objects), verbose=verbose)


def json_schema_to_gbnf(
    schema: str | dict[str, Any], prop_order: list[str] | None = None, *, open_objects: bool = False
) -> str:
    """The GBNF text for a JSON schema. llama.cpp's own programs read it too, and then keep the keys in one order.

    Args:
        schema: The schema, as JSON text or as a dict.
        prop_order: Names of properties that come first, in this order. An object with one of them has a fixed order:
            its required keys, and then the others.
        open_objects: Allow all that the specification does, such as keys beyond `properties`.
    """
    return schema_to_gbnf(schema, prop_order, open_objects=open_objects, portable=True)


ARITHMETIC_GBNF = r"""
root     ::= equation+
equation ::= sum "=" gap operand "\n"
sum      ::= operand ([*+/-] operand)*
operand  ::= (digits | name | "(" gap sum ")") gap
digits   ::= [0-9]+
name     ::= [a-z] [_0-9a-z]*
gap      ::= [\t\n ]*
"""

C_GBNF = r"""
root       ::= function*
function   ::= variable "(" variable? ")" block
variable   ::= ("char" | "float" | "int") gap name
name       ::= [A-Z_a-z] [0-9A-Z_a-z]*
block      ::= "{" (simple ";" | control | comment)* "}"
simple     ::= binding | name gap arguments | "return" gap formula
binding    ::= (variable | name) assigned
assigned   ::= gap "=" gap formula
control    ::= branch | loop
branch     ::= "if(" test ")" block ("else" block)?
loop       ::= ("while(" test | "for(" binding ";" gap test ";" gap name assigned) ")" block
comment    ::= "//" [^\n]* "\n" | "/*" ("*" [^/] | [^*])* "*/"
test       ::= formula ([<>] "="? | [!=] "=") formula
formula    ::= operand ([*+/-] operand)*
operand    ::= "-"* ([0-9]+ | name arguments? | "(" gap formula gap ")")
arguments  ::= "(" (formula ("," gap formula)*)? ")"
gap        ::= [\t\n ]+
"""

LIST_GBNF = r"""
root ::= ("- " text "\n")+
text ::= [^\n-\r\x85\u2028-\u2029]+
"""

_LOOSE_JSON = r"""
mapping  ::= "{" gap (entry ("," gap entry)*)? "}" gap
entry    ::= text ":" gap item
sequence ::= "[" gap (item ("," gap item)*)? "]" gap
item     ::= mapping | sequence | text | (numeral | "null" | "false" | "true") gap
text     ::= ["] (plain | [\\] (["/\\nrtbf] | "u" [0-9A-Fa-f]{4}))* ["] gap
numeral  ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([Ee] [+-]? [0-9]+)?
gap      ::= [\t\n ]*
"""

JSON_ARR_GBNF = rf"""
root     ::= "[\n" gap (item (",\n" gap item)*)? "]"
plain    ::= [^\x00-\x1F"\\\x7F]{_LOOSE_JSON}"""

# Whatever their names suggest, both describe a JSON object in llama-cpp-python, and so they do here.
CHESS_GBNF = JAPANESE_GBNF = rf"""
root     ::= mapping
plain    ::= [^"\\]{_LOOSE_JSON}"""
