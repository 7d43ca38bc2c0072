"""Parses the YAML 1.2 config file. No error quotes its content, which may include secrets."""

import re
import warnings
from pathlib import Path

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.constructor import DuplicateKeyError

from calibrant.errors import Invalid

#: Integers on which YAML 1.1 and 1.2 disagree: `010` is 8 or 10, `08` and `0o10` a string or 8.
_AMBIGUOUS_INTEGER = re.compile(r"[-+]?0(o[0-7_]+|[0_]*([89]|[1-9]_*\d)[\d_]*)")
#: Strings in YAML 1.1 and numbers in 1.2, where the name `1e3` would become "1000.0".
_AMBIGUOUS_NAME = re.compile(
    r"[-+]?\d[\d_]*([eE][-+]?|\.[\d_]*[eE])\d+"  # 1e3, 1e-3, 1.5e3
    r"|([-+]\.|[-+]_|\._)[\d_]+([eE][-+]\d+)?"  # -.5, -_5, ._5
)
#: Booleans and base-60 numbers (`1:30`) in YAML 1.1, and strings in 1.2.
_AMBIGUOUS_OUTCOME = re.compile(r"yes|no|on|off|[-+]?\d[\d_]*(:\d+)+[.\d_]*", re.IGNORECASE)


def read_config_mapping(path: Path) -> dict[str, object]:
    """Return the file's top-level mapping with `-` replaced by `_` in keys, or raise `Invalid`."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    try:
        # ruamel.yaml's warnings, such as that for a reused anchor, print the source line.
        with warnings.catch_warnings(action="error"):
            _validate_node(YAML(typ="safe", pure=True).compose(source))
            content = YAML(typ="safe", pure=True).load(source)
    except Invalid:
        raise
    except Exception as error:
        # Besides `YAMLError`, a bad scalar raises built-in errors. Any of them may quote a value.
        mark = getattr(error, "problem_mark", None)
        if mark and isinstance(error, DuplicateKeyError):
            raise _build_error(mark.line, "repeats a key") from None
        location = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise Invalid(f"{path} is not valid YAML{location}") from None
    if not isinstance(content, dict | None):
        raise Invalid(f"{path} must be a mapping with keys such as port and monitors")
    return {str(key).replace("-", "_"): value for key, value in (content or {}).items()}


def _validate_node(
    node: Node | None, key_path: tuple[object, ...] = (), *, is_name: bool = False
) -> None:
    """Reject the content that ruamel.yaml would load, without an error, as an unintended value.

    `key_path` holds the keys that lead to `node`. `is_name` is true for mapping keys, list items
    and column names, where validation converts a number to a string.
    """
    if isinstance(node, MappingNode):
        seen_keys = set()
        for key, value in node.value:
            # ruamel.yaml's own check skips mappings with a `<<` key, and tells 1 from "1".
            name = str(key.value) if key_path else str(key.value).replace("-", "_")
            if name in seen_keys:
                raise _build_error(key.start_mark.line, "repeats a key")
            seen_keys.add(name)
            _validate_node(key, is_name=True)
            is_column_name = key_path[2:] == ("columns",)
            _validate_node(value, (*key_path, key.value), is_name=is_column_name)
    elif isinstance(node, SequenceNode):
        for item in node.value:
            _validate_node(item, is_name=True)
    elif isinstance(node, ScalarNode) and node.style is None:
        # The one setting that accepts a boolean, a number or a name.
        is_outcome = key_path[-2:] == ("outcomes", "default")
        if _AMBIGUOUS_INTEGER.fullmatch(node.value):
            problem = "has an integer with a leading zero; remove the zero, or quote a name"
        elif (is_name or is_outcome) and _AMBIGUOUS_NAME.fullmatch(node.value):
            problem = "has a name that YAML 1.2 reads as a number; quote it"
        elif is_outcome and _AMBIGUOUS_OUTCOME.fullmatch(node.value):
            problem = (
                "has an ambiguous outcomes.default; write true, false or a number, or quote it"
            )
        else:
            return
        raise _build_error(node.start_mark.line, problem)


def _build_error(line_index: int, problem: str) -> Invalid:
    return Invalid(f"line {line_index + 1} of the config file {problem}")
