"""Virtual environments for packages that cannot live beside ours. Each is made on first use and kept in build/."""

import hashlib
import os
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

from filelock import FileLock

from tests.support.process import ROOT


def cached_venv(name, recipe, fill):
    """The interpreter of a venv that `fill(interpreter)` has set up. It is made anew when `recipe` changes."""
    system = "-windows" if os.name == "nt" else ""  # Wine and WSL share a checkout with Linux
    folder = ROOT / "build" / f"venv-{name}-py{sys.version_info.major}.{sys.version_info.minor}{system}"
    interpreter = str(folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    stamp, digest = folder / "recipe.sha256", hashlib.sha256(repr((recipe, sys.base_prefix)).encode()).hexdigest()
    folder.parent.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (stamp.exists() and stamp.read_text() == digest):
            venv.create(folder, clear=True, symlinks=os.name != "nt", with_pip=True)
            fill(interpreter)
            stamp.write_text(digest)
    return interpreter


def pip_install(interpreter, *arguments, env=None):
    checked([interpreter, "-I", "-m", "pip", "install", "--quiet", "--no-compile", *arguments], timeout=None, env=env)


def set_up_at_start(interpreter, environment, *module_folders):
    site = run_isolated(interpreter, "import sysconfig; print(sysconfig.get_path('purelib'))").stdout.strip()
    lines = [f"import os; os.environ.update({environment!a})", *module_folders]
    Path(site, "tests.pth").write_text("\n".join(lines), encoding="locale")


def run_isolated(interpreter, code, *args, timeout=120, env=None):
    """Like `run_python`, with neither the checkout nor PYTHONPATH on the module path."""
    command = [interpreter, "-I", "-X", "utf8", "-X", "faulthandler", "-c", textwrap.dedent(code), *map(str, args)]
    return checked(command, timeout=timeout, env=env)


def checked(command, *, timeout, env):
    result = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="backslashreplace",
        timeout=timeout,
        env={**os.environ, **(env or {})},
    )
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result
