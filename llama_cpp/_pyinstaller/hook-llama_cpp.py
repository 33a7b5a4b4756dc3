"""Bundles what no import statement names: the native libraries and programs, and the modules that load on first use."""

import sys
from pathlib import Path

from llama_cpp._library import library_folder

hiddenimports = [f"llama_cpp.{name}" for name in ("_async", "llama_chat_format", "llama_embedding", "llama_multimodal")]
_backend_wheels = [Path(entry, "llama_cpp_backends") for entry in sys.path]
_places = {library_folder(): "llama_cpp/lib"} | {folder: folder.name for folder in _backend_wheels if folder.is_dir()}
# PyInstaller tells the binaries among these by their content, and adds the libraries that they link to.
datas = [
    (str(file), str(place / file.parent.relative_to(folder)))
    for folder, place in _places.items()
    for file in folder.rglob("*")
    if file.is_file() and file.suffix != ".pyc"
]
