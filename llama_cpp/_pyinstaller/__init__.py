"""What PyInstaller needs in order to freeze a program that uses this package. An entry point leads it here."""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
