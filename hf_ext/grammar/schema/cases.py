"""The limit on the cases that one keyword may split a value into."""

MAX_CASES = 1024


class TooManyCases(Exception):
    """One keyword splits a value into too many cases. The rest of the schema can still be enforced."""

    reason = f"it splits into more than {MAX_CASES:,} cases"


def limit_cases(count: int) -> None:
    if count > MAX_CASES:
        raise TooManyCases
