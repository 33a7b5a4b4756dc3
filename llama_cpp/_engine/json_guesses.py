"""Guesses what a model will choose where a JSON grammar lets it: white space, brackets, and where a value ends.

A value is often copied from the prompt, so its rest is looked up there. The chances below are only starting points:
each kind of guess is corrected by how it has done in this request. A wrong guess costs time, and nothing else.
"""

import re
from typing import NamedTuple

_SPACE, _DIGITS = b" \t\r\n", b"0123456789"
_OTHER, _END = b"\x80", b"\xff"  # among a branch's options
# More options than this mean free text, such as the inside of a string.
_FREE_TEXT, _FEW_OPTIONS = 80, 6
# How far back to look for the current value and for its source, so that the work does not grow with the text.
_NEAR, _FAR = 512, 16384
_LONGEST_LOOKUP = 48
_PRIOR_WEIGHT = 2

_GAP_AFTER = re.compile(rb'"\s*(:)(\s*)\S|( ?,)(\s*)["{]|([{\[])(\s*)["{\d]')
_GAP_BEFORE = re.compile(rb'["\d\]}](\s*)([,:}\]])(?=\s|$|["}\],])')
_INDENT = re.compile(rb'[{\[]\n([ \t]+)["{\d]')
_WORD = rb"(?:[\w\x80-\xff]|[@./:+'-]+(?=\w))"
_REST_OF_WORD, _NEXT_WORD = re.compile(_WORD + b"+"), re.compile(rb",? (" + _WORD + b"+)")
_REST_OF_PHRASE = re.compile(rb"\w*(?: \w{5,})*\W")
_REST_OF_NUMBER = re.compile(rb"\d*(?:\.\d+)?")
_KEY = re.compile(rb'("[^"]*") ?:')
_ADDRESS = re.compile(rb"\.(?:com|org|net|edu|gov)$")


class Guess(NamedTuple):
    text: bytes
    chance: float


