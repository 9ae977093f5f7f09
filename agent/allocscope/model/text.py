"""Text from outside, such as job, task and process names, on its way to a terminal."""


def printable(text: str) -> str:
    """Spell out control, direction and other invisible characters, so that they show and do not act.

    The result is plain text: give it to rich as a `Text`, never as markup.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
