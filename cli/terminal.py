"""Makes untrusted text safe to print on a terminal."""


def escape_control_characters(text: object) -> str:
    """Return `str(text)` with non-printable characters escaped, such as those in a file name or a checkpoint."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(text))
