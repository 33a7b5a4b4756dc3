"""Bundles what no import statement names: the native libraries and programs, and the modules that load on first use."""

import sys
from pathlib import Path

from llama_cpp._backends import runtime_folders
from llama_cpp._dependencies import imported_dlls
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
if sys.platform == "win32":
    # There it does not look into NVIDIA's packages. The list grows as it is read, since cuBLAS needs cuBLASLt.
    _folders = runtime_folders()
    for _file, _place in datas:
        for _name in imported_dlls(Path(_file)) if _file.endswith(".dll") else ():
            _found = next((str(folder / _name) for folder in _folders if (folder / _name).is_file()), None)
            if _found and _place.startswith("llama_cpp_backends") and (_found, _place) not in datas:
                datas.append((_found, _place))
