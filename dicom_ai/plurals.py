"""Pluralization of counts in messages."""


def pluralize(count: int, noun: str, plural: str | None = None) -> str:
    """Return `count` and `noun`, as in "1 exam" or "1,200 exams". `plural` defaults to `noun` followed by "s"."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"
