"""Reads a pickle as a description of its objects. Nothing that it names is imported or called.

`pickle.Unpickler.find_class` is no boundary: numpy's own constructors can be told to take bytes for pointers, and a
few wrong bytes make the unpickler fill the memory or overflow the stack.
"""

import pickletools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "SHORT_BINUNICODE", "BINUNICODE"}
_LITERALS |= {"SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_WITHOUT_EFFECT = {"PROTO", "FRAME", "READONLY_BUFFER", "STOP"}


@dataclass(eq=False, repr=False)
class Named:
    """A class or function or, with `arguments`, what calling it would have made."""

    kind: str
    arguments: Any = None
    state: Any = None


def read(data: bytes, kinds: Mapping[tuple[str, str], str]) -> Any:
    """The value of a pickle of protocol 4 or 5 that holds only numbers, strings, tuples, dicts and `kinds`.

    `kinds` gives each allowed module and name its `Named.kind`. Anything else raises `ValueError`.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: list[Any] = []

    def take(start: int) -> tuple[Any, ...]:
        taken, stack[start:] = tuple(stack[start:]), ()
        return taken

    try:
        for opcode, argument, _ in pickletools.genops(data):
            match opcode.name, stack:
                case name, _ if name in _LITERALS:
                    stack.append(argument)
                case name, _ if name in _CONSTANTS:
                    stack.append(_CONSTANTS[name])
                case name, _ if name in _WITHOUT_EFFECT:
                    pass
                case "MEMOIZE", [*_, top]:
                    memo.append(top)
                case "BINGET" | "LONG_BINGET", _ if isinstance(argument, int):
                    stack.append(memo[argument])
                case "MARK", _:
                    marks.append(len(stack))
                case "TUPLE", _:
                    stack.append(take(marks.pop()))
                case "TUPLE1" | "TUPLE2" | "TUPLE3", _:
                    stack.append(take(-int(opcode.name[-1])))
                case "EMPTY_DICT", _:
                    stack.append({})
                case "SETITEMS", _:
                    items = take(marks.pop())
                    if not isinstance(stack[-1], dict) or not all(isinstance(key, str) for key in items[::2]):
                        raise ValueError("its pickle has keys that are not names")
                    stack[-1].update(zip(items[::2], items[1::2], strict=True))
                case "STACK_GLOBAL", [*_, str(module), str(name)]:
                    if (module, name) not in kinds:
                        raise ValueError(f"its pickle names {f'{module}.{name}'!a:.100}")
                    stack[-2:] = [Named(kinds[module, name])]
                case "REDUCE" | "NEWOBJ", [*_, Named(kind, None), tuple(arguments)]:
                    stack[-2:] = [Named(kind, arguments)]
                case "BUILD", [*_, Named() as made, _]:
                    made.state = stack.pop()
                case name, _:
                    raise ValueError(f"its pickle has an unexpected {name}")
        return stack.pop()
    except IndexError:
        raise ValueError("its pickle is damaged") from None