class JsonGuesser:
    def __init__(self, prompt: bytes) -> None:
        self._text = bytearray(prompt)
        self._output_start = len(prompt)
        # The white space that the model last wrote after and before each punctuation mark.
        self._after: dict[bytes, bytes] = {}
        self._before: dict[bytes, bytes] = {}
        self._indent = b""
        # For each kind of guess, how many were right and how many were made.
        self._record: dict[tuple[str, bytes], tuple[int, int]] = {}
        self._unchecked: list[tuple[int, bytes, tuple[str, bytes]]] = []
        self._recent = b""
        self._end = 0

    def observe(self, said: bytes) -> None:
        self._text += said
        for offset, text, kind in self._unchecked:
            actual = self._text[offset : offset + len(text)]
            if len(actual) < len(text) and text.startswith(actual):
                break
            right, made = self._record.get(kind, (0, 0))
            self._record[kind] = right + (actual == text), made + 1
            if actual != text:
                break
        self._unchecked = []
        # A little of the older text too, since a gap may have begun there.
        recent = bytes(self._text[max(len(self._text) - len(said) - 32, self._output_start) :])
        for match in _GAP_AFTER.finditer(recent):
            mark, gap = (group for group in match.groups() if group is not None)
            self._after[mark] = gap
        self._before.update((mark, gap) for gap, mark in _GAP_BEFORE.findall(recent))
        if not self._indent and (first := _INDENT.search(recent)):
            self._indent = first[1]

    def start_draft(self) -> None:
        self._unchecked = []

    def guess(self, drafted: bytes, options: bytes, keys: list[bytes]) -> Guess | None:
        """What follows the text and `drafted`, given the characters and the ends of keys that the grammar allows."""
        self._end = len(self._text) + len(drafted)
        self._recent = bytes(self._text[max(len(self._text) - _NEAR, self._output_start) :]) + drafted
        if keys:
            return self._key(keys)
        if len(options) > _FREE_TEXT:
            return self._in_string() if b'"' in options else None
        solid = options.translate(None, _SPACE)
        if self._recent[-1:].isdigit() and len(others := solid.translate(None, _DIGITS)) < len(solid):
            return self._in_number(others.translate(None, b".eE"), options)
        return self._copied(options) or self._punctuation(solid, options)

    def gap_instead(self, options: bytes) -> Guess:
        """In place of the last guess, once the model is known to go on with white space."""
        self._unchecked.pop()
        opens = self._recent[-1:] in b"{[" and b"\n" in options
        return self._guess(self._line_break() if opens else b" ", "unexpected gap", 0.9)

    def _line_break(self) -> bytes:
        """After an opening bracket."""
        return b"\n" + _margin(self._recent.rstrip()) + (self._indent or b"  ")

    def _guess(self, text: bytes, kind: str, prior: float, *, per_key: bool = False) -> Guess:
        key = self._recent.rpartition(b'":')[0].rpartition(b'"')[2] if per_key else b""
        right, made = self._record.get((kind, key), (0, 0))
        self._unchecked.append((self._end, text, (kind, key)))
        return Guess(text, (right + prior * _PRIOR_WEIGHT) / (made + _PRIOR_WEIGHT))

    def _key(self, endings: list[bytes]) -> Guess:
        """The key that followed the last one before, in the output or the prompt; or else the next in order."""
        before, _, begun = self._recent.rpartition(b'"')
        if previous := _KEY.findall(before):
            earlier = self._text.rfind(previous[-1], max(len(self._text) - _FAR, 0))
            if earlier >= self._end - len(self._recent) + before.rfind(previous[-1]):
                earlier = self._text.rfind(previous[-1], max(len(self._text) - _FAR, 0), earlier)
            following = self._text[earlier + len(previous[-1]) : earlier + _NEAR] if earlier >= 0 else b""
            place, ending = min((following.find(b'"' + begun + end) % (_NEAR + 1), end) for end in endings)
            if place < _NEAR:
                return self._guess(ending, "key as before", 0.95)
        is_named = self._text.find(begun + endings[0][:-1], max(len(self._text) - _FAR, 0)) >= 0
        return self._guess(endings[0], f"next key, named: {is_named}", 0.99 if is_named else 0.9)

    def _punctuation(self, solid: bytes, options: bytes) -> Guess | None:
        mark, prior = _likeliest(solid)
        gap = self._gap(mark, options)
        if not mark:
            return self._guess(gap, "gap", 0.9) if gap else None
        if self._recent == b"{":
            return self._guess(gap + mark, "first gap", 0.65 * prior)
        if prior == 1:
            return self._guess(gap + mark, f"gap before {mark!r}", 0.95)
        return self._guess(gap + mark, f"choice of {solid!r}", prior, per_key=True)

    def _gap(self, following: bytes, options: bytes) -> bytes:
        """What is still missing of the white space before `following`."""
        stripped = self._recent.rstrip()
        last, written = stripped[-1:], self._recent[len(stripped) :]
        line = stripped.rpartition(b"\n")[2]
        margin = _margin(line)
        indents = b"\n" in self._after.get(b"{", b"")
        if stripped == b"{":
            # Chat models like to indent an answer, and take a space where the grammar allows no more.
            gap = self._line_break() if b"\n" in options or b"\n" in written else b" "
        elif last in (b"{", b"["):
            gap = self._after.get(last, self._after.get(b"{", b"") if last == b"{" or indents else b"")
            gap = self._line_break() if b"\n" in gap else gap
        elif stripped.endswith(b" ,"):
            gap = self._after.get(b" ,", b"")
        elif last == b",":
            gap = self._after.get(last, b"\n" if indents else self._after.get(b":", b" "))
            gap = b"\n" + margin if b"\n" in gap else gap
        elif last == b":":
            gap = self._after.get(last, b" ")
        elif indents and following in (b"}", b"]") and line.count(b"[") <= line.count(b"]"):
            gap = b"\n" + margin.removesuffix(self._indent)
        else:
            gap = self._before.get(following, self._after.get(b"{", b"")[:1] if following == b"}" else b"")
        rest = gap[len(written) :] if gap.startswith(written) else b""
        return rest if rest[:1] in options else b""

    def _in_number(self, endings: bytes, options: bytes) -> Guess | None:
        number = self._recent[len(self._recent.rstrip(_DIGITS + b".")) :]
        following = self._source_after(number)
        if following and (match := _REST_OF_NUMBER.match(following)) and match[0]:
            return self._guess(match[0], "copied digits", 0.75, per_key=True)
        mark, prior = _likeliest(endings)
        if not mark:
            return self._copied(options)
        ends = 0.8 if following else (0.3, 0.55, 0.4, 0.7)[min(len(number), 4) - 1]
        kind = f"end of a number after {min(len(number), 6)}, copied: {bool(following)}"
        return self._guess(self._gap(mark, options) + mark, kind, ends * prior, per_key=True)

    def _in_string(self) -> Guess | None:
        if not (value := self._open_string()):
            return None
        words = value.split(b" ")
        is_name = not words[-1][:1].islower()
        following = self._source_after(value[-_LONGEST_LOOKUP:])
        if not following and b"@" in value and value.rpartition(b"@")[2].isalpha():
            return self._guess(b".com", "domain", 0.6)
        if not following:
            chance = _chance_of_end(words, is_name)
            kind = f"end after {min(len(words), 4)} words, usually {chance}"
            return self._guess(b'"', kind, chance, per_key=True) if chance else None
        if match := _REST_OF_WORD.match(following):
            return self._guess(match[0], "copied letters", 0.85 if len(value) > 2 else 0.6, per_key=True)
        if match := _NEXT_WORD.match(following):
            word, after_comma = match[1], match[0].startswith(b",")
            if len(words) > 3 or (is_name and not word[:1].islower() and not after_comma):
                return self._guess(match[0], "copied word", 0.85, per_key=True)
            # Short words mostly join phrases, and long ones belong to them.
            if not is_name and len(word) > 4 and not after_comma:
                return self._guess(match[0], "copied lower-case word", 0.6, per_key=True)
        if len(words) > 4 and following[:1] in b".!?":
            return self._guess(following[:1], "copied full stop", 0.7, per_key=True)
        return self._guess(b'"', "end of a copy", 0.75, per_key=True)

    def _copied(self, options: bytes) -> Guess | None:
        """The next character of a string with a pattern or an enum, if the text holds such a string already."""
        value = self._open_string()
        following = self._source_after(value[-_LONGEST_LOOKUP:])[:1] if value else b""
        return self._guess(following, "copied character", 0.9) if following and following in options else None

    def _open_string(self) -> bytes:
        """What there is of the string that the text ends in; nothing if it does not seem to end in one."""
        before, _, value = self._recent.replace(b'\\"', b"''").rpartition(b'"')
        return value if before.rstrip()[-1:] in (b":", b",", b"[", b"{") else b""

    def _source_after(self, value: bytes) -> bytes:
        """What follows the latest earlier `value` that starts a word, with capitals if the model has added them."""
        if (following := self._following(value)) or not value.istitle() or len(value) < 4:
            return following
        phrase = _REST_OF_PHRASE.match(self._following(value.lower()))
        return (value + phrase[0]).title()[len(value) :] if phrase else b""

    def _following(self, value: bytes) -> bytes:
        text = self._text
        start, end = max(len(text) - _FAR, 0), min(self._end, len(text) + len(value)) - len(value)
        for _ in range(8):
            if (found := text.rfind(value, start, end)) < 0:
                break
            if not text[found - 1 : found].isalnum() or len(value) == _LONGEST_LOOKUP:
                return bytes(text[found + len(value) : found + len(value) + _LONGEST_LOOKUP])
            end = found + len(value) - 1
        return b""


