"""How another Python is started. In a frozen or embedded program `sys.executable` is the program itself."""

import os
import re
import sys
from pathlib import Path
from typing import Any, Literal

# Our PyInstaller hook sets this in `sys`, and hands a start with this flag to `_child` before the program runs.
_HOOK, _FLAG = "_llama_cpp_hook", "--llama-cpp-child"
# `_child` removes it. A process that still has it was taken for a Python, and is running some program instead.
_STARTED_AS_CHILD = "_LLAMA_CPP_CHILD"
# The last line of a converter or quantizer that has done its work.
FINISHED = "llama_cpp: finished"
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*[dtw_]*(\.exe)?", re.IGNORECASE)
_ADVICE = "Name a Python of this version with multiprocessing.set_executable."


class NoPython(OSError):
    """Nothing that can be started would run our code."""


def child_command(job: Literal["worker", "converter", "quantizer"], *arguments: object) -> list[str]:
    """It runs none of the program's own code, so that needs no `__main__` guard."""
    if _STARTED_AS_CHILD in os.environ:
        raise NoPython(f"{os.environ[_STARTED_AS_CHILD]} was started as a Python, but ran a program. {_ADVICE}")
    if hasattr(sys, _HOOK):
        return [sys.executable, _FLAG, job, *map(str, arguments)]
    flags = ["-E"] * sys.flags.ignore_environment + ["-s"] * sys.flags.no_user_site
    # Not PYTHONPATH, which a Python with a ._pth file ignores.
    script, path = str(Path(__file__).with_stem("_child")), _search_path()
    return [_interpreter(), *flags, script, str(len(path)), *path, job, *map(str, arguments)]


def child_options(command: list[str], environment: dict[str, str]) -> dict[str, Any]:
    """For `Popen`. A terminal's Ctrl-C is for the parent to act on, and so does not reach the child."""
    import subprocess

    environment = environment | {_STARTED_AS_CHILD: command[0]}
    environment.pop("PYINSTALLER_RESET_ENVIRONMENT", None)  # it would unpack the program again
    if sys.platform == "win32":
        return {"env": environment, "creationflags": subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"env": environment, "start_new_session": True}


def is_frozen() -> bool:
    return bool(getattr(sys, "frozen", False))


def _interpreter() -> str:
    chosen = getattr(sys.modules.get("multiprocessing.spawn"), "get_executable", lambda: None)()
    if chosen and os.fsdecode(chosen) != sys.executable:
        return os.path.abspath(found) if os.path.dirname(found := os.fsdecode(chosen)) else found
    if is_frozen():
        raise NoPython(f"this program is frozen without this package's PyInstaller hook. {_ADVICE}")
    own = Path(sys.executable or "")
    programs = [own] if _INTERPRETER.fullmatch(own.name) else []
    if sys.platform == "win32":
        names = ["python.exe", "Scripts/python.exe", "bin/python.exe"]
    else:
        names = [f"bin/python{sys.version_info.major}.{sys.version_info.minor}"]
    programs += [Path(prefix, name) for prefix in (sys.exec_prefix, sys.base_exec_prefix) for name in names]
    for program in programs:
        if os.access(program, os.X_OK):
            return str(program)
    raise NoPython(f"this program embeds Python, and {sys.exec_prefix} has no {names[0]}. {_ADVICE}")


def _search_path() -> list[str]:
    """This process's, and the folder of this package, which a host may have taken off it since the import."""
    entries = list(dict.fromkeys(os.path.abspath(entry) for entry in sys.path if entry and isinstance(entry, str)))
    home = os.path.abspath(Path(__file__).parents[1])
    return entries if home in entries else [home, *entries]
