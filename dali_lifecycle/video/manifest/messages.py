"""Users' text, as it appears in messages."""


def printable(text: object) -> str:
    """The text with its control characters escaped, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
