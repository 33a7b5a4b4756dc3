"""What differs when tests/gpu/plugin.py has these tests run on a GPU."""

from llama_cpp import Llama


def on_a_gpu():
    return bool(Llama.__init__.__kwdefaults__["n_gpu_layers"])


def rounding(on_the_cpu):
    """A bound for logits. Vulkan rounds attention's inputs to 16 bits in a batch. A wrong history moves them by 1."""
    return 0.05 if on_a_gpu() else on_the_cpu
