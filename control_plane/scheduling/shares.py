"""The small guaranteed share that keeps a lower class from starving."""

GUARANTEED_SHARE = 0.05


def earned(urgent_work: float) -> float:
    """What a class that is kept waiting earns while more urgent classes get this much work done."""
    return urgent_work * GUARANTEED_SHARE / (1 - GUARANTEED_SHARE)
