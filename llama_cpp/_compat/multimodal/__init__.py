"""The multimodal chat handler, and the classes that are presets of it."""
