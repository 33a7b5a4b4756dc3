"""Putting grammars together from pieces."""

import re
from collections.abc import Container

# What is no rule's name (a string, a character class, a token, a count, a comment), or else a name.
_LEXEME = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|<[^>]*>|\{[^}]*\}|#.*|([A-Za-z0-9-]+)')


def embedded(grammar: str, name: str, keep: Container[str] = ()) -> str:
    """The rules of `grammar`, renamed so that its root is `name` and those not to `keep` meet no other grammar's."""

    def rename(match: re.Match[str]) -> str:
        return match[0] if not match[1] or match[1] in keep else name if match[1] == "root" else f"{name}-x-{match[1]}"

    return _LEXEME.sub(rename, grammar) + "\n"


def _escaped(text: str) -> str:
    return "".join(char if char.isalnum() else f"\\U{ord(char):08X}" for char in text)


def literal(text: str) -> str:
    return f'"{_escaped(text)}"'


def loose(text: str) -> str:
    """The text, with a little white space of any kind, or none, wherever it has some."""
    return r" [ \n]{0,4} ".join(map(literal, re.split(r"\s+", text)))


def word_other_than(marker: str) -> str:
    """The beginning of any other text: up to where it differs from `marker`, and the rest of that word."""
    differs = (f"{literal(marker[:at])} [^{_escaped(char)} \\n]" for at, char in enumerate(marker))
    return rf"({' | '.join(differs)}) [^{_escaped(marker[0])} \n]{{0,16}}"


def without(marker: str, name: str) -> str:
    """Rules under which `name` is any text free of `marker`, whose first character recurs in it only at once."""
    states = [name, *(f"{name}-{matched}" for matched in range(1, len(marker)))]
    rules = []
    for matched, char in enumerate(marker):
        branches = ['""', f"[^{_escaped(marker[0] + char)}] {name}"]
        if len(marker) > 1 and (char != marker[0] or not matched):
            branches.append(f"{literal(marker[0])} {states[1]}")
        if 0 < matched < len(marker) - 1:
            branches.append(f"{literal(char)} {states[matched + 1]}")
        rules.append(f"{states[matched]} ::= {' | '.join(branches)}\n")
    return "".join(rules)
