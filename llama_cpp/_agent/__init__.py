"""Python's functions as tools, and its types as answers. Both need the `agent` extra."""

from importlib.util import find_spec

if not (find_spec("pydantic") and find_spec("docstring_parser")):
    raise ImportError("Functions as tools, `run_tools` and `parse` need the package's `agent` extra.")
