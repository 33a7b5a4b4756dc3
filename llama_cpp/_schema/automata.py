"""Finite automata, for what a grammar cannot say directly: look-arounds, and fitting several patterns or none.

A state is a term that describes the rest of the text. Its moves are Brzozowski's derivatives.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from .regex import ANYTHING, LAST, Ahead, Behind, Chars, Choice, Node, Ranges, Repeat, Sequence, subtract, union

MOST_STATES = 4000
_MOST_WORK = 2_000_000  # about half a second
_SURROGATES = ((0xD800, 0xDFFF),)
_NONE, _ALL = 0, 1  # the terms that match no text and any text

_State = TypeVar("_State", bound=Hashable)
_Context = frozenset[Chars]  # the sets of look-behinds that hold the last character


class TooLarge(Exception):
    """The automaton would take too long to build."""


class State(NamedTuple):
    moves: dict[int, Ranges]  # by target
    accepts: bool


Automaton = list[State]  # it starts at 0, and every state leads to one that accepts; empty if nothing matches


def explore(start: _State, visit: Callable[[_State], tuple[Iterable[tuple[Ranges, _State]], bool]]) -> Automaton:
    """`visit` gives a state's moves, and whether it accepts."""
    numbers, order, states = {start: 0}, [start], []
    sources: dict[int, list[int]] = {}
    for number, state in enumerate(order):
        moves, accepts = visit(state)
        spans: dict[int, list[tuple[int, int]]] = {}
        for ranges, target in moves:
            if numbers.setdefault(target, len(order)) == len(order):
                order.append(target)
            spans.setdefault(numbers[target], []).extend(ranges)
        for index in spans:
            sources.setdefault(index, []).append(number)
        states.append((spans, accepts))
        if len(order) > MOST_STATES:
            raise TooLarge

    live = [number for number, (_, accepts) in enumerate(states) if accepts]
    for number in live:
        live += sources.pop(number, ())
    kept = {old: new for new, old in enumerate(sorted(set(live)))}
    return [
        State({kept[target]: union(ranges) for target, ranges in spans.items() if target in kept}, accepts)
        for spans, accepts in map(states.__getitem__, kept)
    ]


def distances(automaton: Automaton) -> list[tuple[int, int | None]]:
    """For each state, the fewest and the most characters that can follow."""
    sources: list[list[int]] = [[] for _ in automaton]
    for number, state in enumerate(automaton):
        for target in state.moves:
            sources[target].append(number)
    least = {number: 0 for number, state in enumerate(automaton) if state.accepts}
    for number in (queue := list(least)):
        for source in sources[number]:
            if source not in least:
                least[source] = least[number] + 1
                queue.append(source)
    # A state that leads to a loop is never settled.
    most: dict[int, int] = {}
    unsettled = [len(state.moves) for state in automaton]
    for number in (queue := [number for number, count in enumerate(unsettled) if not count]):
        most[number] = max((most[target] + 1 for target in automaton[number].moves), default=0)
        for source in sources[number]:
            unsettled[source] -= 1
            if not unsettled[source]:
                queue.append(source)
    return [(least[number], most.get(number)) for number in range(len(automaton))]


