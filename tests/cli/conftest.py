import pytest
from PIL import Image


@pytest.fixture
def folder(tmp_path):
    """Three pictures of which a tiny model says different things."""
    folder = tmp_path / "pictures"
    (folder / "below").mkdir(parents=True)
    for name, colour in {"red.png": "red", "green.JPG": "green", "below/blue.webp": "blue"}.items():
        Image.new("RGB", (48, 48), colour).save(folder / name)
    return folder
