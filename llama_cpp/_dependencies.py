"""The libraries that a native library needs: finding them, and naming the one that is missing."""

import ctypes
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path


class MissingLibrary(OSError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} was not found")
        self.name = name


def open_library(file: Path, folders: Sequence[Path] = ()) -> ctypes.CDLL:
    """What the system's own search does not find for `file` is taken from the first of `folders` that has it."""
    if sys.platform == "win32":  # Toolkits are on PATH, which Python's way of loading leaves out.
        folders = [*folders, *(Path(entry).absolute() for entry in os.get_exec_path() if entry)]
    supplied = set()
    while True:
        try:
            return ctypes.CDLL(str(file))
        except OSError as error:
            name = _first_missing(file, error)
            if name is None or name in supplied:
                raise
        found = next((folder / name for folder in (file.parent, *folders) if os.path.isfile(folder / name)), None)
        if found is None:
            raise MissingLibrary(name)
        supplied.add(name)
        open_library(found, folders)


def close_library(library: ctypes.CDLL) -> None:
    import _ctypes

    getattr(_ctypes, "FreeLibrary" if sys.platform == "win32" else "dlclose")(library._handle)


def imported_dlls(file: Path) -> Iterator[str]:
    """The names in the import table of a 64-bit Windows program or DLL."""
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as image:
        (header,) = struct.unpack_from("<I", image, 0x3C)
        n_sections, options_size = struct.unpack_from("<H12xH", image, header + 6)
        options = header + 24
        sections = [struct.unpack_from("<12xIII", image, options + options_size + 40 * i) for i in range(n_sections)]

        def offset(address: int) -> int:
            (found,) = (int(at + address - start) for start, size, at in sections if 0 <= address - start < size)
            return found

        (entry,) = struct.unpack_from("<I", image, options + 120)
        while entry and (name := struct.unpack_from("<12xI", image, offset(entry))[0]):
            yield image[offset(name) : image.find(b"\0", offset(name))].decode()
            entry += 20


if sys.platform == "win32":
    _SEM_FAILCRITICALERRORS = 1
    _kernel = ctypes.WinDLL("kernel32")
    _kernel.GetModuleHandleW.restype = ctypes.c_void_p
    # Otherwise a missing or damaged DLL opens a dialog and waits, here and in a child process.
    _kernel.SetErrorMode(_kernel.GetErrorMode() | _SEM_FAILCRITICALERRORS)

    def _first_missing(file: Path, error: OSError) -> str | None:
        """Windows does not say which."""
        if isinstance(error, FileNotFoundError) and file.is_file():
            for name in imported_dlls(file):
                try:
                    ctypes.CDLL(name)
                except OSError:
                    return name
        return None

    def environment_for(program: Path) -> dict[str, str]:
        """With it, a child finds the DLLs that this process has. It inherits neither `add_dll_directory` nor
        Python's own folder, where the Visual C++ runtime often is."""
        files, path = [program], ctypes.create_unicode_buffer(2**15)
        system = Path(os.environ.get("SYSTEMROOT", "C:/Windows"))
        for file in files:
            for name in imported_dlls(file):
                if handle := _kernel.GetModuleHandleW(name):
                    _kernel.GetModuleFileNameW(ctypes.c_void_p(handle), path, len(path))
                    if (found := Path(path.value)) not in files and not found.is_relative_to(system):
                        files.append(found)
        folders = dict.fromkeys(str(file.parent) for file in files)
        return os.environ | {"PATH": os.pathsep.join([*folders, os.environ.get("PATH", "")])}

else:

    def _first_missing(file: Path, error: OSError) -> str | None:
        # glibc starts with the bare name of what it did not find, and with a path for any other failure.
        found = re.match(r"([^/\s]+\.so[.\d]*): ", str(error))
        return found[1] if found else None

    def environment_for(program: Path) -> dict[str, str]:
        return dict(os.environ)
