"""Resolves the role of each column from its name.

A *canonical* name is one that the service defines, such as `prob` or `ts`. An *input* name is one
in the user's table. `settings.columns` maps canonical names to input names, or to None to ignore
the column of that name.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from calibrant.class_names import fold_text, is_baseline_second, is_positive_first
from calibrant.engine.rows import Layout
from calibrant.errors import Invalid
from calibrant.formats import limits
from calibrant.formats.keys import KEY_COLUMNS
from calibrant.settings import MAX_CLASSES, MAX_TEXT_BYTES, Settings

RowKind = Literal["predictions", "outcomes"]

#: An input column with this prefix is the canonical column after it, whatever `settings.columns`
#: says, and its cells are taken verbatim. `calibrant send` posts the rows that it validated so.
RESERVED_PREFIX = "calibrant:"

#: The canonical columns that are not part of a prediction.
_FIELD_NAMES = ("outcome", "ts", "end", *KEY_COLUMNS)
#: The prediction groups whose column names are fixed, and the layout of each.
_FIXED_GROUPS = {
    ("prob",): Layout("binary", 1),
    ("logit",): Layout("binary", 1),
    ("probs",): None,
    ("logits",): None,
    ("mean", "std"): Layout("gaussian", 2),
    ("lower", "upper"): Layout("interval", 2),
    ("point",): Layout("point", 1),
}
#: The prediction columns of each task that has exactly one group.
COLUMN_NAMES_BY_TASK = {
    layout.task: names
    for names, layout in _FIXED_GROUPS.items()
    if layout and layout.task != "binary"
}
_FIXED_NAMES = {*_FIELD_NAMES, *(name for names in _FIXED_GROUPS for name in names)}
_CLASS_PREFIXES = ("prob_", "logit_")
#: The prefixes of the columns of a data frame that was passed as `probs` or `logits`.
_FRAME_PREFIXES = ("probs.", "logits.")
_SUFFIXED_NAME = re.compile(r"(prob_|logit_|q_|probs\.|logits\.)(.+)", re.DOTALL)
#: What precedes the class in a frame's column, as in `p_fall` or `.pred_fall`.
_LABEL_PREFIX = re.compile(r".+?[\W_]")
_QUANTILE_LEVEL = re.compile(r"0?[.,]\d+|\d([.,]\d+)?[eE]-\d\d?", re.ASCII)
#: A level with more decimals was computed in floating point, as 0.09999999999999998 is 1 - 0.9.
_MAX_LEVEL_DECIMALS = 13


class PredictionGroup(NamedTuple):
    """The columns that together hold one prediction, such as `mean` and `std`.

    Attributes:
        first_column_name: Its canonical name, such as `mean` or `prob_0`.
        layout: None for a list column, whose layout depends on the length of the lists.
        inferred_classes: Class names taken from the column names, if the settings list none.
    """

    first_column_name: str
    column_indexes: tuple[int, ...]
    layout: Layout | None
    inferred_classes: tuple[str, ...] | None = None

    @property
    def is_logit(self) -> bool:
        return self.first_column_name.startswith("logit")


class Header(NamedTuple):
    """The roles of a table's columns.

    Attributes:
        field_indexes: The index of each column that is not part of a prediction, by canonical name.
        incomplete_group_error: The column name and message for a partly present prediction group.
        unmapped_names: The canonical names that are read only because an input column has them.
        verbatim_names: The canonical names whose input column has `RESERVED_PREFIX`.
    """

    field_indexes: dict[str, int]
    prediction_groups: tuple[PredictionGroup, ...]
    ignored_names: tuple[str, ...]
    incomplete_group_error: tuple[str, str] | None
    unmapped_names: frozenset[str]
    verbatim_names: frozenset[str]

    @property
    def used_indexes(self) -> set[int]:
        group_indexes = (group.column_indexes for group in self.prediction_groups)
        return set(self.field_indexes.values()).union(*group_indexes)


def build_class_layout(class_count: int) -> Layout:
    return Layout("binary", 1) if class_count == 2 else Layout("multiclass", class_count)


def count_recognized_names(names: Iterable[str], settings: Settings) -> int:
    """Count the `names` that are canonical or mapped by `settings.columns`."""
    known = _FIXED_NAMES | set(map(fold_text, filter(None, settings.columns.values())))
    return sum(
        name in known or bool(_SUFFIXED_NAME.fullmatch(name)) for name in map(fold_text, names)
    )


def resolve_header(
    names: tuple[str, ...], kind: RowKind, settings: Settings, can_infer_classes: bool
) -> Header:
    """Resolve input `names`. `can_infer_classes` is true while the monitor has no layout."""
    mapping = tuple(settings.columns.items())
    return _build_header(names, kind, mapping, settings.classes, can_infer_classes)


@lru_cache(128)
def _build_header(
    names: tuple[str, ...],
    kind: RowKind,
    mapping: tuple[tuple[str, str | None], ...],
    classes: tuple[str, ...] | None,
    can_infer_classes: bool,
) -> Header:
    validate_column_names(names)
    resolver = _ColumnResolver(names, dict(mapping))
    field_indexes = {
        name: resolver.get_unique_index(name) for name in _FIELD_NAMES if name in resolver.indexes
    }
    groups: list[PredictionGroup] = []
    if kind == "predictions":
        groups = resolver.find_prediction_groups(classes, can_infer_classes)
        # Groups that `settings.columns` mentions take precedence over the others.
        mapped = {i for name, _ in mapping for i in resolver.indexes.get(_normalize_name(name), ())}
        groups = [group for group in groups if mapped.intersection(group.column_indexes)] or groups
    verbatim_names = frozenset(
        name.removeprefix(RESERVED_PREFIX) for name in names if name.startswith(RESERVED_PREFIX)
    )
    mapped_names = (_normalize_name(name) for name, _ in mapping)
    unmapped_names = frozenset(resolver.indexes).difference(mapped_names, verbatim_names)
    header = Header(
        field_indexes,
        tuple(groups),
        (),
        resolver.incomplete_group_error,
        unmapped_names,
        verbatim_names,
    )
    used_indexes = header.used_indexes
    ignored = (name for i, name in enumerate(names) if i not in used_indexes and name.strip())
    return header._replace(ignored_names=tuple(dict.fromkeys(ignored)))


def validate_column_names(names: tuple[str, ...]) -> None:
    limits.enforce_column_limit(len(names))
    for name in names:
        if len(name) > MAX_TEXT_BYTES or name.encode(errors="ignore").decode() != name:
            raise Invalid(
                f"column name {name[:60]!r} must be valid Unicode "
                f"of at most {MAX_TEXT_BYTES} characters"
            )


def _normalize_name(name: str) -> str:
    """Case-fold `name` up to its first `_` or `.`, preserving the class in ``prob_<class>``."""
    prefix, *rest = re.split("([_.])", name.strip(), maxsplit=1)
    return fold_text(prefix) + "".join(rest)


def _index_columns(names: tuple[str, ...], mapping: dict[str, str | None]) -> dict[str, list[int]]:
    """Return the column indexes for each canonical name.

    A column that `mapping` selects shadows one that already has the canonical name. Input names
    match in any case, but an exact match takes precedence.
    """
    mapping = {_normalize_name(name): input_name for name, input_name in mapping.items()}
    for prefix in _FRAME_PREFIXES:
        if frame_name := mapping.get(prefix[:-1]):
            frame_columns = (name for name in names if name.startswith(f"{frame_name}."))
            mapping |= {prefix + name[len(frame_name) + 1 :]: name for name in frame_columns}
    indexes_by_name: dict[str, list[int]] = {}
    indexes_by_folded_name: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        indexes_by_name.setdefault(name, []).append(index)
        indexes_by_folded_name.setdefault(fold_text(name), []).append(index)
    mapped = {
        canonical_name: matches
        for canonical_name, name in mapping.items()
        if name
        and (matches := indexes_by_name.get(name) or indexes_by_folded_name.get(fold_text(name)))
    }
    mapped |= {
        name.removeprefix(RESERVED_PREFIX): indexes
        for name, indexes in indexes_by_name.items()
        if name.startswith(RESERVED_PREFIX)
    }
    mapped_indexes = {index for indexes in mapped.values() for index in indexes}
    unmapped: dict[str, list[int]] = {}
    for index, name in enumerate(map(_normalize_name, names)):
        if index not in mapped_indexes and mapping.get(name, name) is not None:
            unmapped.setdefault(name, []).append(index)
    return unmapped | mapped


def _parse_quantile_level(suffix: str) -> float | None:
    if not _QUANTILE_LEVEL.fullmatch(suffix):
        return None
    level = float(suffix.replace(",", "."))
    if round(level, _MAX_LEVEL_DECIMALS) != level:
        level = round(float(f"{level:.7g}"), _MAX_LEVEL_DECIMALS)  # the precision of float32
    return level if 0 < level < 1 else None


class _ColumnResolver:
    """Finds columns and prediction groups by canonical name."""

    def __init__(self, names: tuple[str, ...], mapping: dict[str, str | None]) -> None:
        self._input_names = names
        self.indexes = _index_columns(names, mapping)
        self.incomplete_group_error: tuple[str, str] | None = None

    def get_unique_index(self, name: str) -> int:
        index, *duplicates = self.indexes[name]
        if duplicates:
            column = self._input_names[duplicates[0]]
            raise Invalid(f"more than one column is {name!r}", column=column)
        return index

    def find_prediction_groups(
        self, classes: tuple[str, ...] | None, can_infer_classes: bool
    ) -> list[PredictionGroup]:
        """Return every complete group, and set `incomplete_group_error` for a partial one."""
        groups = [self._find_group(names, layout) for names, layout in _FIXED_GROUPS.items()]
        groups.append(self._find_quantile_group())
        groups += [self._find_class_group(prefix, classes) for prefix in _CLASS_PREFIXES]
        groups += [self._find_frame_group(p, classes, can_infer_classes) for p in _FRAME_PREFIXES]
        if not classes and not any(groups):
            groups = [self._infer_class_group(p, can_infer_classes) for p in _CLASS_PREFIXES]
        return [group for group in groups if group]

    def _list_suffixes(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self.indexes if name.startswith(prefix)]

    def _find_group(self, names: Iterable[str], layout: Layout | None) -> PredictionGroup | None:
        names = list(names)
        present = [name for name in names if name in self.indexes]
        if len(present) == len(names):
            return PredictionGroup(names[0], tuple(map(self.get_unique_index, names)), layout)
        if present:
            missing = next(name for name in names if name not in self.indexes)
            self.incomplete_group_error = (missing, f"this column is required with {present[0]!r}")
        return None

    def _find_quantile_group(self) -> PredictionGroup | None:
        quantiles = sorted(
            (level, f"q_{suffix}")
            for suffix in self._list_suffixes("q_")
            if (level := _parse_quantile_level(suffix))
        )
        if not quantiles:
            return None
        levels, names = zip(*quantiles, strict=True)
        if len(set(levels)) < len(levels):
            raise Invalid("more than one column has the same quantile level")
        return self._find_group(names, Layout("quantile", len(levels), levels))

    def _find_class_group(
        self, prefix: str, classes: tuple[str, ...] | None
    ) -> PredictionGroup | None:
        """Find columns whose suffixes are the names in `classes`, or else class indexes."""
        suffixes = self._list_suffixes(prefix)
        numeric_suffixes = {suffix for suffix in suffixes if suffix.isdecimal()}
        if classes:
            by_folded_name = {fold_text(suffix): suffix for suffix in suffixes}
            class_suffixes = [
                name if prefix + name in self.indexes else by_folded_name.get(fold_text(name), name)
                for name in classes
            ]
            if (
                len(set(class_suffixes)) == len(classes)
                and numeric_suffixes.issubset(class_suffixes)
                and (group := self._find_suffixed_group(prefix, class_suffixes))
            ):
                return group
        if not numeric_suffixes:
            return None
        class_count = max(len(numeric_suffixes), 2)
        return self._find_suffixed_group(prefix, [str(index) for index in range(class_count)])

    def _infer_class_group(self, prefix: str, can_infer_classes: bool) -> PredictionGroup | None:
        """Take the suffixes of the columns that start with `prefix` as the class names."""
        suffixes = self._list_suffixes(prefix)
        if len(suffixes) < 2 or "0" in suffixes or "" in suffixes:
            return None
        if not can_infer_classes:
            message = f"class {suffixes[0]!r} is not in the `classes` setting"
            self.incomplete_group_error = (prefix + suffixes[0], message)
            return None
        return self._name_classes(prefix, suffixes)

    def _name_classes(self, prefix: str, suffixes: list[str]) -> PredictionGroup | None:
        classes = suffixes[::-1] if is_baseline_second(suffixes) else suffixes
        group = self._find_suffixed_group(prefix, classes)
        return group and group._replace(inferred_classes=tuple(classes))

    def _find_frame_group(
        self, prefix: str, classes: tuple[str, ...] | None, can_infer_classes: bool
    ) -> PredictionGroup | None:
        """Order a frame's columns by name. Their positions count only if no name is a class."""
        suffixes = self._list_suffixes(prefix)
        if len(suffixes) < 2 or "" in suffixes:
            return None
        if classes and len(suffixes) != len(classes):
            return self._find_suffixed_group(prefix, suffixes)  # rejected for its layout
        if group := self._find_class_group(prefix, classes):
            return group
        if not classes and can_infer_classes:
            return self._name_classes(prefix, suffixes)
        if not classes:
            ordered = suffixes[::-1] if is_positive_first(suffixes) else suffixes
            return self._find_suffixed_group(prefix, ordered)
        label_prefix = _LABEL_PREFIX.match(suffixes[0])
        if label_prefix and (group := self._find_class_group(prefix + label_prefix[0], classes)):
            return group
        has_class_name = not set(map(fold_text, suffixes)).isdisjoint(map(fold_text, classes))
        return None if has_class_name else self._find_suffixed_group(prefix, suffixes)

    def _find_suffixed_group(self, prefix: str, suffixes: list[str]) -> PredictionGroup | None:
        if len(suffixes) > MAX_CLASSES:
            raise Invalid(
                f"{len(suffixes):,} {prefix}* columns exceed the limit of {MAX_CLASSES:,} classes"
            )
        names = (prefix + suffix for suffix in suffixes)
        return self._find_group(names, build_class_layout(len(suffixes)))
