"""mtmd: the projector, the bitmaps that go in, and the chunks that come out."""

import ctypes
import hashlib
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_uint32, c_void_p
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from .. import mtmd_cpp as mtmd
from .._errors import EngineError, InvalidArgumentError, MediaError, OutOfMemoryError, load_error
from .bridge import Flag, Function
from .buffers import address_of
from .context import Context, Floats
from .files import checked_gguf
from .handle import Handle
from .log import warn_of_loss
from .model import Model, load_watched
from .params import INT32_MAX, whole_number
from .preflight import ProjectorNeeds, file_identity, preflight_projector

_load = Function("shim_projector_load", c_void_p, c_char_p, c_int64, c_void_p, c_void_p, c_void_p)
_from_rgb = Function("shim_bitmap_from_rgb", c_void_p, c_uint32, c_uint32, c_char_p)
_from_samples = Function("shim_bitmap_from_samples", c_void_p, c_void_p, c_int64)
_set_id = Function("shim_bitmap_set_id", c_void_p, c_char_p)
_create_chunks = Function("shim_chunks_create", c_void_p, c_void_p, c_void_p, c_void_p, c_int64, c_bool)
_encode = Function("shim_chunk_encode", c_void_p, c_void_p, c_void_p, c_int64, c_void_p)
_decode = Function("shim_chunk_decode", c_void_p, c_void_p, c_void_p, c_void_p, c_int32, c_int32, c_int32, c_void_p)

