"""What the commands print. File names and model text must not be able to drive a terminal."""

import argparse
import re
import sys
from typing import NoReturn

# Control characters but tab and line feed, and the marks that reorder the text around them.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_BREAKS = re.compile("[\t\n\u2028\u2029]+")


def inert(text: str) -> str:
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(value: object) -> str:
    return _BREAKS.sub(" ", inert(str(value))).strip()


def report(message: object) -> None:
    print(f"llama-cpp: {one_line(message)}", file=sys.stderr)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        report(f"{message}. See `{self.prog} --help`.")
        self.exit(2)
