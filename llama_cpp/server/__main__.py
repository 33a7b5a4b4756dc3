"""`python -m llama_cpp.server`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator

from .. import _startup
from .._errors import LlamaError


def main(argv: list[str] | None = None) -> None:
    """Serve until SIGTERM or Ctrl-C. `argv` holds the flags; by default they are the process's own."""
    _run(argparse.ArgumentParser(), argv)


def _run(parser: argparse.ArgumentParser, argv: list[str] | None) -> None:
    try:
        from ._assembly import build_app
        from ._config import settings_from
        from ._serving import serve
        from .cli import _given, add_args_from_model
        from .settings import Settings
    except ModuleNotFoundError as error:
        sys.exit(f'The server needs {error.name}. Install this package with its extra: pip install ".[server]"')

    _startup.finish()
    parser.description = "Serve GGUF models through OpenAI's and Anthropic's APIs."
    add_args_from_model(parser, Settings)
    parser.add_argument("--config_file", help="A JSON or YAML file of settings and models. Flags beside it win.")
    args = parser.parse_args(argv)
    # As in llama-cpp-python, these three variables win even over flags.
    flags = _given(Settings, args) | {name.lower(): os.environ[name] for name in ("HOST", "PORT") if os.getenv(name)}
    with _errors_as_exit():
        settings = settings_from(os.getenv("CONFIG_FILE") or args.config_file, flags)
    serve(_errors_as_exit()(lambda: build_app(settings, settings.models)), settings)


@contextlib.contextmanager
def _errors_as_exit() -> Iterator[None]:
    try:
        yield
    except (LlamaError, ValueError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
