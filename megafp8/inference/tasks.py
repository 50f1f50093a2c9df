"""Find lm-eval's tasks by name, and run them."""

import contextlib
import difflib
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable

from megafp8.errors import UserError
from megafp8.inference.harness import HarnessModel
from megafp8.inference.team import Team


class Tasks:
    def __init__(self, words: Sequence[str], folders: Sequence[str], runs_code: bool) -> None:
        """Each of `words` is a name, a pattern or a YAML file, or several with commas between them."""
        for folder in folders:
            if not os.path.isdir(folder):
                raise UserError(f"--include-path {folder} is no folder. Name one that holds the tasks' YAML files.")
        wanted = [name for word in words for name in word.split(",") if name]
        self._runs_code = runs_code
        self._manager = _Manager(folders, runs_code, with_defaults=False)
        if not set(wanted) <= set(self._manager.all_subtasks):  # Indexing the harness's own takes many seconds.
            self._manager = _Manager(folders, runs_code, with_defaults=True)
        self._names = list(dict.fromkeys(name for word in wanted for name in self._matching(word)))
        if not self._names:
            raise UserError("--tasks names no task. Give one, such as hellaswag.")

    def run(self, team: Team, fewshot: int | None, limit: int | None, seed: int, samples: bool) -> dict[str, Any]:
        """`tasks` has the harness's results by task or group, and `samples` each document's requests and answers."""
        with contextlib.redirect_stdout(sys.stderr):  # The harness and its tasks print as they work.
            found = simple_evaluate(
                model=HarnessModel(team, seed),
                tasks=self._names,
                task_manager=self._manager,
                num_fewshot=fewshot,
                limit=limit,
                log_samples=samples,
                fewshot_random_seed=seed,
                confirm_run_unsafe_code=self._runs_code,
            )
        results = {"tasks": found["results"], "num_fewshot": found["n-shot"]}
        if samples:
            results["samples"] = found["samples"]
        return json.loads(json.dumps(results, default=handle_non_serializable))

    def _matching(self, word: str) -> list[str]:
        if matches := self._manager.match_tasks([word]):
            return matches
        if os.path.isfile(word):
            return [word]
        nearest = difflib.get_close_matches(word, self._manager.all_tasks, n=3)
        advice = f"Did you mean {' or '.join(nearest)}?" if nearest else "`lm-eval ls tasks` lists them."
        raise UserError(f"--tasks {word} is no task of lm-eval or of --include-path. {advice}")


class _Manager(TaskManager):
    """Says in one message why a task cannot run."""

    def __init__(self, folders: Sequence[str], runs_code: bool, with_defaults: bool) -> None:
        super().__init__(include_path=list(folders), include_defaults=with_defaults)
        self._runs_code = runs_code

    def load(self, task_list: Any) -> Any:
        try:
            loaded = super().load(task_list)
        except Exception as error:  # From a task's own code, its templates, or the library that fetches its data.
            raise UserError(
                f"lm-eval cannot load --tasks {' '.join(task_list)}: {type(error).__name__}: {str(error).rstrip('.')}. "
                "Check the task's YAML file, and that its dataset can be reached."
            ) from None
        for name, task in loaded["tasks"].items():
            if getattr(task, "MULTIMODAL", False):
                raise UserError(f"The task {name} needs a model that takes images or sound. Leave it out.")
            if getattr(task, "UNSAFE_CODE", False) and not self._runs_code:
                raise UserError(f"The task {name} runs code that the model writes. --confirm-run-unsafe-code lets it.")
        return loaded
