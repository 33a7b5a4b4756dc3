"""The harness for files of small programs that run in another interpreter. It imports nothing of the tests."""

import json
import sys
import traceback
from pathlib import Path

RUN_FILE = """
    import os, runpy, sys
    sys.path.append(os.path.dirname(sys.argv[1]))
    import programs
    programs.main(runpy.run_path(sys.argv[1]), *sys.argv[2:])
"""


def main(namespace, settings, output):
    """Call each `program_*` function with the settings, and write down what it yields, or how it failed."""
    results = {}
    for name, program in namespace.items():
        if name.startswith("program_"):
            print(name, file=sys.stderr, flush=True)  # so that a crash names its program
            try:
                results[name] = json.loads(
                    json.dumps(dict(program(json.loads(settings))), default=lambda x: x.tolist())
                )
            except Exception:
                results[name] = traceback.format_exc()
    Path(output).write_text(json.dumps(results), encoding="utf-8")


def names_in(file):
    lines = Path(file).read_text(encoding="utf-8").splitlines()
    return [line.removeprefix("def ").partition("(")[0] for line in lines if line.startswith("def program_")]


def results_of(run, file, settings, folder, **options):
    output = folder / "results.json"
    run(RUN_FILE, file, json.dumps({**settings, "folder": str(folder)}), output, timeout=500, **options)
    return json.loads(output.read_text(encoding="utf-8"))


def observed(results, name):
    assert isinstance(results[name], dict), results[name]
    assert results[name]
    return results[name]
