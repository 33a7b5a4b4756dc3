"""GBNF for the texts that fit patterns and have a certain length."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from .algebra import Impossible
from .automata import MOST_STATES, Automaton, TooLarge, distances, explore
from .reader import Reader
from .regex import ANY, ANYTHING, END, NOTHING, START, Chars, Choice, Node, Ranges, Repeat, Sequence, parse, subtract
from .rules import Rules, either, guard, repeat

_ESCAPES = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_SURROGATES = ((0xD800, 0xDFFF),)
_NEVER_RAW = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C), *_SURROGATES)
_ASTRAL = ((0x10000, 0x10FFFF),)
# A set with this many characters is a class, as opposed to text that the pattern dictates.
_CLASS = 16
_SHORT = 40  # a longer body gets a rule


class Patterns:
    def __init__(self, reader: Reader, rules: Rules, escaped: bool) -> None:
        self._reader, self._rules = reader, rules
        self._escaped = escaped  # whether the text stands in a JSON string
        self._characters: dict[Ranges, str] = {}
        self._automata: dict[tuple[tuple[str, ...], ...], Automaton] = {}
        self._made: dict[tuple[object, ...], str | None] = {}

    def text(self, required: Iterable[str], forbidden: Iterable[str], shortest: int, longest: int | None) -> str:
        """The name of a rule for the texts in which each required pattern is found, and no forbidden one."""
        required, forbidden = tuple(dict.fromkeys(required)), tuple(dict.fromkeys(forbidden))
        if (key := (required, forbidden, shortest, longest)) not in self._made:
            self._made[key] = self._text(*key)
        if name := self._made[key]:
            return name
        raise Impossible("no string fits its patterns and lengths")

    def _text(
        self, required: tuple[str, ...], forbidden: tuple[str, ...], shortest: int, longest: int | None
    ) -> str | None:
        if longest is not None and longest < shortest:
            return None
        whole = _whole(self._reader.pattern(required[0]), True, True) if required else ANYTHING
        if len(required) < 2 and not forbidden and _is_plain(whole) and (fitted := _fitted(whole, shortest, longest)):
            return self._rules.add(self._direct(fitted))
        try:
            if (required, forbidden) not in self._automata:
                with self._reader.search(required, forbidden) as search:
                    self._automata[required, forbidden] = search.automaton()
        except TooLarge:
            self._reader.loosened.add("a look-around, length or second pattern beside a pattern with too many states")
            return self._rules.add(self._direct(_fitted(whole, shortest, longest) or whole))
        return self.of_automaton(self._automata[required, forbidden], shortest, longest)

    def numeral(self, pattern: str) -> str:
        return self._rules.add(self._direct(parse(pattern, set())))

    def _direct(self, node: Node) -> str:
        """Without its look-arounds."""
        if isinstance(node, Chars):
            return self._character(node.ranges)
        if isinstance(node, Sequence):
            return " ".join(map(self._direct, node.items)) or '""'
        if isinstance(node, Choice):
            return either(list(map(self._direct, node.options)))
        if isinstance(node, Repeat):
            item = self._direct(node.item)
            return repeat(item if isinstance(node.item, Chars) else f"({item})", node.least, node.most)
        return '""'

    def of_automaton(self, automaton: Automaton, shortest: int = 0, longest: int | None = None) -> str | None:
        if not automaton:
            return None
        ahead = distances(automaton)
        least, most = ahead[0]
        if (longest is not None and least > longest) or (most is not None and most < shortest):
            return None
        counts = least < shortest or (longest is not None and (most is None or most > longest))
        if counts and longest is not None and _may_miss(automaton, shortest, longest):
            self._reader.count(min(len(automaton) * longest, MOST_STATES) // 2)
            with suppress(TooLarge):
                return self.of_automaton(_unrolled(automaton, shortest, longest))

        self._reader.count(len(automaton))
        names = [self._rules.reserve() for _ in automaton]
        for name, state in zip(names, automaton, strict=True):
            moves = {target: f"{self._character(ranges)} {names[target]}" for target, ranges in state.moves.items()}
            plain = " | ".join([*moves.values(), *['""'] * state.accepts])
            counted = [f"{guard('step', *ahead[target])} {move}" for target, move in moves.items()]
            self._rules.define(name, " | ".join(counted + [guard("done")] * state.accepts) if counts else plain, plain)
        return self._rules.add(f"{guard('open', 0, 0, shortest, longest)} {names[0]}", names[0]) if counts else names[0]

    def _character(self, ranges: Ranges) -> str:
        if ranges not in self._characters:
            self._reader.count(len(ranges) // 2 + 2)
            body = _spellings(ranges) if self._escaped else _class(ranges)
            if self._escaped and not subtract(ANY.ranges, ranges + _SURROGATES):
                body = "character"
            self._characters[ranges] = body if len(body) < _SHORT else self._rules.add(body)
        return self._characters[ranges]


def _class(ranges: Iterable[tuple[int, int]]) -> str:
    def spell(code: int) -> str:
        if code < 0x7F and chr(code).isalnum():
            return chr(code)
        return f"\\x{code:02X}" if code < 0x100 else f"\\u{code:04X}" if code < 0x10000 else f"\\U{code:08X}"

    spans = "".join(spell(low) + (f"-{spell(high)}" if high > low else "") for low, high in ranges)
    return f"[{spans}]" if spans else r"[^\x00-\U0010FFFF]"


def _spellings(ranges: Ranges) -> str:
    """The ways in which JSON writes a character of the set. Printable ASCII has only its usual one."""
    raw = subtract(ranges, _NEVER_RAW)
    short = [(ord(key), ord(letter)) for key, letter in _ESCAPES.items() if not subtract(((ord(key),) * 2,), ranges)]
    escapes = [_class((letter, letter) for _, letter in short)] if short else []
    coded = subtract(ranges, ((0x20, 0x7E), *_SURROGATES, *_ASTRAL, *((code, code) for code, _ in short)))
    # Beside dictated text, a second spelling would end what can be drafted.
    if coded and (not raw or sum(high + 1 - low for low, high in ranges) >= _CLASS):
        escapes.append(f'"u" {_hexadecimal(coded, 4)}')
    if not subtract(_ASTRAL, ranges):
        escapes.append('"u" pair')
    options = [_class(raw)] * bool(raw) + ([f"[\\\\] {either(escapes)}"] if escapes else [])
    return f"({' | '.join(options)})" if escapes else _class(raw)


def _hexadecimal(ranges: Ranges, digits: int) -> str:
    if ranges == ((0, 16**digits - 1),):
        return f"hex{{{digits}}}" if digits else ""
    unit = 16 ** (digits - 1)
    firsts: dict[str, str] = {}
    for digit in range(16):
        start, end = digit * unit, (digit + 1) * unit - 1
        inside = [(max(low, start), min(high, end)) for low, high in ranges if low <= end and high >= start]
        if inside:
            rest = _hexadecimal(tuple((low - start, high - start) for low, high in inside), digits - 1)
            firsts[rest] = firsts.get(rest, "") + f"{digit:X}" + f"{digit:x}" * (digit > 9)
    return either([f"[{first}] {rest}".rstrip() for rest, first in firsts.items()])


def _whole(node: Node, open_start: bool, open_end: bool) -> Node:
    """A pattern is searched for, so any text may stand at an end that has no anchor. The anchors there go."""
    if not open_start and not open_end:
        return node
    if isinstance(node, Choice):
        return Choice(tuple(_whole(option, open_start, open_end) for option in node.options))
    items = list(node.items) if isinstance(node, Sequence) else [node]
    if open_start and items and items[0] is START:
        items, open_start = items[1:], False
    if open_end and items and items[-1] is END:
        items, open_end = items[:-1], False
    if open_start and items and isinstance(items[0], Choice) and not _is_plain(items[0]):
        items[0], open_start = _whole(items[0], True, False), False
    if open_end and items and isinstance(items[-1], Choice) and not _is_plain(items[-1]):
        items[-1], open_end = _whole(items[-1], False, True), False
    return Sequence((*[ANYTHING] * open_start, *items, *[ANYTHING] * open_end)) if node is not NOTHING else ANYTHING


def _is_plain(node: Node) -> bool:
    """Whether it has no look-arounds, and no class that is empty."""
    if isinstance(node, Sequence | Choice):
        return all(map(_is_plain, node.items if isinstance(node, Sequence) else node.options))
    if isinstance(node, Repeat):
        return _is_plain(node.item)
    return isinstance(node, Chars) and bool(subtract(node.ranges, _SURROGATES))


def _width(node: Node) -> tuple[float, float]:
    if isinstance(node, Repeat):
        least, most = _width(node.item)
        return least * node.least, most and node.most != 0 and most * (node.most or float("inf"))
    if isinstance(node, Sequence):
        widths = list(map(_width, node.items))
        return sum(least for least, _ in widths), sum(most for _, most in widths)
    if isinstance(node, Choice):
        widths = list(map(_width, node.options))
        return min(least for least, _ in widths), max(most for _, most in widths)
    return (1, 1) if isinstance(node, Chars) else (0, 0)


def _fitted(node: Node, shortest: int, longest: int | None) -> Node | None:
    """The pattern with these bounds on its length, if it has them already or all that varies is one repetition."""
    least, most = _width(node)
    if least >= shortest and (longest is None or most <= longest):
        return node
    items = list(node.items) if isinstance(node, Sequence) else [node]
    varying = [index for index, (low, high) in enumerate(map(_width, items)) if low != high]
    if len(varying) != 1 or not isinstance(run := items[varying[0]], Repeat) or _width(run.item) != (1, 1):
        return None
    fixed = int(least) - run.least
    low, high = max(run.least, shortest - fixed), run.most if longest is None else int(min(most, longest)) - fixed
    items[varying[0]] = replace(run, least=low, most=high)
    return Sequence(tuple(items)) if high is None or low <= high else None


def _may_miss(automaton: Automaton, shortest: int, longest: int) -> bool:
    """Whether a text could get to where all its endings are too short or too long, as under `^(abc)*$`."""
    if shortest <= 1 or longest - shortest >= len(automaton):
        return False
    lengths = [int(state.accepts) for state in automaton]  # of each state's endings, as bits
    if (top := min(longest, MOST_STATES)) * len(automaton) > 50 * MOST_STATES:
        return False
    for _ in range(top):
        before = lengths[:]
        for number in reversed(range(len(automaton))):
            for target in automaton[number].moves:
                lengths[number] |= lengths[target] << 1 & (2 << top) - 1
        if lengths == before:
            break
    return any("0" * (longest - shortest + 1) in f"{bits:b}".strip("0") for bits in lengths)


def _unrolled(automaton: Automaton, shortest: int, longest: int) -> Automaton:
    def visit(place: tuple[int, int]) -> tuple[list[tuple[Ranges, tuple[int, int]]], bool]:
        state, length = automaton[place[0]], place[1]
        moves = [(ranges, (target, length + 1)) for target, ranges in state.moves.items() if length < longest]
        return moves, state.accepts and length >= shortest

    if longest > MOST_STATES:
        raise TooLarge
    return explore((0, 0), visit)