def _margin(text: bytes) -> bytes:
    line = text.rpartition(b"\n")[2]
    return line[: len(line) - len(line.lstrip())]


def _likeliest(options: bytes) -> tuple[bytes, float]:
    """One of the options and its chance, or nothing where a guess is hopeless."""
    if len(options) == 1:
        return (b"", 0.0) if options in (_OTHER, _END) else (options, 1.0)
    for mark, chance in ((b",", 0.65), (b'"', 0.8 if len(options) < _FEW_OPTIONS else 0.55), (b"{", 0.8)):
        if mark in options:
            return mark, chance
    if b"t" in options and len(options) == 2:
        return b"t", 0.55
    if 0 < len(options) < _FEW_OPTIONS and options[:1].isalpha():
        return options[:1], 1 / len(options)
    return b"", 0.0


def _chance_of_end(words: list[bytes], is_name: bool) -> float:
    """That a string which is copied from nowhere ends after these words."""
    last = words[-1]
    if _ADDRESS.search(last):
        return 0.9
    if last[-1:] in (b".", b"!", b"?"):
        return 0.55 if len(words) > 3 else 0.0
    if b"@" in last or not (last[-1:].isalnum() or last[-1:] >= _OTHER):
        return 0.0
    if len(words) > 3 or (len(last) < 3 and not last.isupper()) or len(last) == 1:
        return 0.1
    return 0.3 if len(words) == 1 or not is_name else 0.6
