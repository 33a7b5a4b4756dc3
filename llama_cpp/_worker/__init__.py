"""The backend that runs a model in a process of its own."""
