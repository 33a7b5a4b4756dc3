"""Typed, owning wrappers over llama.cpp, mtmd and the shim."""
