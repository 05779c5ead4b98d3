"""What Shoal raises. A message says what was asked, what is wrong and what to do."""

import re


class Error(Exception):
    """The base of all of them."""


class InvalidArgument(Error, ValueError):
    """The caller's arguments, options or files cannot be used as they are."""


class DataLoss(InvalidArgument):
    """A file is truncated or damaged."""


class IoError(Error, OSError):
    """The system refused a read or a write, as on a full disk."""


class OutOfMemory(Error, MemoryError):
    """A device is full, or has reached its limit."""


class DeadlineExceeded(Error, TimeoutError):
    """A wait took longer than its time-out."""


class Cancelled(Error):
    """A wait was ended by someone else, as by closing a queue."""


class Diverged(Error, FloatingPointError):
    """Training produced a loss or a gradient that is not finite."""


class OutOfRange(Error, EOFError):
    """The input has ended: a queue is closed, and has fewer elements than were asked for."""


class WorkerLost(Error, ConnectionError):
    """A process of the job died, froze, left or failed. A Trainer recovers from this by itself."""


class TaskLost(Error, ConnectionError):
    """A server cannot be reached, or has lost what it held."""


_SPELLINGS = {
    "kBroadcast": "None",
    "DType::i64": "int64",
    "`.devices = devices()`": "`devices=local_devices()`",
    "random::": "random.",
    "flow::": "flow.",
}
_CPP_NAMES = re.compile("|".join(map(re.escape, _SPELLINGS)))


def from_engine(name: str, message: bytes) -> Error:
    """The exception for one of the engine's, with the names in its remedy spelled as in Python."""
    kind: type[Error] = globals()[name]
    return kind(_CPP_NAMES.sub(lambda match: _SPELLINGS[match[0]], message.decode(errors="backslashreplace")))
