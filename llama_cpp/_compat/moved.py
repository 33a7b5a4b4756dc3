"""A stored pickle names the module that defined each class when it was written. These have moved since."""

import importlib
import sys
from types import ModuleType

_PACKAGE = __name__.partition(".")[0]
_HOMES = {
    "_chat.formats": "_chat.templates.formats",
    **dict.fromkeys(("_chat.formatter", "_chat.handler", "_chat.hugging_face"), "llama_chat_format"),
    **dict.fromkeys(
        ("_chat.multimodal.gguf", "_chat.multimodal.llava", "_chat.multimodal.presets"), "llama_multimodal"
    ),
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # tools ask every module for such names
            raise AttributeError(name)
        return getattr(importlib.import_module(f"{_PACKAGE}.{_HOMES[self.__name__.partition('.')[2]]}"), name)


sys.modules.update({f"{_PACKAGE}.{name}": _Moved(f"{_PACKAGE}.{name}") for name in _HOMES})