# One type for all sizes: ctypes makes a new, cyclic one for each length, and `cast` makes a cycle too.
_AnyBytes = ctypes.c_char * (sys.maxsize // 2)
_Result = TypeVar("_Result")
_loaded: "set[weakref.ref[Projector]]" = set()


class Text(NamedTuple):
    text: bytes
    special: bool


class Bitmap:
    """Decoded pixels or samples, known by a hash of their content."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.is_video_frame = False
        self.scaled: list[MediaChunk] = []  # what the encoder takes, once `Projector.shrink` has dropped the pixels
        try:
            bitmap = handle.pointer
            digest = hashlib.sha256(b"%d %d " % (mtmd.mtmd_bitmap_get_nx(bitmap), mtmd.mtmd_bitmap_get_ny(bitmap)))
            if size := mtmd.mtmd_bitmap_get_n_bytes(bitmap):
                address = ctypes.addressof(mtmd.mtmd_bitmap_get_data(bitmap).contents)
                digest.update(memoryview(_AnyBytes.from_address(address))[:size])
            self.digest = digest.hexdigest().encode()
        except BaseException:
            handle.close()
            raise

    @classmethod
    def from_rgb(cls, width: int, height: int, pixels: bytes) -> "Bitmap":
        if min(width, height) < 1 or len(pixels) != width * height * 3:
            raise MediaError(f"{len(pixels)} bytes are not a picture of {width}x{height} RGB pixels.")
        return cls(Handle.create("bitmap", _from_rgb, width, height, pixels, free=mtmd.mtmd_bitmap_free))

    @classmethod
    def from_samples(cls, samples: Floats) -> "Bitmap":
        samples = np.require(samples, np.single, ["C", "W"])
        address = address_of(samples)
        return cls(Handle.create("bitmap", _from_samples, address, samples.size, free=mtmd.mtmd_bitmap_free))

    @classmethod
    def adopt(cls, address: int) -> "Bitmap":
        return cls(Handle("bitmap", address, mtmd.mtmd_bitmap_free))

    def __reduce__(self) -> tuple[Callable[..., "Bitmap"], tuple[object, ...]]:
        """For a worker process."""
        with self.handle.lock:
            bitmap, data = self.handle.pointer, None
            if size := mtmd.mtmd_bitmap_get_n_bytes(bitmap):
                address = ctypes.addressof(mtmd.mtmd_bitmap_get_data(bitmap).contents)
                data = bytes(memoryview(_AnyBytes.from_address(address))[:size])
            shape = mtmd.mtmd_bitmap_get_nx(bitmap), mtmd.mtmd_bitmap_get_ny(bitmap)
            return _rebuilt, (None if mtmd.mtmd_bitmap_is_audio(bitmap) else shape, data, self.is_video_frame)

    def blank(self) -> "Bitmap":
        """A picture of this size without pixels, which is enough for mtmd to lay out a prompt."""
        size = mtmd.mtmd_bitmap_get_nx(self.handle.pointer), mtmd.mtmd_bitmap_get_ny(self.handle.pointer)
        blank = Bitmap(Handle.create("bitmap", _from_rgb, *size, None, free=mtmd.mtmd_bitmap_free))
        blank.digest = self.digest
        if self.is_video_frame:
            blank.mark_as_video_frame()
        return blank

    def mark_as_video_frame(self) -> None:
        self.is_video_frame = True
        with self.handle.lock:
            mtmd.mtmd_bitmap_set_mergeable(self.handle.pointer, True)
            mtmd.mtmd_bitmap_set_is_video(self.handle.pointer, True)

    def disown(self) -> int:
        return self.handle.disown() or 0

    def close(self) -> None:
        self.handle.close()
        for chunk in self.scaled:
            chunk._owner.close()


def _rebuilt(shape: tuple[int, int] | None, data: bytes | None, is_video_frame: bool) -> Bitmap:
    if shape is None:
        return Bitmap.from_samples(np.frombuffer(data or b"", np.single))
    bitmap = Bitmap(Handle.create("bitmap", _from_rgb, *shape, data, free=mtmd.mtmd_bitmap_free))
    if is_video_frame:
        bitmap.mark_as_video_frame()
    return bitmap


@dataclass(frozen=True, slots=True)
class MediaChunk:
    """What the encoder takes in one go: a picture, one tile of it, or a stretch of sound."""

    key: bytes
    n_cells: int
    n_positions: int
    projector: "Projector"
    _owner: Handle
    _address: int
    _scaled: "MediaChunk | None" = None  # has the pixels, if this one has only the place in the prompt

    def encode(self, cancel: Flag) -> Floats:
        if self._scaled:
            return self._scaled.encode(cancel)
        projector = self.projector
        rows = np.empty((self.n_cells, projector.model.n_embd_inp), np.single)
        try:
            with projector.handle.lock, self._owner.lock:
                self._owner.check_open()
                _encode(projector.handle, self._address, address_of(rows), rows.size, cancel.address)
        except OutOfMemoryError:
            projector.close()  # ggml would use the buffer that it did not get; the next request loads a new one
            raise
        return rows

    def decode(self, context: Context, rows: Floats, sequence: int, position: int) -> None:
        projector, watch = self.projector.handle, context.cancel.address
        with context.handle.lock, projector.lock, self._owner.lock:
            self._owner.check_open()
            place = sequence, position, context.longest_batch
            _decode(projector, context.handle, self._address, address_of(rows), *place, watch)


class ProjectorFile(NamedTuple):
    """A projector that is yet to be loaded, and the settings on which its size depends."""

    path: str
    use_gpu: bool
    flash_attn_type: int
    least_tokens: int
    most_tokens: int

    @classmethod
    def checked(
        cls, path: str, use_gpu: bool, flash_attn_type: int, image_min_tokens: int, image_max_tokens: int
    ) -> "ProjectorFile":
        path = checked_gguf(path, "Clip model")
        return cls(path, use_gpu, flash_attn_type, *_token_bounds(image_min_tokens, image_max_tokens))

    def needs(self) -> ProjectorNeeds:
        return preflight_projector(self.path, self.least_tokens, self.most_tokens, self.flash_attn_type)

    def fitted(self, n_ubatch: int) -> "ProjectorFile":
        """With pictures scaled down, if they have to fit one micro-batch and do not."""
        if self.needs().n_ubatch <= n_ubatch:
            return self
        capped = self._replace(least_tokens=min(self.least_tokens, n_ubatch), most_tokens=n_ubatch)
        # A projector with one size of picture ignores the bounds. Its pictures are refused when they come.
        return capped if capped.needs().n_ubatch <= n_ubatch else self


class Projector:
    is_remote = False  # it stands for one in a worker process, and its address is no pointer

    def __init__(self, model: Model, handle: Handle, identity: object) -> None:
        """Projectors of equal `identity` make the same of a bitmap, so a prefix outlives a reload."""
        self.model, self.handle = model, handle
        self._identity = repr(identity).encode()
        self.n_bytes, self.use_gpu = 0, False  # known only of those that we load
        with handle.lock:
            self.sees = mtmd.mtmd_support_vision(handle.pointer)
            self.hears = mtmd.mtmd_support_audio(handle.pointer)
            self.sample_rate = mtmd.mtmd_get_audio_sample_rate(handle.pointer)

    @classmethod
    def load(
        cls,
        model: Model,
        path: str,
        *,
        use_gpu: bool,
        n_threads: int,
        flash_attn_type: int,
        n_ubatch: int = INT32_MAX,
        image_min_tokens: int = -1,
        image_max_tokens: int = -1,
    ) -> "Projector":
        asked = ProjectorFile.checked(path, use_gpu, flash_attn_type, image_min_tokens, image_max_tokens)
        if model.vocab_only:
            raise EngineError("A model loaded with vocab_only=True cannot take a projector.")
        file = asked.fitted(n_ubatch)
        path, least, most, n_bytes = file.path, file.least_tokens, file.most_tokens, file.needs().n_bytes
        if file != asked:
            wanted = asked.needs().n_ubatch
            warn_of_loss(
                "This model reads a picture in one pass, so pictures are scaled down to %d tokens. For all their "
                "detail, load it with n_batch=%d, n_ubatch=%d and a larger n_ctx than that.",
                *(most, wanted, wanted),
            )
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads, params.flash_attn_type = bool(use_gpu), n_threads, flash_attn_type
        params.image_min_tokens, params.image_max_tokens = least, most
        try:
            handle = Handle.create(
                "projector",
                load_watched(_load, model.closing),
                os.fsencode(path),
                os.path.getsize(path),
                model.handle,
                ctypes.addressof(params),
                free=mtmd.mtmd_free,
                parent=model.handle,
            )
        except EngineError as error:
            model.handle.check_open()
            hint = "" if isinstance(error, OutOfMemoryError) else " Is it the mmproj file of this model?"
            raise load_error(error, f"Failed to load mtmd context from: {path}. {error}.{hint}") from None
        projector = cls(model, handle, (file_identity(path), least, most))
        projector.n_bytes, projector.use_gpu = n_bytes, file.use_gpu
        _loaded.add(weakref.ref(projector, _loaded.discard))
        return projector

    @classmethod
    def borrow(cls, model: Model, address: int) -> "Projector":
        """Use a pointer that someone else made and will free."""
        with model.handle.lock:
            return cls(model, Handle("projector", address, id, model.handle), os.urandom(16))

    @property
    def address(self) -> int:
        return self.handle.pointer

    @property
    def closed(self) -> bool:
        return self.handle.closed

    def perform(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Call a module's function with the projector, in the process that has it."""
        return function(self, *arguments)

    def split(self, parts: Sequence[Text | Bitmap], add_special: bool) -> tuple[Handle, list[list[int] | MediaChunk]]:
        """Tokenize the texts and preprocess the bitmaps. The chunks live as long as the returned handle."""
        _name_bitmaps(bitmaps := [part for part in parts if isinstance(part, Bitmap)])
        structs = [_input_part(part) for part in parts]
        pointers = np.array([ctypes.addressof(struct) for struct in structs], np.uintp)
        with self.handle.lock:
            try:
                owner = Handle.create(
                    "chunks",
                    _create_chunks,
                    self.handle,
                    self.model.handle,
                    address_of(pointers),
                    len(parts),
                    add_special,
                    free=mtmd.mtmd_input_chunks_free,
                    parent=self.handle,
                )
            except OutOfMemoryError:
                raise
            except EngineError as error:
                self.handle.check_open()
                raise MediaError(f"Failed to tokenize input: {error}.") from None
            try:
                return owner, list(self._read_chunks(owner, [_hand_over(bitmap, owner) for bitmap in bitmaps]))
            except BaseException:
                owner.close()
                raise

    def shrink(self, bitmap: Bitmap, may_scale: Callable[[int], bool]) -> None:
        """Swap a picture's pixels for the scaled copies that the encoder takes. `may_scale` is told its cells."""
        if mtmd.mtmd_bitmap_is_audio(bitmap.handle.pointer):
            return

        def cells(*parts: Text | Bitmap) -> int:
            owner, chunks = self.split(parts, False)
            owner.close()
            return sum(chunk.n_cells for chunk in chunks if isinstance(chunk, MediaChunk))

        with closing(bitmap.blank()) as blank:
            # DeepSeek 4 pads a picture by its place in the prompt, so it cannot be prepared alone.
            if (alone := cells(blank)) != cells(Text(b"a", False), blank):
                return
            if may_scale(alone):
                bitmap.scaled = [chunk for chunk in self.split([bitmap], False)[1] if isinstance(chunk, MediaChunk)]
            bitmap.handle, blank.handle = blank.handle, bitmap.handle

    def _read_chunks(self, owner: Handle, scaled: list[list[MediaChunk]]) -> Iterator[list[int] | MediaChunk]:
        slices_seen: Counter[bytes] = Counter()
        for index in range(mtmd.mtmd_input_chunks_size(owner.pointer)):
            chunk = mtmd.mtmd_input_chunks_get(owner.pointer, index) or 0
            n_cells = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                yield mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))[:n_cells]
            elif n_cells:
                # A chunk that mtmd leaves unnamed must match no other.
                name = mtmd.mtmd_input_chunk_get_id(chunk) or os.urandom(16).hex().encode()
                slices_seen[name] += 1
                content, _, place = name.partition(b"#")
                key = b"%s %s %d %d" % (self._identity, content, slices_seen[name], n_cells)
                pixels = scaled[int(place)].pop(0) if place and scaled[int(place)] else None
                yield MediaChunk(key, n_cells, mtmd.mtmd_input_chunk_get_n_pos(chunk), self, owner, chunk, pixels)

    def disown(self) -> None:
        """Close without freeing, for when someone else has freed the pointer."""
        self.handle.disown()

    def close(self) -> None:
        self.handle.close()


