"""Find lm-eval's tasks by name, load them, and run them.

This goes past the harness's `simple_evaluate`, which would load a task's data only after the model, and ends by asking
git and pip about the machine.
"""

import contextlib
import difflib
import json
import os
import random
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
from lm_eval import evaluate
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable

from megafp8.config.idle import name_idle_flags
from megafp8.errors import UserError
from megafp8.inference.flags import TaskConfig
from megafp8.inference.harness import HarnessModel
from megafp8.inference.team import Team


class Tasks:
    """Whatever the harness and its tasks print goes to standard error."""

    def __init__(self, config: TaskConfig) -> None:
        self._config = config
        random.seed(DEFAULT_RANDOM_SEED)  # Some tasks shuffle their choices with these.
        np.random.seed(DEFAULT_OTHER_SEED)
        with contextlib.redirect_stdout(sys.stderr):
            self._loaded = _load(
                [name for word in config.tasks for name in word.split(",") if name], config.include_path
            )
        for name, task in self._loaded["tasks"].items():
            self._prepare(name, task)

    def run(self, team: Team, limit: int | None, with_samples: bool) -> dict[str, Any]:
        """`tasks` has the harness's results by task or group, and `samples` each document's requests and answers."""
        model, runs_code = HarnessModel(team, self._config.seed), self._config.confirm_run_unsafe_code
        try:
            with contextlib.redirect_stdout(sys.stderr):
                found = evaluate(model, self._loaded, limit=limit, confirm_run_unsafe_code=runs_code)
        except Exception as error:
            if _came_from_model(error):
                raise
            raise UserError(
                f"lm-eval cannot run --tasks {' '.join(self._config.tasks)}: {_described(error)}. Check the task's "
                "YAML file and its data, and that it has more documents than --num-fewshot takes."
            ) from None
        results = {"tasks": found["results"], "num_fewshot": found["n-shot"]}
        if with_samples:
            results["samples"] = found["samples"]
        return json.loads(json.dumps(results, default=handle_non_serializable))

    def _prepare(self, name: str, task: Any) -> None:
        if getattr(task, "MULTIMODAL", False):
            raise UserError(f"The task {name} needs a model that takes images or sound. Leave it out.")
        if getattr(task, "UNSAFE_CODE", False) and not self._config.confirm_run_unsafe_code:
            raise UserError(f"The task {name} runs code that the model writes. --confirm-run-unsafe-code lets it.")
        asked, own = self._config.num_fewshot, task.get_config("num_fewshot")
        if own != 0:
            task.set_config("num_fewshot", (own or 0) if asked is None else asked)
        elif asked:
            name_idle_flags({"--num-fewshot": f"the task {name} takes no examples"})
        task.set_fewshot_seed(self._config.seed)


def _load(words: list[str], folders: Sequence[str]) -> Any:
    """Each of `words` is a name, a pattern or a YAML file."""
    if not words:
        raise UserError("--tasks names no task. Give one, such as hellaswag.")
    for folder in folders:
        if not os.path.isdir(folder):
            raise UserError(f"--include-path {folder} is no folder. Name one that holds the tasks' YAML files.")
    manager = TaskManager(include_path=list(folders), include_defaults=False)
    if not set(words) <= set(manager.all_subtasks):  # Indexing the harness's own tasks takes many seconds.
        manager = TaskManager(include_path=list(folders))
    names = list(dict.fromkeys(name for word in words for name in _matching(word, manager)))
    try:
        return manager.load(names)
    except Exception as error:  # From a task's own code, its templates, or the library that fetches its data.
        raise UserError(
            f"lm-eval cannot load --tasks {' '.join(words)}: {_described(error)}. "
            "Check the task's YAML file, and that its dataset can be reached."
        ) from None


def _matching(word: str, manager: TaskManager) -> list[str]:
    if matches := manager.match_tasks([word]):
        return matches
    if os.path.isfile(word):
        return [word]
    nearest = difflib.get_close_matches(word, manager.all_tasks, n=3)
    advice = f"Did you mean {' or '.join(nearest)}?" if nearest else "`lm-eval ls tasks` lists them."
    raise UserError(f"--tasks {word} is no task of lm-eval or of --include-path. {advice}")


def _came_from_model(error: Exception) -> bool:
    """As opposed to a task's templates, examples, filters or metrics."""
    return any(
        isinstance(frame.f_locals.get("self"), HarnessModel) for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).rstrip('.')}"
