"""What the flags that rewrite or restart the data need of the others."""

from collections.abc import Iterator

from megafp8.config.config import Config
from megafp8.config.phases import phase_problems


def data_problems(config: Config) -> Iterator[str]:
    yield from _fim_problems(config)
    yield from phase_problems(config)


def _fim_problems(config: Config) -> Iterator[str]:
    fim = config.fim
    if not fim.fim_data:
        return
    for name, is_given in ("--sft", config.data.sft), ("--mock-data", config.data.mock_data):
        if is_given:
            yield f"--fim-data rewrites the text of token files, and {name} reads none. Drop one of them."
    if fim.fim_split_sample and fim.fim_fragment_rate is None:
        yield "--fim-split-sample needs --fim-fragment-rate, the share of a document's files to rewrite."