class Search:
    """The texts in which each `required` pattern is found, and no `forbidden` one."""

    def __init__(self, required: Iterable[Node], forbidden: Iterable[Node] = ()) -> None:
        self.work = 0
        self._terms: list[tuple[Any, ...]] = [("or", ()), ("and", ())]
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._moves: dict[tuple[int, _Context], list[int]] = {}
        required, forbidden = list(required), list(forbidden)
        self._find_classes([*required, *forbidden])
        self._each = found = [self._then(ANYTHING, self._then(node, _ALL)) for node in (*required, *forbidden)]
        self._start = self._join("and", [*found[: len(required)], *map(self._negate, found[len(required) :])])

    def matches(self, text: str) -> bool:
        term, context = self._start, frozenset[Chars]()
        for character in text:
            index = self._class_of[bisect_right(self._cuts, ord(character)) - 1]
            term, context = self._step(term, context)[index], self._contexts[index]
        return self._step(term, context)[-1] == _ALL

    def automaton(self) -> Automaton:
        def visit(state: tuple[int, _Context]) -> tuple[Iterable[tuple[Ranges, tuple[int, _Context]]], bool]:
            *targets, at_end = self._step(*state)
            moves = zip(self._classes, zip(targets, self._contexts, strict=True), strict=True)
            return (move for move in moves if move[0] and move[1][0] != _NONE), at_end == _ALL

        return explore((self._start, frozenset[Chars]()), visit)

    def combinations(self) -> set[tuple[bool, ...]]:
        """Which of the patterns can be found in one text while the others are not."""
        found, seen = set(), {start := (tuple(self._each), frozenset[Chars]())}
        for terms, context in (todo := [start]):
            *columns, at_end = zip(*(self._step(term, context) for term in terms), strict=True)
            self._spend(len(terms) * len(columns))
            found.add(tuple(term == _ALL for term in at_end))
            todo += (new := set(zip(columns, self._contexts, strict=True)) - seen)
            seen |= new
        return found

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > _MOST_WORK:
            raise TooLarge

    def _find_classes(self, nodes: list[Node]) -> None:
        """Parts the characters into classes, within which the patterns make no difference."""
        self._members: dict[Chars, set[int]] = {}
        behind = set()
        for node in (nodes := [*nodes, ANYTHING]):
            if isinstance(node, Chars):
                self._members[node] = set()
            elif isinstance(node, Sequence | Choice):
                nodes += node.items if isinstance(node, Sequence) else node.options
            else:
                nodes.append(node.item)
            if isinstance(node, Behind):
                behind.add(node.item)
        ends = {end for chars in self._members for low, high in chars.ranges for end in (low, high + 1)}
        self._cuts = sorted(ends | {0, LAST + 1})
        places = {cut: place for place, cut in enumerate(self._cuts)}
        sets = list(self._members)
        holders: list[list[int]] = [[] for _ in self._cuts[1:]]
        for number, chars in enumerate(sets):
            for low, high in chars.ranges:
                self._spend(places[high + 1] - places[low])
                for place in range(places[low], places[high + 1]):
                    holders[place].append(number)
        classes: dict[tuple[int, ...], int] = {}
        self._class_of = [classes.setdefault(tuple(numbers), len(classes)) for numbers in holders]
        spans: list[list[tuple[int, int]]] = [[] for _ in classes]
        for place, index in enumerate(self._class_of):
            spans[index].append((self._cuts[place], self._cuts[place + 1] - 1))
        self._classes = [subtract(tuple(ranges), _SURROGATES) for ranges in spans]
        self._contexts = [frozenset(behind.intersection(sets[number] for number in held)) for held in classes]
        for held, index in classes.items():
            for number in held:
                self._members[sets[number]].add(index)

    def _term(self, *parts: Any) -> int:
        if (number := self._numbers.setdefault(parts, len(self._terms))) == len(self._terms):
            self._terms.append(parts)
        return number

    def _then(self, node: Node, rest: int, count: int = 0) -> int:
        """`count` is how many items of a sequence, or repetitions, are done."""
        return self._term("then", node, rest, count)

    def _negate(self, term: int) -> int:
        return _ALL - term if term <= _ALL else self._term("not", term)

    def _join(self, kind: str, terms: Iterable[int]) -> int:
        members: set[int] = set()
        for term in terms:
            members.update(self._terms[term][1] if self._terms[term][0] == kind else (term,))
        neutral = _ALL if kind == "and" else _NONE
        self._spend(len(members))
        if _ALL - neutral in members:
            return _ALL - neutral
        return self._term(kind, frozenset(members)) if len(members) > 1 else next(iter(members), neutral)

    def _join_moves(self, kind: str, rows: list[list[int]]) -> list[int]:
        columns = list(zip(*rows, strict=True))
        self._spend(len(rows) * len(columns) // 4)
        joined = {column: self._join(kind, column) for column in dict.fromkeys(columns)}
        return [joined[column] for column in columns]

    def _step(self, term: int, context: _Context) -> list[int]:
        """What is left of the term after a character of each class; and last, at the end of the text."""
        if (term, context) in self._moves:
            return self._moves[term, context]
        width = len(self._classes) + 1
        self._spend(width + 20)
        self._moves[term, context] = [term if term <= _ALL else _NONE] * width  # a loop of look-aheads comes back here
        kind, operand, *_ = self._terms[term]
        if kind == "then":
            self._moves[term, context] = self._join_moves("or", [[_NONE] * width, *self._ways(term, context)])
        elif kind == "not":
            self._moves[term, context] = list(map(self._negate, self._step(operand, context)))
        elif operand:
            self._moves[term, context] = self._join_moves(kind, [self._step(part, context) for part in operand])
        return self._moves[term, context]

    def _ways(self, start: int, context: _Context) -> list[list[int]]:
        """The moves of each way that leads from `start` to a character."""
        rows, todo, seen = [], [start], set()
        while todo:
            if (term := todo.pop()) in seen:
                continue
            seen.add(term)
            self._spend(10)
            if term == _ALL:
                return [self._step(_ALL, context)]
            _, node, rest, count = self._terms[term]
            if isinstance(node, Chars):
                members = self._members[node]
                rows.append([rest if index in members else _NONE for index in range(len(self._classes) + 1)])
                self._spend(len(self._classes) // 4)
            elif isinstance(node, Sequence):
                after = self._then(node, rest, count + 1) if count + 1 < len(node.items) else rest
                todo.append(self._then(node.items[count], after) if node.items else rest)
            elif isinstance(node, Choice):
                todo += (self._then(option, rest) for option in node.options)
            elif isinstance(node, Repeat):
                if count >= node.least:
                    todo.append(rest)
                if count != node.most:
                    done = min(count + 1, node.least) if node.most is None else count + 1
                    todo.append(self._then(node.item, self._then(node, rest, done)))
            elif isinstance(node, Ahead):
                ahead = self._then(node.item, _ALL)
                both = self._negate(ahead) if node.negated else ahead, rest
                rows.append(self._join_moves("and", [self._step(part, context) for part in both]))
            elif (node.item in context) != node.negated:
                todo.append(rest)
        return rows