def projectors_of(model: Model) -> list[Projector]:
    """The open ones that we have loaded for the model, through whichever handler."""
    alive = (reference() for reference in tuple(_loaded))
    return [projector for projector in alive if projector and projector.model is model and not projector.closed]


def _token_bounds(image_min_tokens: int, image_max_tokens: int) -> tuple[int, int]:
    least = whole_number("image_min_tokens", image_min_tokens, -1, 2**20) or -1
    most = whole_number("image_max_tokens", image_max_tokens, -1, 2**20) or -1
    if 0 < most < least:
        raise InvalidArgumentError(f"image_max_tokens ({most}) is less than image_min_tokens ({least}).")
    return least, most


def _hand_over(bitmap: Bitmap, owner: Handle) -> list[MediaChunk]:
    """The bitmap's scaled copies, which from now on close with `owner`."""
    if not bitmap.scaled:
        return []
    heir = Handle("chunks", bitmap.scaled[0]._owner.disown(), mtmd.mtmd_input_chunks_free, owner)
    return [replace(chunk, _owner=heir) for chunk in bitmap.scaled]


def _name_bitmaps(bitmaps: Sequence[Bitmap]) -> None:
    """Give each an id of its content and its place, by which its chunks are recognised."""
    for place, (bitmap, following) in enumerate(pairwise([*bitmaps, None])):
        if bitmap:
            # mtmd may merge a video frame with the next one, under the first one's id.
            merged = b"+" + (following.digest if following else b"") if bitmap.is_video_frame else b""
            _set_id(bitmap.handle, b"%s%s#%d" % (bitmap.digest, merged, place))


def _input_part(part: Text | Bitmap) -> mtmd.mtmd_input_part:
    if isinstance(part, Bitmap):
        return mtmd.mtmd_input_part(None, part.handle.pointer)
    text = mtmd.mtmd_input_text(part.text, len(part.text), False, part.special)
    return mtmd.mtmd_input_part(ctypes.pointer(text), None)
