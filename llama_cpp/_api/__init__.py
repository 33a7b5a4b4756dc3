"""The parts of `Llama`, one job each, and its asynchronous twin."""
