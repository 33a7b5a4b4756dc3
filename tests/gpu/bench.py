"""What the checks of device memory load, and what they hold it to."""

import gc
import os

from tests.gpu import meters, sized_models
from tests.media import chatting, samples


class Bench:
    """A model and a projector that are large enough for the meter, and what the device holds beyond its runtime."""

    def __init__(self, pair=None, warm_up=True):
        gc.disable()
        self.meter = meters.of_this_process()
        self.pair = pair or sized_models.pair("large" if self.meter.slack else "small")
        self.projector_bytes = 0.9 * os.path.getsize(self.pair.mmproj)
        # The table of embeddings stays on the CPU.
        self.all_bytes = 0.6 * os.path.getsize(self.pair.model) + self.projector_bytes
        self.runtime = 0
        if self.meter.slack and warm_up:
            with self.load() as llm:
                look(llm)
            self.runtime = self.meter.used()

    def load(self, **options):
        return chatting.load(self.pair, **{"n_gpu_layers": -1, "n_ctx": 2048, **options})

    def held(self):
        return self.meter.used() - self.runtime

    def assert_loaded(self):
        assert (held := self.held()) >= self.all_bytes, f"only {held} bytes are on the device"

    def assert_empty(self):
        assert (held := self.held()) <= self.meter.slack, f"{held} bytes stay on the device"


def look(llm, seed=0):
    return chatting.answer(llm, samples.user(samples.part(samples.noise(seed)), "?"), max_tokens=2)
