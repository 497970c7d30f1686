"""Finds the models that a model calls.

A config declares an ensemble's steps and an encoder. Nothing declares the calls that a Python model makes
(BLS), so they are read from its code, which is never run. Where a name is computed, the guess errs
towards too many models: one too many costs memory, and one too few fails every request.
"""

import ast
import fnmatch
import glob
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from control_plane.triton.configs import ENCODER_CALLERS, ModelConfig, engine_of, parameter, parameters

# Lists what a model calls, for names that its files do not show.
CALLEES_PARAMETER = "callees"
MAX_FILE_BYTES = 1_000_000
MAX_FILES = 500
_CALL = "InferenceRequest"
_SETTINGS_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".txt")
# A tokenizer's files hold most words, and so most models' names.
_VOCABULARY = re.compile("vocab|merges|tokenizer|labels|requirements")
_WORD = re.compile(r"[\w.-]+")
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?\d*[sdi]")
_NOT_LOADED = re.compile(r"[Mm]odel '([^']+)' is not ready|unknown model: '([^']+)'")


@dataclass(frozen=True)
class BlsCalls:
    models: tuple[str, ...] = ()
    # Named by a call, and not in the repository.
    absent: tuple[str, ...] = ()
    # Whether it computes a name, and nothing shows what that could be.
    unresolved: bool = False


def declared_callees(config: ModelConfig) -> list[str]:
    steps = [step.model_name for step in config.ensemble_scheduling.step]
    encoder = [parameter(config, "encoder")] if engine_of(config) in ENCODER_CALLERS else []
    return list(dict.fromkeys([*steps, *encoder]))


def bls_calls(folder: Path, config: ModelConfig, known: Collection[str]) -> BlsCalls:
    """`known` are the repository's models."""
    if engine_of(config) or config.HasField("ensemble_scheduling"):
        return BlsCalls()
    listed = set(_WORD.findall(parameter(config, CALLEES_PARAMETER)))
    files = list(_files(folder))
    sources = [_read(path) for path in files if path.suffix == ".py"]
    trees = list(filter(None, map(_parse, sources))) if any(_CALL.encode() in s for s in sources) else []
    targets = [target for tree in trees for target in _call_targets(tree)]
    named = listed | {text for target in targets if (text := _literal(target))}
    guessed: set[str] = set()
    # A user's list is taken to be whole, which is the way to correct a guess.
    if computes := not listed and not all(map(_literal, targets)):
        settings = [_read(path).decode(errors="replace") for path in files if path.suffix != ".py"]
        guessed = {word for text in (*parameters(config).values(), *settings) for word in _WORD.findall(text)}
        for tree in trees:
            guessed.update(_names_in(tree, folder.name, known))
        guessed = guessed.intersection(known) - {folder.name}
    return BlsCalls(
        tuple(sorted((named | guessed).intersection(known) - {folder.name})),
        tuple(sorted(named.difference(known))),
        computes and not guessed - named,
    )


def unloaded_callee(error: str, known: Collection[str]) -> str | None:
    """The model that a failed request's error says was called, and was not loaded."""
    names = (ready or unknown for ready, unknown in _NOT_LOADED.findall(error))
    return next((name for name in names if name in known), None)


def in_call_order(models: Iterable[str], callees: Callable[[str], Iterable[str]]) -> list[str]:
    """The models and all that they reach, each after those that it calls, as far as cycles allow."""
    ordered: list[str] = []
    seen: set[str] = set()

    def visit(model: str) -> None:
        if model not in seen:
            seen.add(model)
            for callee in callees(model):
                visit(callee)
            ordered.append(model)

    for model in models:
        visit(model)
    return ordered


def _files(root: Path) -> Iterator[Path]:
    count = 0
    seen: set[Path] = set()
    for name, folders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        # An unpacked Python environment is not the model's code, and links may go round.
        if folder.resolve() in seen or "pyvenv.cfg" in files or "conda-meta" in folders:
            folders.clear()
            continue
        seen.add(folder.resolve())
        skipped = ("__pycache__", "site-packages", *(("profiles", "reports") if folder == root else ()))
        folders[:] = sorted(child for child in folders if child not in skipped and not child.startswith("."))
        for file in sorted(files):
            if file.endswith(".py") or (file.endswith(_SETTINGS_SUFFIXES) and not _VOCABULARY.search(file)):
                yield folder / file
                if (count := count + 1) == MAX_FILES:
                    return


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES else b""
    except OSError:
        return b""


def _parse(source: bytes) -> ast.AST | None:
    """Code that does not parse is for Triton to report, when it loads the model."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _call_targets(tree: ast.AST) -> Iterator[ast.expr | None]:
    """Each call's `model_name`; None where it cannot be seen."""
    callers = {_CALL} | {
        node.asname or _CALL for node in ast.walk(tree) if isinstance(node, ast.alias) and node.name == _CALL
    }

    def is_caller(node: ast.AST | None) -> bool:
        return getattr(node, "attr", getattr(node, "id", None)) in callers

    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and any(map(is_caller, (node.func, *node.args))):
            yield next((keyword.value for keyword in node.keywords if keyword.arg == "model_name"), None)
        elif isinstance(node, ast.Assign) and is_caller(node.value):
            yield None


def _literal(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _names_in(tree: ast.AST, model: str, known: Collection[str]) -> Iterator[str]:
    for node in ast.walk(tree):
        if text := _literal(node):
            yield from (text, *text.split(","), os.environ.get(text, "") if text.isidentifier() else "")
        if not isinstance(node, ast.Constant | ast.JoinedStr | ast.BinOp):
            continue
        pieces = _PLACEHOLDER.split(_template(node))
        if len(pieces) == 1:
            yield pieces[0]
        elif (own := model.join(pieces)) in known and own != model:
            yield own
        elif any(map(str.isalnum, "".join(pieces))):
            yield from (name for name in known if _fits(name, pieces))


def _template(node: ast.AST, depth: int = 0) -> str:
    """A string expression, with {} for each part that is computed."""
    if isinstance(node, ast.JoinedStr):
        return "".join(_literal(value) or "{}" for value in node.values)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and depth < 20:
        return _template(node.left, depth + 1) + _template(node.right, depth + 1)
    return _literal(node) or "{}"


def _fits(name: str, pieces: list[str]) -> bool:
    return fnmatch.fnmatchcase(name, "*".join(map(glob.escape, pieces)))
