"""llama.cpp replaced its llava library with mtmd. This module only lets old imports succeed."""

from typing import NoReturn


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"llama_cpp.llava_cpp has no {name}: llama.cpp dropped its llava library. "
        "Use llama_cpp.mtmd_cpp, or Llama(mmproj_path=...)."
    )
