"""What class names mean apart from their order: `yes` is the positive class wherever it is."""

import re
import unicodedata
from collections.abc import Sequence

#: Pairs of a negative and a positive class that are spellings of 0 and 1.
BOOLEAN_PAIRS = (("false", "true"), ("no", "yes"), ("f", "t"), ("n", "y"), ("0", "1"))

_OPPOSITE_PAIRS = (*BOOLEAN_PAIRS, ("negative", "positive"), ("neg", "pos"), ("-1", "1"))
#: Classes that mean that nothing was detected.
_BASELINE_NAMES = frozenset(
    {
        "background",
        "benign",
        "ham",
        "healthy",
        "legit",
        "legitimate",
        "none",
        "normal",
        "ok",
        "other",
    }
)
_NEGATION = re.compile(r"(not|non|no)[-_ ]?")


def fold_text(text: str) -> str:
    """Normalize `text` for comparison: trimmed, in Unicode NFC and case-folded."""
    return unicodedata.normalize("NFC", text.strip()).casefold()


def is_positive_first(names: Sequence[str]) -> bool:
    """Whether `names` are two classes such as `yes` and `no`, or `spam` and `not_spam`."""
    if len(names) != 2:
        return False
    first, second = map(fold_text, names)
    is_negation = second.endswith(first) and _NEGATION.fullmatch(second.removesuffix(first))
    return bool(is_negation) or (second, first) in _OPPOSITE_PAIRS


def is_baseline_second(names: Sequence[str]) -> bool:
    """Whether `names` are `is_positive_first`, or two classes such as `fraud` and `legit`.

    That orders the classes that columns name. It does not define `true`, which could mean `ok`.
    """
    is_baseline = [fold_text(name) in _BASELINE_NAMES for name in names]
    return is_baseline == [False, True] or is_positive_first(names)


def is_true_first(names: Sequence[str]) -> bool:
    """Whether `names` spell 1 and 0 in that order, so that those numbers are not indexes."""
    return len(names) == 2 and (fold_text(names[1]), fold_text(names[0])) in BOOLEAN_PAIRS
