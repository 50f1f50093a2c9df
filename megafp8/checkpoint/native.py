"""Read megafp8's own format: any box of any tensor, from the stored boxes that overlap it."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from megafp8.arithmetic import round_up
from megafp8.checkpoint import manifest
from megafp8.checkpoint.contents import code_names
from megafp8.checkpoint.history import History
from megafp8.checkpoint.interface import Checkpoint, Dropouts, ExtensionRecord, Progress
from megafp8.checkpoint.lazy import Read, assemble, new_chunk
from megafp8.checkpoint.reading import crc32, parsing, raw_bytes, read_runs
from megafp8.checkpoint.records import record, require_known
from megafp8.checkpoint.tensor_file import DTYPES_BY_NAME
from megafp8.config import ModelConfig, TokenizerConfig
from megafp8.console import Ranks
from megafp8.errors import DamagedCheckpoint
from megafp8.kernels import GROUP
from megafp8.kernels.definitions.state import Moment, decode_moment
from megafp8.parallel import Box, Group
from megafp8.tokenizer.tokenizers import Tokenizer, stored_tokenizer

_DROPOUT_FLAGS = ("hidden_dropout", "attention_dropout")


class NativeCheckpoint(Checkpoint):
    format = "megafp8"
    mean_of: list[tuple[str, float]] | None = None  # Each source's path and share, if `megafp8 average` wrote it.

    def __init__(self, path: Path, ranks: Ranks | None = None) -> None:
        """Where all `ranks` open it, they share the checks, and must then agree on the outcome."""
        rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
        self.path, self.manifest = path, manifest.read(path, checked=rank == 0)
        with parsing(path / manifest.NAME):
            self._take_manifest()
            self._check_sizes(list(self.manifest["files"])[rank::size])
            if rank == 0:
                self._check_tensors()
                self._check_tokenizer()
        # Another layout's boxes straddle the stored ones, so each is wanted again soon.
        self._stored_box = functools.lru_cache(maxsize=4)(self._read_stored)

    def read(self, name: str, box: Box) -> Tensor:
        if name not in self._coded and name not in self._tensors:
            raise DamagedCheckpoint(f"{self.path / manifest.NAME} is altered: it has no {name}.")
        return self._decode(name, box) if name in self._coded else assemble(box, self._tiles(name, box))

    def dtype(self, name: str) -> torch.dtype:
        return DTYPES_BY_NAME[self._tensors[self._coded[name][0][0] if name in self._coded else name]["dtype"]]

    def tokenizer(self) -> tuple[TokenizerConfig, Tokenizer] | None:
        if not self.tokenizer_checksums and self._tokenizer_config.tokenizer_type != "NullTokenizer":
            return None  # A mean of checkpoints that had none.
        return self._tokenizer_config, stored_tokenizer(self._tokenizer_config, self.path / manifest.TOKENIZER)

    def boxes(self, name: str) -> list[Box]:
        return [Box(tuple(start), tuple(size)) for _, _, start, size, _ in self._tensors[name]["boxes"]]

    def release(self) -> None:
        self._stored_box.cache_clear()

    def state_names(self) -> dict[str, list[str]]:
        weights, found = self.shapes(), defaultdict(list)
        for name in [*self._tensors, *self._coded]:
            slot, _, weight = name.partition("/")
            if weight in weights:
                found[slot].append(name)
        return dict(found)

    def copy_codes(self, name: str, place: Mapping[str, Group], offset: int, out: Moment) -> bool:
        codes = code_names(name, place)[0]
        is_cut_alike = all(self.layout.get(axis) == group.size for axis, group in place.items())
        if out.scales is None or not is_cut_alike or codes not in self._tensors:
            return False
        out.values.view(torch.uint8).zero_()  # For the padding, which is not stored.
        out.scales.zero_()
        count = min(len(out.values), self._tensors[codes]["shape"][0] - offset)
        if count > 0:
            for target, stored in zip(out.part(slice(0, count)), self._moment(codes, offset, count), strict=True):
                assert target is not None and stored is not None
                target.copy_(stored)
        return True

    def amax_history(self, site: str) -> Tensor | None:
        name = f"amax_history/{site}"
        return self.read(name, Box.whole(self._tensors[name]["shape"])) if name in self._tensors else None

    def verify(self) -> bool:
        for name, tensor in self._tensors.items():
            for index in range(len(tensor["boxes"])):
                self._read_stored(name, index)
        return True

    def _take_manifest(self) -> None:
        content, path = self.manifest, self.path / manifest.NAME
        self.model = record(ModelConfig, content["model"], path)
        self.progress = record(Progress, content["progress"], path)
        self.history = record(History, content["history"], path)
        if content["extension"] is not None:
            self.extension = record(ExtensionRecord, content["extension"], path)
        if content["flags"] is not None:
            self.flags = dict(content["flags"])
            self.uses_muon = self.flags.get("optimizer") == "muon"
            self.dropouts = record(Dropouts, {name: self.flags[name] for name in _DROPOUT_FLAGS}, path)
        if self.history.stretch.startswith(manifest.AVERAGE):  # Only weights, as in a published model.
            command = self.history.command or {}
            shares = zip(command["sources"], command["weights"], strict=True)
            self.mean_of = [(str(source), float(share)) for source, share in shares]
            self.progress = None
        self.has_state = bool(content["has_moments"])
        require_known(content["layout"], manifest.axes(self.model), path)
        self.layout = {axis: int(content["layout"][axis]) for axis in manifest.axes(self.model)}
        self.tokenizer_checksums = {Path(name).name: each for name, each in content["tokenizer_crc32"].items()}
        self._tokenizer_config = record(TokenizerConfig, content["tokenizer"], path)
        self._tensors = content["tensors"]
        self._coded: dict[str, list[tuple[str, Box, int]]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            require_known(tensor, manifest.TENSOR_KEYS, path)
            for piece, start, size, offset in tensor.get("pieces", ()):
                self._coded[f"{name.partition('/')[0]}/{piece}"].append((name, Box(tuple(start), tuple(size)), offset))

    def _check_sizes(self, names: list[str]) -> None:
        for name in names:
            with parsing(path := self.path / name):
                found = path.stat().st_size
            if found != (size := self.manifest["files"][name]):
                raise DamagedCheckpoint(f"{path} has {found:,} bytes instead of {size:,}.")

    def _check_tensors(self) -> None:
        """That the tensors are the model's, and lie in the files. No size is trusted further than that."""
        for name, tensor in self._tensors.items():
            itemsize, shape, elements = DTYPES_BY_NAME[tensor["dtype"]].itemsize, tensor["shape"], 0
            for file, offset, start, size, _ in tensor["boxes"]:
                elements += math.prod(size)
                whole = all(type(number) is int and number >= 0 for number in (offset, *start, *size))
                inside = all(first + count <= end for first, count, end in zip(start, size, shape, strict=True))
                if not (whole and inside) or offset + math.prod(size) * itemsize > self.manifest["files"][file]:
                    raise ValueError(f"a box of {name} lies outside the tensor or its file")
            if elements != math.prod(shape):
                raise ValueError(f"the boxes of {name} do not cover it")
        if not (self.extension and self.extension.shapes) and self.model.num_layers > len(self._tensors):
            raise ValueError(f"it has no tensors for {self.model.num_layers} layers")
        for name, shape in self.shapes().items():
            if name not in self._tensors or tuple(self._tensors[name]["shape"]) != shape:
                raise ValueError(f"it has no {name} of the shape {list(shape)}")
        for name, tensor in self._tensors.items():
            weight = self._tensors.get(name.partition("/")[2])
            if weight and tensor["shape"] != weight["shape"]:
                raise ValueError(f"{name} has not the shape of its weight")

    def _check_tokenizer(self) -> None:
        for name, checksum in self.manifest["tokenizer_crc32"].items():
            with parsing(path := self.path / name):
                if crc32(path.read_bytes()) != checksum:
                    raise DamagedCheckpoint(f"{path} is altered: it fails its checksum.")

    def _tiles(self, name: str, box: Box) -> Iterator[tuple[Box, Read]]:
        """The stored boxes that share rows with `box`."""
        first, stop = box.start[0], box.stop[0]
        for index, (_, _, start, size, _) in enumerate(self._tensors[name]["boxes"]):
            if start[0] < stop and first < start[0] + size[0]:
                yield Box(tuple(start), tuple(size)), functools.partial(self._read_part, name, index)

    def _read_part(self, name: str, index: int, box: Box) -> Tensor:
        return self._stored_box(name, index)[box.slices()]

    def _moment(self, codes: str, offset: int, count: int) -> Moment:
        scales = self.read(codes.removesuffix("codes") + "scales", Box((offset // GROUP, 0), (count // GROUP, 2)))
        return Moment(self.read(codes, Box((offset,), (count,))), scales)

    def _decode(self, name: str, box: Box) -> Tensor:
        """A box of an FP8 moment, from the whole groups around its rows in each saving rank's codes."""
        out, covered = torch.empty(box.size), 0
        for codes, piece, offset in self._coded[name]:
            if common := piece.overlap(box):
                rows = Box((common.start[0], piece.start[1]), (common.size[0], piece.size[1]))
                first = offset + (rows.start[0] - piece.start[0]) * piece.size[1]
                lead = first % GROUP
                values = decode_moment(self._moment(codes, first - lead, round_up(lead + rows.numel, GROUP)))
                out[common.slices(box)] = values[lead : lead + rows.numel].view(rows.size)[common.slices(rows)]
                covered += common.numel
        assert covered == box.numel, f"{name} is not stored at {box}"
        return out

    def _read_stored(self, name: str, index: int) -> Tensor:
        tensor = self._tensors[name]
        stored = manifest.Stored(*tensor["boxes"][index])
        out, path = new_chunk(stored.size, DTYPES_BY_NAME[tensor["dtype"]]), self.path / stored.file
        read_runs(path, [(stored.offset, raw_bytes(out))])
        if crc32(raw_bytes(out)) != stored.crc32:
            raise DamagedCheckpoint(f"{path} is altered: {name} fails its checksum.")
        return out
