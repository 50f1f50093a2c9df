"""Make the small files that the recipes of docs/tasks train on, from the docstrings that come with Python.

python examples/sample_data.py FOLDER
"""

import ast
import json
import random
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

HELD_OUT_TEXTS, CHATS, QUESTIONS, CHOICES = 60, 200, 30, 4
TASK = """task: quiz
dataset_path: json
dataset_kwargs: {{data_files: {{test: {path}}}}}
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{{{question}}}}\\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{{metric: acc_norm, aggregation: mean, higher_is_better: true}}]
"""


def documented() -> Iterator[tuple[str, str]]:
    """The name and the docstring of each module, class and function of the standard library that has one."""
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if path.parent.name not in ("test", "site-packages"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
                    yield getattr(node, "name", path.stem), text


def exchanges(entries: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """A question and its answer, for each function with a telling name whose docstring opens with a short sentence."""
    for name, text in entries:
        summary = text.splitlines()[0]
        if name.islower() and "_" in name and name[0] != "_" and summary.endswith(".") and len(summary) > 20:
            yield f"What does {name} do?", summary


def write(path: Path, records: list[dict], contents: str) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    print(f"{path}: {len(records):,} {contents}")


def main(folder: Path) -> None:
    draw = random.Random(0)
    entries = [(name, text) for text, name in {text: name for name, text in documented()}.items()]
    draw.shuffle(entries)  # A run validates on the end of its file.
    held_out, training = entries[:HELD_OUT_TEXTS], entries[HELD_OUT_TEXTS:]

    pairs = list(dict(exchanges(training)).items())
    chats, quiz = [], []
    for question, answer in pairs[:CHATS]:
        chats.append({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
    for question, answer in pairs[CHATS : CHATS + QUESTIONS]:
        choices = [wrong for _, wrong in draw.sample(pairs[CHATS + QUESTIONS :], CHOICES - 1)]
        choices.insert(right := draw.randrange(CHOICES), answer)
        quiz.append({"question": question, "choices": choices, "answer": right})

    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "texts.jsonl", [{"text": text} for _, text in training], "texts")
    write(folder / "held_out.jsonl", [{"text": text} for _, text in held_out], "other texts")
    write(folder / "chats.jsonl", chats, "conversations")
    write(folder / "quiz.jsonl", quiz, "questions")
    (folder / "quiz.yaml").write_text(TASK.format(path=json.dumps(str(folder / "quiz.jsonl"))))


if __name__ == "__main__":
    main(Path(*sys.argv[1:2] or ["data"]))
