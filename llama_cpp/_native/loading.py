"""From a constructor's keywords to a model and its context."""

from collections.abc import Callable, Mapping
from typing import Any

from .. import llama_cpp as raw
from .._errors import ArgumentTypeError, ModelLoadError
from . import gpu, placement
from .context import Context
from .files import checked_gguf
from .log import warn_of_loss
from .model import Model
from .params import context_params, model_params, sized, whole_number
from .preflight import preflight_model
from .process import start_backend

_MAX_LAYERS = 512
# A picture's tokens up to here make the batch grow. The compute buffer grows with it, so larger ones are scaled down.
_LARGEST_GROWN_BATCH = 2048


def load(options: Mapping[str, Any], picture_tokens: int = 0, reserved: int = 0, *, dry: bool = False) -> Context:
    """The caller closes `context.model`. On failure nothing stays allocated.

    `picture_tokens` have to fit one micro-batch, and `reserved` bytes of a device are for what is loaded afterwards.
    A `dry` model and its context only know their sizes, and must never compute.
    """
    start_backend()
    for_model, for_context = model_params(options), context_params(options)
    for name in ("n_batch", "n_ubatch"):
        setattr(for_context, name, max(getattr(for_context, name), min(picture_tokens, _LARGEST_GROWN_BATCH)))
    path = checked_gguf(options["model_path"], "Model")
    written_bytes = preflight_model(path, for_model, sized(for_context, 0))
    if (numa := whole_number("numa", options["numa"] or 0, 0, raw.GGML_NUMA_STRATEGY_COUNT - 1)) and not dry:
        raw.llama_numa_init(numa)
    place_layers(path, options, for_model, for_context, reserved)
    wants_local_gpu = options["n_gpu_layers"] and not (options["rpc_servers"] or for_model.vocab_only)
    if dry:
        make_dry(for_model)
    elif wants_local_gpu and (warning := gpu.warning(for_model)):
        warn_of_loss("%s", warning)
    model = _load_model(path, for_model, None if dry else options["progress_callback"])
    try:
        if not (for_context.n_ctx or model.n_ctx_train) and model.vocab_only:
            for_context.n_ctx = for_context.n_batch  # a vocabulary has no trained length
        for_context = sized(for_context, model.n_ctx_train)
        if for_context.embeddings:
            _suit_to_embedding(model, for_context)
        context = Context(model, for_context)
        context.written_bytes = written_bytes
        return context
    except BaseException:
        model.close()
        raise


def make_dry(params: raw.llama_model_params) -> None:
    params.no_alloc, params.load_mode = True, raw.LLAMA_LOAD_MODE_NONE


def load_vocabulary(path: str) -> Model:
    start_backend()
    params = raw.llama_model_default_params()
    params.vocab_only = True
    preflight_model(path := checked_gguf(path, "Model"), params, raw.llama_context_default_params())
    return Model(path, params)


def place_layers(
    path: str,
    options: Mapping[str, Any],
    model: raw.llama_model_params,
    context: raw.llama_context_params,
    reserved: int = 0,
) -> None:
    if options["rpc_servers"]:
        placement.use_rpc_servers(model, options["rpc_servers"])
        if not model.n_gpu_layers:
            warn_of_loss("With n_gpu_layers=0 no layer goes to the rpc_servers. Pass n_gpu_layers=-1.")
    expert_layers = whole_number("n_cpu_moe", options["n_cpu_moe"], 0)
    if options["cpu_moe"] or expert_layers:
        placement.keep_experts_on_cpu(model, None if options["cpu_moe"] else min(expert_layers, _MAX_LAYERS))
    if options["n_gpu_layers"] == "auto" and not model.vocab_only:
        placement.fit(path, model, context, reserved)


def _suit_to_embedding(model: Model, params: raw.llama_context_params) -> None:
    # Many texts share a batch, unless each sequence costs a recurrent state or a window of its own.
    if not (model.is_recurrent or (model.has_window and not (params.swa_full and model.n_swa))):
        params.n_seq_max = max(params.n_seq_max, min(params.n_ubatch, raw.llama_max_parallel_sequences()))
    if params.pooling_type == raw.LLAMA_POOLING_TYPE_UNSPECIFIED and model.implies_ranking:
        params.pooling_type = raw.LLAMA_POOLING_TYPE_RANK
        preflight_model(model.path, model.params, params)


def _load_model(path: str, params: raw.llama_model_params, progress: Callable[[float], Any] | None) -> Model:
    if progress is None:
        return Model(path, params)
    if not callable(progress):
        raise ArgumentTypeError("progress_callback must be a function of the fraction loaded.")
    stoppers: list[BaseException] = []

    def report(fraction: float, _user_data: object) -> bool:
        try:
            if progress(fraction) is False:
                raise ModelLoadError("The load was cancelled by progress_callback.")
        except BaseException as error:  # ctypes would swallow it
            stoppers.append(error)
        return not stoppers

    params.progress_callback = raw.llama_progress_callback(report)
    try:
        return Model(path, params)
    except ModelLoadError:
        if stoppers:
            raise stoppers.pop() from None
        raise
    finally:
        params.progress_callback = raw.llama_progress_callback()
