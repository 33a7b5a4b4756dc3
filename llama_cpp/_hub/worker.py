"""The child process of a conversion: `python worker.py CONVERTER SOURCE TARGET NAME MODEL_TYPE PROJECTOR_TYPE`.

It imports nothing of llama_cpp, and writes TARGET/model.gguf and, if the model has a projector, TARGET/mmproj.gguf.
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


def main(converter: str, source: str, target: str, name: str, model_type: str, projector_type: str) -> None:
    leave_with_parent(Path(target))
    sys.path[:0] = [converter, os.path.join(converter, "gguf-py")]
    script = import_module("convert_hf_to_gguf")
    forbid_remote_code()
    keep_bert_pooler()

    def convert(file: str, outtype: str, *flags: str) -> None:
        output = Path(target, file)
        sys.argv[1:] = [f"--outfile={output}", f"--outtype={outtype}", f"--model-name={name}", *flags, source]
        script.main()

    try:
        convert("model.gguf", model_type, "--sentence-transformers-dense-modules")
        if has_projector(Path(source)):
            convert("mmproj.gguf", projector_type, "--mmproj")
    except BaseException:
        # The parent's death may show first as a broken pipe, and end this process before the thread is done.
        shutil.rmtree(target, ignore_errors=True)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
