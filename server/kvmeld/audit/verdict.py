"""What an audit's intervals say, in a sentence or two."""

from typing import Any, Literal

Json = dict[str, Any]

_MIN_ROWS = 8  # below this, a bootstrap's interval means little
_NEGLIGIBLE_POINTS = 5.0


def verdict(summary: Json) -> str:
    copied = summary["equal_to_draft"]
    if copied is None:
        return _on_gains(summary)
    return f"{_on_gains(summary)} {copied:.0f}% of its answers are the draft, word for word."


def split_verdict(summary: Json) -> str:
    if summary["rows"] < _MIN_ROWS:
        return "The split test has too few rows to tell."
    signs = {_sign(summary[name]) for name in ("system_gain", "over_sharer")}
    if signs == {"above"}:
        return "On the split test, the pair beats both models."
    if signs & {"below", "level"}:
        return "On the split test, the pair does not beat both models."
    return "The split test's rows cannot tell whether the pair beats both models."


def _sign(gain: Json) -> Literal["above", "below", "level", "unknown"]:
    """An interval that includes 0 shows no difference only if it also rules out a large one."""
    if gain["low"] > 0:
        return "above"
    if gain["high"] < 0:
        return "below"
    return "level" if max(-gain["low"], gain["high"]) <= _NEGLIGIBLE_POINTS else "unknown"


def _on_gains(summary: Json) -> str:
    if summary["rows"] < _MIN_ROWS or not summary["pairing_gain"]:
        return f"Too few rows to tell: a verdict needs at least {_MIN_ROWS}."
    system, pairing = _sign(summary["system_gain"]), _sign(summary["pairing_gain"])
    if system == "below":
        return "The adapter is harmful: the receiver does better alone."
    if pairing == "above":
        return f"The receiver uses the message, {_against_each_model(summary)}."
    if system == "above" and pairing == "unknown":
        return (
            "The pair beats the receiver alone, but these rows cannot tell whether the gain "
            "depends on the sharer: audit more."
        )
    if system == "above":
        return "The gain does not depend on the sharer: another row's message does as well."
    if "unknown" in (system, pairing):
        return "These rows cannot tell whether the adapter or the message helps: audit more."
    return "There is no measurable gain, from the adapter or from the sharer's message."


def _against_each_model(summary: Json) -> str:
    if _sign(summary["system_gain"]) != "above":
        return "but is not measurably better than alone"
    over_sharer, seconds = _sign(summary["over_sharer"]), summary["cost"]["seconds"]
    if over_sharer == "above":
        return "and the pair beats both models"
    if over_sharer == "unknown":
        return "but these rows cannot tell whether the pair or the sharer alone is better"
    quality = "better" if over_sharer == "below" else "as good"
    cost = "and cheaper" if seconds["sharer_only"] <= seconds["matched"] else "though slower"
    return f"but the sharer alone is {quality}, {cost}"
