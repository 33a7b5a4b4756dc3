"""Where the native libraries are found, and how programs bind more of them."""

import ctypes
import os
import shutil
import sys
from pathlib import Path

import pytest

from llama_cpp import _ctypes_extensions, _ggml, _library
from tests.support import models
from tests.support.process import run_python

PRINT_FILES = """
    from llama_cpp import _ggml, llama_cpp, mtmd_cpp
    print(llama_cpp._lib._name, mtmd_cpp._libmtmd._name, _ggml.libggml._name, sep="\\n")
"""


def copy_libraries(folder):
    return shutil.copytree(_library.library_folder(), folder, ignore=shutil.ignore_patterns("converter", "*shim*"))


def test_the_environment_names_other_folders(tmp_path):
    llama, mtmd = copy_libraries(tmp_path / "llama é"), copy_libraries(tmp_path / "mtmd")
    for environment, expected in [
        ({"LLAMA_CPP_LIB_PATH": str(llama)}, [llama, llama, llama]),
        ({"LLAMA_CPP_LIB_PATH": str(llama), "MTMD_CPP_LIB": str(mtmd)}, [llama, mtmd, llama]),
    ]:
        files = run_python(PRINT_FILES, env=environment).stdout.splitlines()
        assert [Path(file).parent for file in files] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="renames ELF libraries")
@pytest.mark.parametrize("same_commit", [True, False])
def test_llama_runs_on_a_build_with_other_library_names_if_it_is_of_our_commit(tmp_path, same_commit):
    folder, read_commit = copy_libraries(tmp_path / "lib"), _ggml.libggml_base["ggml_commit"]
    read_commit.restype = ctypes.c_char_p
    for file in list(folder.glob("*.so")):
        # Stands in for a stock build's libllama.so.1, with a name of the same length.
        content = file.read_bytes().replace(b"libllama.so\0", b"libllama.s1\0")
        file.write_bytes(content if same_commit else content.replace(read_commit(), read_commit()[::-1]))
    (folder / "libllama.s1").symlink_to("libllama.so")
    code = """
        import sys, llama_cpp
        try:
            llama_cpp.Llama(sys.argv[1], n_threads=1, verbose=False)("Hi", max_tokens=2)
        except llama_cpp.ModelLoadError as error:
            print(error)
        else:
            print(*{line.split(maxsplit=5)[5].strip() for line in open("/proc/self/maps") if "libllama.so" in line})
    """
    output = run_python(code, models.tiny(), env={"LLAMA_CPP_LIB_PATH": str(folder)}).stdout
    assert output == f"{folder}/libllama.so\n" if same_commit else "names another llama.cpp" in output


@pytest.mark.skipif(sys.platform != "linux", reason="names ELF libraries")
def test_a_libllama_that_comes_without_its_ggml_is_refused(tmp_path):
    """Its version text is that of every commit, and the commit that we would read is our own ggml's."""
    shutil.copy(_library.library_folder() / "libllama.so", tmp_path)
    code = """
        import sys, llama_cpp
        try:
            llama_cpp.Llama(sys.argv[1], verbose=False)
        except llama_cpp.ModelLoadError as error:
            print(error)
    """
    environment = {"LLAMA_CPP_LIB_PATH": str(tmp_path), "LD_LIBRARY_PATH": str(_library.library_folder())}
    assert "names another llama.cpp" in run_python(code, models.tiny(), env=environment).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="renames ELF symbols")
def test_the_raw_api_imports_on_a_build_that_lacks_what_our_other_libraries_need(tmp_path):
    folder = copy_libraries(tmp_path / "lib")
    (folder / "libmtmd.so").unlink()
    content = (folder / "libllama.so").read_bytes().replace(b"libllama.so\0", b"libllama.s1\0")
    (folder / "libllama.so").write_bytes(content.replace(b"llama_model_n_embd_inp\0", b"llama_model_n_embd_old\0"))
    code = """
        import sys, llama_cpp
        try:
            llama_cpp.Llama(sys.argv[1])
        except llama_cpp.ModelLoadError as error:
            print(error)
    """
    assert "names another llama.cpp" in run_python(code, models.tiny(), env={"LLAMA_CPP_LIB_PATH": str(folder)}).stdout


def test_the_raw_api_works_and_logs_where_the_shim_cannot_load(tmp_path):
    folder = copy_libraries(tmp_path / "lib")
    for shim in _library.library_folder().glob("*shim*"):
        (folder / shim.name).write_text("not a library")
    code = """
        import logging, sys, llama_cpp
        logging.basicConfig(stream=sys.stdout)
        llama_cpp.llama_model_load_from_file(b"missing.gguf", llama_cpp.llama_model_default_params())
    """
    assert "ERROR:llama-cpp-python:" in run_python(code, env={"LLAMA_CPP_LIB_PATH": str(folder)}).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="names ELF libraries")
def test_of_two_copies_of_ggml_the_versioned_one_is_loaded(tmp_path):
    for name in ("libggml-base.so", "libggml-base.so.1"):
        (tmp_path / name).symlink_to(_ggml.libggml_base._name)
    assert _library.load_shared_library("ggml-base", tmp_path)._name.endswith(".so.1")


def test_a_folder_without_the_library_is_an_error_that_names_it(tmp_path):
    code = """
        try:
            import llama_cpp.llama_cpp
        except FileNotFoundError as error:
            print(error)
    """
    message = run_python(code, env={"LLAMA_CPP_LIB_PATH": str(tmp_path)}).stdout
    assert str(tmp_path) in message
    assert "LLAMA_CPP_LIB_PATH" in message


def test_a_damaged_library_is_a_runtime_error(tmp_path):
    (tmp_path / ("broken.dll" if os.name == "nt" else "libbroken.so")).write_text("not a library")
    with pytest.raises(RuntimeError, match="Failed to load shared library"):
        _ctypes_extensions.load_shared_library("broken", tmp_path)


def test_a_program_binds_functions_of_its_own():
    bind = _ctypes_extensions.ctypes_function_for_shared_library(_ggml.libggml_base)

    @bind("ggml_type_name", [ctypes.c_int], ctypes.c_char_p)
    def type_name(kind): ...

    @bind("ggml_not_in_this_build", [], None)
    def absent(): ...

    @bind("ggml_not_in_this_build", [], None, enabled=False)
    def fallback():
        return "python"

    assert (type_name(1), fallback()) == (b"f16", "python")
    with pytest.raises(AttributeError, match="no function ggml_not_in_this_build"):
        absent()
