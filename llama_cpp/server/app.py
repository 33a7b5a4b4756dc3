"""The server as an ASGI application: `uvicorn --factory llama_cpp.server.app:create_app`."""

import os

from fastapi import FastAPI

from .._errors import InvalidArgumentError
from ._assembly import build_app
from ._config import settings_from
from .settings import ModelSettings, ServerSettings, Settings

__all__ = ["ModelSettings", "ServerSettings", "Settings", "create_app"]


def create_app(
    settings: Settings | None = None,
    server_settings: ServerSettings | None = None,
    model_settings: list[ModelSettings] | None = None,
) -> FastAPI:
    """Make the application and load its first model. The application's shutdown frees every model.

    The file that CONFIG_FILE names wins over the arguments. With neither, the environment gives the settings.

    Args:
        settings: The options of the server and of its one model, in place of the other two.
        server_settings: The server's options. They need `model_settings`.
        model_settings: The options of each model. The first is the default.
    """
    config_file = os.getenv("CONFIG_FILE")
    if config_file or (settings is None and server_settings is None and model_settings is None):
        found = settings_from(config_file, {})
        return build_app(found, found.models)
    if server_settings is not None and model_settings is not None:
        return build_app(server_settings, model_settings)
    if settings is None or server_settings is not None or model_settings is not None:
        raise InvalidArgumentError("server_settings and model_settings must be provided together")
    return build_app(settings, [settings])
