"""What the commands print. File names and model text must not be able to drive a terminal."""

import argparse
import re
import sys
from typing import Any, NoReturn

# Control characters but tab and line feed, and the marks that reorder the text around them.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_BREAKS = re.compile("[\t\n\u2028\u2029]+")


def inert(text: str) -> str:
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(value: object) -> str:
    return _BREAKS.sub(" ", inert(str(value))).strip()


def report(message: object) -> None:
    print(f"llama-cpp: {one_line(message)}", file=sys.stderr)


class PromptBar:
    """On a terminal, shows how far the model has read, and leaves no trace once the reply begins."""

    def __init__(self) -> None:
        self._bar: Any = None

    def show(self, done: int, total: int) -> None:
        if done == total or not sys.stderr.isatty():
            self.close()
        elif self._bar is not None:
            self._bar.update(done - self._bar.n)
        else:
            from tqdm import tqdm

            # No rate and no time left: the first step also passes over all that was cached.
            layout = "Reading {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} tokens"
            self._bar = tqdm(total=total, initial=done, leave=False, mininterval=0, miniters=1, bar_format=layout)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        report(f"{message}. See `{self.prog} --help`.")
        self.exit(2)
