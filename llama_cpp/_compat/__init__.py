"""What programs written for llama-cpp-python or its fork rely on: hooks, handler classes and the stateful surface."""
