"""Logs the source file of each function that a process calls while the file `$CALL_LOG` exists.

Python imports this module at start when its folder is on `PYTHONPATH`. The main thread is traced only after a
SIGUSR1, because tracing its imports would take many seconds.
"""

import os
import signal
import sys
import threading

LOG = os.environ["CALL_LOG"]
logged = set()


def log_call(frame, event, argument):
    path = frame.f_code.co_filename
    if event == "call" and path not in logged and "tailrace" in path and os.path.exists(LOG):
        logged.add(path)
        with open(LOG, "a") as log:
            print(path, file=log)


threading.setprofile(log_call)
signal.signal(signal.SIGUSR1, lambda *_: sys.setprofile(log_call))
