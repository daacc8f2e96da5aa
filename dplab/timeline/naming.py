"""Names that tell several runs apart."""

from collections.abc import Sequence


def told_apart(labels: Sequence[str], *details: Sequence[str], names: Sequence[str] = ()) -> list[str]:
    """Each label, with those `details` in which the runs differ. Runs that are still alike get their name or number."""
    differing = [detail for detail in details if len(set(detail)) > 1]
    labels = [", ".join(filter(None, own)) for own in zip(labels, *differing, strict=True)]
    named = [
        f"{name} · {label}" if name else label for name, label in zip(names or [""] * len(labels), labels, strict=True)
    ]
    named = named if len(labels) > 1 else labels
    return [f"run {number} · {own}" if named.count(own) > 1 else own for number, own in enumerate(named, 1)]
