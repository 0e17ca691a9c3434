"""The package's exceptions and logger."""

import difflib
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

logger = logging.getLogger("leanseg")


class InputError(ValueError):
    """A file or setting cannot be used. The message names it, the cause and, where there is one, the remedy."""

    def __init__(self, *errors: str) -> None:
        self.errors = list(dict.fromkeys(errors))
        summary = f"{len(self.errors)} errors:\n" + "\n".join(f"  - {error}" for error in self.errors)
        super().__init__(summary if len(self.errors) > 1 else self.errors[0])


class TrainingInterrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped a training run. It has saved a checkpoint, and ``resume=True`` continues it."""


def raise_validation_errors(errors: Sequence[str]) -> None:
    """Raise one ``InputError`` that lists all ``errors``, unless there are none."""
    if errors:
        raise InputError(*errors)


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for an unknown ``name``, which suggests the most similar of the ``known`` names."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    advice = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
    return InputError(f"Unknown {kind} '{name}'. {advice}")


@contextmanager
def exit_on_error() -> Iterator[None]:
    """For the command-line adapters: exit with a one-line message on a user error, or with 130 if interrupted."""
    try:
        yield
    except InputError as error:
        raise SystemExit(f"leanseg: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        raise SystemExit(f"leanseg: {cause}") from None
