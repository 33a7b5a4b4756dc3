"""The child process of a conversion: `python worker.py TOOL TARGET ARGUMENT...`.

The converter writes TARGET/model.gguf and, if the model has a projector, TARGET/mmproj.gguf. The quantizer replaces
TARGET/model.gguf. It runs here because llama.cpp's function can neither be interrupted nor kept from aborting.
"""

import os
import shutil
import sys
import threading
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn


def leave_with_parent(target: Path) -> None:
    """Standard input closes when the parent ends, even by a kill. Nobody else could clean up then."""
    # On Windows, a pending read on descriptor 0 itself blocks the loading of NumPy's libraries.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait() -> None:
        os.read(lifeline, 1)
        shutil.rmtree(target, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def forbid_remote_code() -> None:
    """For some architectures the converter tells transformers to trust the repository's code."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise SystemExit("This model needs Python code from its repository, which is never run.")

    loader: Any = import_module("transformers.dynamic_module_utils")
    loader.get_cached_module_file = loader.get_class_in_module = refuse


def keep_bert_pooler() -> None:
    """The converter drops the layer between BERT and its classifier, which turns a cross-encoder's scores to noise."""
    bert: Any = import_module("conversion.bert")
    renamed = {"bert.pooler.dense": "classifier.dense", "classifier": "classifier.out_proj"}

    class CrossEncoder(bert.BertModel):  # type: ignore[misc]
        model_arch = bert.BertModel.model_arch

        @classmethod
        def filter_tensors(cls, item: tuple[str, object]) -> object:
            layer, dot, kind = item[0].rpartition(".")
            return super().filter_tensors((renamed.get(layer, layer) + dot + kind, item[1]))

        def set_gguf_parameters(self) -> None:
            self.cls_out_labels = self.hparams.get("id2label")  # their number is the classifier's width
            super().set_gguf_parameters()
            self.gguf_writer.add_pooling_type(bert.gguf.PoolingType.RANK)

    bert.ModelBase.register("BertForSequenceClassification")(CrossEncoder)


def has_projector(source: Path) -> bool:
    conversion = import_module("conversion")
    config = conversion.ModelBase.load_hparams(source, False)
    return conversion.get_model_architecture(config, conversion.ModelType.MMPROJ) in conversion.MMPROJ_MODEL_MAP


def convert(target: Path, converter: str, source: str, name: str, model_type: str, projector_type: str) -> None:
    sys.path[:0] = [converter, os.path.join(converter, "gguf-py")]
    script = import_module("convert_hf_to_gguf")
    forbid_remote_code()
    keep_bert_pooler()

    def write(file: str, outtype: str, *flags: str) -> None:
        sys.argv[1:] = [f"--outfile={target / file}", f"--outtype={outtype}", f"--model-name={name}", *flags, source]
        script.main()

    write("model.gguf", model_type, "--sentence-transformers-dense-modules")
    if has_projector(Path(source)):
        write("mmproj.gguf", projector_type, "--mmproj")


def quantize(target: Path, quantization: str) -> None:
    if (home := str(Path(__file__).parents[2])) not in sys.path:
        sys.path.insert(0, home)  # the parent found the package on a path of its own
    raw: Any = import_module("llama_cpp")
    raw.llama_log_set(raw.llama_log_callback(), None)  # straight to standard error, where the parent reads progress
    params = raw.llama_model_quantize_default_params()
    params.ftype = getattr(raw, f"LLAMA_FTYPE_MOSTLY_{quantization}")
    params.allow_requantize = True  # the converter keeps a checkpoint's MXFP4 and NVFP4 tensors
    params.nthread = import_module("llama_cpp._native.process").usable_cores()
    model, quantized = target / "model.gguf", target / "quantized.gguf"
    if raw.llama_model_quantize(os.fsencode(model), os.fsencode(quantized), params):
        raise SystemExit(1)
    quantized.replace(model)


def main(tool: str, folder: str, *arguments: str) -> None:
    target = Path(folder)
    leave_with_parent(target)
    try:
        (convert if tool == "converter" else quantize)(target, *arguments)
    except BaseException:
        # The parent's death may show first as a broken pipe, and end this process before the thread is done.
        shutil.rmtree(target, ignore_errors=True)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
