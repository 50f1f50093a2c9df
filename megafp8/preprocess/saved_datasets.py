"""Tell the data from the rest in a folder that Hugging Face's `datasets` library wrote."""

import json
from collections.abc import Sequence
from pathlib import Path

from megafp8.errors import UserError

MAX_STATE_BYTES = 1 << 26  # Of state.json, which takes about 60 bytes for each shard.

_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def bookkeeping(folder: Path, names: Sequence[str]) -> set[str]:
    """Those of a folder's `names` that look like data, but are not the dataset's rows.

    `save_to_disk` lists the shards in state.json. Other Arrow files beside them are left from an earlier save, or
    are the copies that `map` and `shuffle` cache, and reading them would repeat the text.
    """
    others = {name for name in names if name in _DESCRIPTIONS}
    arrow_files = {name for name in names if name.endswith(".arrow")}
    if "dataset_info.json" not in others:
        return others
    if "state.json" not in names:  # The library's own cache.
        return others | {name for name in arrow_files if name.startswith("cache-")}
    shards = _shards(folder / "state.json")
    if missing := sorted(shards.difference(names)):
        raise UserError(f"{folder / missing[0]} is missing, though state.json lists it. Copy the folder again.")
    return others | {"state.json"} | (arrow_files - shards)


def _shards(state: Path) -> set[str]:
    if state.stat().st_size > MAX_STATE_BYTES:
        raise UserError(f"{state} has more than {MAX_STATE_BYTES:,} bytes. Name the .arrow files with a glob.")
    try:
        return {str(entry["filename"]) for entry in json.loads(state.read_bytes())["_data_files"]}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UserError(
            f"{state} does not list a saved dataset's shards. Copy it again, or name the data files with a glob."
        ) from None
