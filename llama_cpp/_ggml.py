"""ggml's libraries, for programs that declare functions of their own on them."""

from ._library import backends, library_folder, load

libggml_base_path = library_folder()
libggml = load("ggml")
libggml_base = load("ggml-base")
backends().start_gpus()  # most of those programs list the devices
