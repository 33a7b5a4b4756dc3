"""`python -m llama_cpp.server`."""

import argparse
import os
import sys

from .._errors import LlamaError


def main(argv: list[str] | None = None) -> None:
    """Serve until SIGTERM or Ctrl-C. `argv` holds the flags; by default they are the process's own."""
    _run(argparse.ArgumentParser(), argv)


def _run(parser: argparse.ArgumentParser, argv: list[str] | None) -> None:
    try:
        from ._assembly import build_app
        from ._config import settings_from
        from ._serving import check_can_serve, serve
        from .cli import _given, add_args_from_model
        from .settings import Settings
    except ModuleNotFoundError as error:
        sys.exit(f'The server needs {error.name}. Install this package with its extra: pip install ".[server]"')

    parser.description = "Serve GGUF models through OpenAI's API."
    add_args_from_model(parser, Settings)
    parser.add_argument("--config_file", help="A JSON or YAML file of settings and models. Flags beside it win.")
    args = parser.parse_args(argv)
    # As in llama-cpp-python, these three variables win even over flags.
    flags = _given(Settings, args) | {name.lower(): os.environ[name] for name in ("HOST", "PORT") if os.getenv(name)}
    try:
        settings = settings_from(os.getenv("CONFIG_FILE") or args.config_file, flags)
        check_can_serve(settings)
        app = build_app(settings, settings.models)
    except (LlamaError, ValueError, OSError) as error:
        sys.exit(str(error))
    serve(app, settings)


if __name__ == "__main__":
    main()
