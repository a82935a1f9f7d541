"""The exception for each of the library's failures."""

import errno


class DeadlineExceeded(OSError):
    """A request outlived its deadline, and has ended. Unlike after a TimeoutError, waiting again is
    of no use."""

    __module__ = "carpool"


class NotFoundInTimeError(FileNotFoundError, TimeoutError):
    """A name was waited for and did not appear."""


class NoDeviceError(OSError, ValueError):
    """The name is that of a device, but this process or the daemon cannot use one."""


def from_errno(code: int, message: str) -> Exception:
    if code == errno.ENODEV:
        return NoDeviceError(code, message)
    if code == errno.EINVAL:
        return ValueError(message)
    if code == errno.ENOMEM:
        return MemoryError(message)
    if code == errno.ETIME:
        return DeadlineExceeded(code, message)
    if code in (errno.EHOSTUNREACH, errno.ENETUNREACH):
        return ConnectionError(code, message)
    return OSError(code, message)


def after_waiting(error: FileNotFoundError, timeout: float | None) -> FileNotFoundError:
    return NotFoundInTimeError(*error.args) if timeout else error
