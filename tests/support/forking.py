"""Runs a function in a forked child, where it may crash, hang or change the process."""

import faulthandler
import os
import signal
import traceback
import warnings

PATIENCE = 60  # seconds, after which a child counts as hung


def start_child(function):
    """The child exits with 0 if `function` returns, 1 if it raises, and -SIGALRM if it hangs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork among threads
        child = os.fork()
    if child:
        return child
    try:
        faulthandler.disable()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, 2, chain=True)  # which shows where it hangs
        signal.alarm(PATIENCE)
        function()
        os._exit(0)
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(1)


def exit_status(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def in_child(function):
    return exit_status(start_child(function))
