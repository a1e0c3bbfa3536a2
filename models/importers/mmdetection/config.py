"""Reads a config into plain dicts, from a file and its bases or from the text embedded in a checkpoint."""

import ast
import re
from pathlib import Path

from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection.expressions import Config, Scope, mark_inherited

# In 2020, a checkpoint embedded every inherited file, bases first, each after a line with its path.
_FILE_HEADING = re.compile(r"^(?:/|[A-Za-z]:[\\/]).*\.py\r?$", re.MULTILINE)


def _merge_configs(base: Config, child: Config) -> Config:
    """Merge dicts by key, unless the child's has `_delete_=True`. Any other value of `child` replaces the base's."""
    merged = dict(base)
    for key, value in child.items():
        if isinstance(value, dict):
            inherited = {} if value.get("_delete_") else base.get(key)
            overrides = {name: override for name, override in value.items() if name != "_delete_"}
            value = _merge_configs(inherited if isinstance(inherited, dict) else {}, overrides)
        merged[key] = value
    return merged


def _parse_source(text: str | bytes, source_name: str) -> tuple[list[str], list[ast.stmt]]:
    """Return the paths in `_base_`, and the other statements of `text`."""
    try:
        body = ast.parse(text).body
    except (SyntaxError, ValueError) as error:
        raise CheckpointError(f"{source_name} is not a UTF-8 config in Python syntax: {error}") from None
    base_paths: object = []
    statements = []
    for statement in body:
        match statement:
            case ast.Assign([ast.Name("_base_")], node):
                base_paths = Scope(source_name, {}).evaluate_expression(node)
            case _:
                statements.append(statement)
    base_paths = [base_paths] if isinstance(base_paths, str) else base_paths
    if not (isinstance(base_paths, list | tuple) and all(isinstance(path, str) for path in base_paths)):
        raise CheckpointError(f"{source_name}: _base_ must be a path or a list of paths")
    return list(base_paths), statements


def _apply_statements(base: Config, statements: list[ast.stmt], source_name: str) -> Config:
    """Return `base` merged with the variables that `statements` assign."""
    scope = Scope(source_name, base := mark_inherited(base))
    for statement in statements:
        scope.apply_statement(statement)
    return _merge_configs(base, scope.variables)


def read_config(path: Path, descendants: tuple[Path, ...] = ()) -> Config:
    """Return the config in the file `path`, merged with its bases.

    Args:
        descendants: the resolved paths of the files that inherit from this one, to detect a cycle.
    """
    if path.resolve() in descendants:
        raise CheckpointError(f"{path} inherits from itself")
    base_paths, statements = _parse_source(path.read_bytes(), str(path))
    base: Config = {}
    for base_path in base_paths:
        if not (path.parent / base_path).is_file():
            raise CheckpointError(f"{path} inherits from {base_path}, and there is no file {path.parent / base_path}")
        inherited = read_config(path.parent / base_path, (*descendants, path.resolve()))
        if duplicate_keys := sorted(base.keys() & inherited.keys()):
            raise CheckpointError(f"two of the bases of {path} both set {duplicate_keys[0]}")
        base |= inherited
    return _apply_statements(base, statements, str(path))


def parse_embedded_config(text: str) -> Config:
    """Return the config in `text`, from a checkpoint's metadata. It may be several concatenated files."""
    source_name = "the embedded config"
    files = [_parse_source(file_text, source_name) for file_text in _FILE_HEADING.split(text)]
    if base_paths := files[0][0]:
        raise CheckpointError(f"{source_name} inherits from {base_paths[0]}, which is not embedded: pass --config")
    config: Config = {}
    for _, statements in files:
        config = _apply_statements(config, statements, source_name)
    return config
