"""Which of our CPU kernels are in use."""

from .bridge import Function, take_text
from .process import start_backend


def describe() -> str:
    """Such as "matmul, attention, gelu", or "none (LLAMA_CPP_STOCK_KERNELS is set)"."""
    start_backend()
    in_use, _, why_not = take_text(Function("shim_kernels")()).decode().partition("\t")
    return (in_use or "none") + (f" ({why_not})" if why_not else "")
