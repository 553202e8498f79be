"""A probe that did not do what it claims gives no figures."""


def require(found: object, expected: object, what: str) -> None:
    if found != expected:
        raise RuntimeError(f"{what}: expected {expected!r:.200}, and found {found!r:.200}")
