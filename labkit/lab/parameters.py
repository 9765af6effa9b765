"""Give a parameter its declared type, at every depth, whether it was typed as text or came as a value.

papermill passes loosely typed text and refuses nothing, so `labkit run` and the kernel both check here.
"""

import ast
import difflib
import math
import re
import runpy
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import TypeAdapter

from labkit.engine.backends import check_url

SCALES = ("smoke", "cpu", "gpu")
Schema = dict[str, Any]  # each parameter's type
_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, object)}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = ("None", "null", "~")


class Typed(str):
    """Text with no quotes round it. Where no type is declared, it is read as the value that it spells."""


def read_yaml(text: str) -> Any:
    """Lists and mappings whose values stay as typed. YAML would read 1e-3 as text, and 010 as eight."""

    def build(node: yaml.Node | None) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [build(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            pairs = {str(build(key)): build(item) for key, item in node.value}
            if len(pairs) < len(node.value):
                raise yaml.YAMLError(
                    f"A name is given twice in the mapping on line {node.start_mark.line + 1}."
                )
            return dict(pairs.pop("<<", {})) | pairs
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else Typed(node.value or "null")
        return None

    return build(yaml.compose(text))


def split_values(name: str, text: str) -> list[Any]:
    """A YAML list, with or without its brackets."""
    for written in (text, f"[{text}]"):
        with suppress(yaml.YAMLError):
            if isinstance(listed := read_yaml(written), list):
                return listed
    raise ValueError(f"The values of {name!r} must be a YAML list, with or without its brackets.")


def declared(cell: str) -> Schema:
    """The parameters in a cell's source. One with no annotation has any type."""
    types = {}
    for node in _statements(cell):
        if isinstance(node, ast.AnnAssign) and node.value:
            types[ast.unparse(node.target)] = as_type(ast.unparse(node.annotation).strip("'"))
        elif isinstance(node, ast.Assign):
            types[ast.unparse(node.targets[0])] = Any
    return types


def literals(cell: str) -> dict[str, Any]:
    """The values in a cell's source, where they are written out."""
    values = {}
    for node in _statements(cell):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            with suppress(ValueError):
                target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
                values[ast.unparse(target)] = ast.literal_eval(node.value)
    return values


def as_type(annotation: Any) -> Any:
    """papermill cannot read `|`, so a cell writes a union as "str or dict"."""
    text = spell_type(annotation).replace(" or ", " | ")
    if not set(re.findall(r"\w+", text)) <= {*_TYPES, "None"}:
        return Any
    return eval(text, {"__builtins__": _TYPES})


def spell_type(kind: Any) -> str:
    if get_origin(kind) in (Union, UnionType):
        return " or ".join(spell_type(one) for one in get_args(kind) if one is not NoneType)
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(get_args(kind))
    if get_args(kind) and Any not in get_args(kind):
        return f"{get_origin(kind).__name__}[{', '.join(map(spell_type, get_args(kind)))}]"
    return kind if isinstance(kind, str) else getattr(kind, "__name__", str(kind))


def refuse_unknown(names: Collection[str], known: Collection[str]) -> None:
    for name in (name for name in names if name not in known):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The parameters are: {', '.join(known)}."
        raise ValueError(f"Unknown parameter {name!r}. {hint}")


def check(values: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """The values with their declared types, or an error that names the parameter. None leaves one unset."""
    refuse_unknown(values, schema)
    checked = {}
    for name, value in values.items():
        kind = Literal[SCALES] if name == "scale" else schema[name]
        try:
            is_unset = value is None or (isinstance(value, str) and value in _NOTHING[:2])
            checked[name] = None if is_unset and name != "scale" else _convert(value, kind)
        except (ValueError, yaml.YAMLError):
            wanted = spell_type(kind)
            shown = f", not {value!r:.80}" if "dict" not in wanted else ""  # a mapping may hold a secret
            wanted += ", 0 or more" if re.search("int|float", wanted) else ""
            raise ValueError(f"The parameter {name!r} must be {wanted}{shown}.") from None
    _refuse_secrets(checked)
    return checked


def load_code(reference: str, kind: Any = Callable) -> Any:
    """The user's own function, or object of another `kind`, named as "file.py:name"."""
    path, _, name = reference.rpartition(":")
    if not Path(path).expanduser().is_file():
        raise ValueError(f"{reference!r} must be 'file.py:name', with a file that exists.")
    found = runpy.run_path(str(Path(path).expanduser())).get(name)
    if not isinstance(found, kind):
        what = "function" if kind is Callable else kind.__name__
        raise ValueError(f"{path} defines no {what} named {name!r}.")
    return found


def load_grader(reference: str | None) -> Any:
    """A built-in grader's name or `None` as it is, or the function that "file.py:name" names."""
    return load_code(reference) if reference and ":" in reference else reference


def _statements(cell: str) -> list[ast.stmt]:
    try:
        return ast.parse(cell).body
    except SyntaxError:  # executing the cell will say where
        return []


def _convert(value: Any, kind: Any) -> Any:
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    if Any in options or object in options:
        return _as_spelt(value)
    if NoneType in options and (value is None or (isinstance(value, Typed) and value in _NOTHING)):
        return None
    containers = {get_origin(option) or option: get_args(option) for option in options}
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and {list, dict} & containers.keys():
        value = read_yaml(str(value))
    if isinstance(value, list | tuple | range) and list in containers:
        return [_convert(item, (containers[list] or [Any])[0]) for item in value]
    if isinstance(value, dict) and dict in containers:
        key_kind, item_kind = containers[dict] or (Any, Any)
        return {_convert(key, key_kind): _convert(item, item_kind) for key, item in value.items()}
    # papermill reads a folder named 2024 as a number.
    if isinstance(value, str | Path) or (type(value) in (int, float) and options[0] is str):
        value = str(value)
    if isinstance(value, bool) and bool not in options:
        raise ValueError("A flag is not a number.")
    value = _adapter(kind).validate_python(value)
    if type(value) in (int, float) and not 0 <= value < math.inf:
        raise ValueError("It is out of range.")
    return value


@lru_cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _as_spelt(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_spelt(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_spelt(item) for key, item in value.items()}
    if not isinstance(value, Typed):
        return value
    text = str(value)
    if text in _NOTHING or text.lower() in _WORDS:
        return _WORDS.get(text.lower())
    with suppress(ValueError, SyntaxError, yaml.YAMLError):
        if text.startswith(("[", "{")):
            return _as_spelt(read_yaml(text))
        if isinstance(number := ast.literal_eval(text), int | float):
            return number
    return text


def _refuse_secrets(value: Any) -> None:
    """Parameters are written into the executed notebook and the run folder."""
    if isinstance(value, dict):
        if "api_key" in value:
            raise ValueError("Never pass api_key. Put the key in a variable, and name that in api_key_env.")
        if value.get("base_url"):
            check_url(value["base_url"])
        if value.get("api_key_env") and not str(value["api_key_env"]).isidentifier():
            raise ValueError("api_key_env is the name of an environment variable, not the key itself.")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _refuse_secrets(item)
