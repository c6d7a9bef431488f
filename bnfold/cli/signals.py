"""Turns any termination signal into one KeyboardInterrupt, whatever the program is doing when it arrives."""

import signal
import sys
from types import FrameType

_AGAIN_SECONDS = 0.1


class _State:
    is_received = False
    # Set once the command has its result and only has to print it.
    is_ending = False


def install() -> None:
    """Installs the signal handlers. After a signal, Python's "Exception ignored in ..." messages are hidden."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)
        # A signal that the caller ignores, as nohup does, stays ignored.
        if number is not None and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    report = sys.unraisablehook
    sys.unraisablehook = lambda details: None if _State.is_received else report(details)


def is_received() -> bool:
    """Whether a signal has arrived.

    Catching KeyboardInterrupt is not enough, since an interrupted import may raise a different exception.
    """
    return _State.is_received


def start_interrupting() -> None:
    _State.is_ending = False


def stop_interrupting() -> None:
    """From now on, a signal is recorded but raises nothing, so that the result can be printed whole."""
    _State.is_ending = True


def has_stopped_interrupting() -> bool:
    return _State.is_ending


def ignore() -> None:
    """Ignores the signals from now on. Otherwise the interpreter's shutdown would restore the default handlers."""
    for number in signal.valid_signals():
        if signal.getsignal(number) is _interrupt:
            signal.signal(number, signal.SIG_IGN)


def _interrupt(_: int, __: FrameType | None) -> None:
    _State.is_received = True
    if _State.is_ending:
        return
    # Python drops an exception in a finalizer, and some libraries catch every exception. So a timer raises the
    # interrupt again, until the program has handled it.
    if sys.platform != "win32":
        signal.signal(signal.SIGALRM, _interrupt)
        signal.setitimer(signal.ITIMER_REAL, _AGAIN_SECONDS)
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    # A second interrupt must not break off the clean-up after the first.
    if error is None:
        raise KeyboardInterrupt
