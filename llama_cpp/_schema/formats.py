"""The values of `format`, as patterns. They follow the grammars of the RFCs that JSON Schema names."""

_HEX = "[0-9A-Fa-f]"

_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
DATE = rf"(([1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-({_MONTH_AND_DAY})|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?"
OFFSET = f"(Z|[+-]{_CLOCK})"

# Python's timedelta holds any duration with so few digits.
_YEARS, _MONTHS, _WEEKS, _DAYS, _HOURS, _MINUTES = (rf"(\d{{1,6}}{unit})" for unit in "YMWDHM")
_SECONDS = r"(\d{1,8}(\.\d{1,6})?S)"
_PART_OF_DAY = f"(T({_HOURS}{_MINUTES}?{_SECONDS}?|{_MINUTES}{_SECONDS}?|{_SECONDS}))"
DURATION = f"P(({_YEARS}{_MONTHS}?{_DAYS}?|{_MONTHS}{_DAYS}?|{_DAYS}){_PART_OF_DAY}?|{_PART_OF_DAY}|{_WEEKS})"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LAST_TWO = f"({_GROUP}:{_GROUP}|{IPV4})"
_AFTER_GAP = [*(f"({_GROUP}:){{{count}}}{_LAST_TWO}" for count in range(5, -1, -1)), _GROUP, ""]
_BEFORE_GAP = ["", *(f"(({_GROUP}:){{0,{count}}}{_GROUP})?" for count in range(7))]
IPV6 = f"(({_GROUP}:){{6}}{_LAST_TWO}|{'|'.join(map('::'.join, zip(_BEFORE_GAP, _AFTER_GAP, strict=True)))})"

_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
# Counting a label's characters would multiply the states of an address that has a maxLength.
_DOMAIN = r"[A-Za-z0-9]+((-+|\.)[A-Za-z0-9]+)*"
_POINTER = "(/([^/~]|~[01])*)*"


def _uri(letters: str, relative: bool) -> str:
    def one(more: str) -> str:
        return f"([A-Za-z0-9{letters}._~!$&'()*+,;={more}-]|%{_HEX}{_HEX})"

    authority = rf"//({one(':')}*@)?(\[[0-9A-Fa-f:.]+\]|{one('')}*)(:\d*)?(/{one(':@/')}*)?"
    path = f"{one(':@')}{one(':@/')}*"
    whole = f"[A-Za-z][A-Za-z0-9+.-]*:({authority}|/?({path})?)"
    if relative:
        whole = f"({whole}|{authority}|/({path})?|({one('@')}+(/{one(':@/')}*)?)?)"
    return rf"{whole}(\?{one(':@/?')}*)?(#{one(':@/?')}*)?"


def _uuid(version: str) -> str:
    middle = f"{version}{_HEX}{{3}}-[89ABab]{_HEX}{{3}}" if version else f"{_HEX}{{4}}-{_HEX}{{4}}"
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{middle}-{_HEX}{{12}}"


_WIDE = r"\xA0-\uD7FF\uF900-\uFDCF\uFDF0-\uFFEF\u{10000}-\u{1FFFD}\u{20000}-\u{2FFFD}"
_FORMATS = {
    "date": DATE,
    "time": TIME + OFFSET,
    "date-time": f"{DATE}T{TIME}{OFFSET}",
    "duration": DURATION,
    "email": rf"{_ATOM}(\.{_ATOM})*@{_DOMAIN}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": IPV4,
    "ipv6": IPV6,
    "uri": _uri("", False),
    "uri-reference": _uri("", True),
    "iri": _uri(_WIDE, False),
    "iri-reference": _uri(_WIDE, True),
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    **{f"uuid{version}": _uuid(version) for version in ("", *"12345678")},
}
FORMATS = {name: f"^{pattern}$" for name, pattern in _FORMATS.items()}
# The specification's other formats. Any further name is only a note.
UNENFORCED = ("regex", "uri-template", "idn-email", "idn-hostname")
