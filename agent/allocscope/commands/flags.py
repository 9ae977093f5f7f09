"""What the flags of several commands have in common."""

import argparse


class Once(argparse.Action):
    """Refuses a second, different value, which would silently take the place of the first."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        args: argparse.Namespace,
        value: object,
        flag: str | None = None,
    ) -> None:
        given = vars(args).setdefault("given_once", {})
        if given.setdefault(self.dest, value) != value:
            parser.error(f"{flag} is given twice, and takes one value")
        setattr(args, self.dest, value)
