"""Stand-ins for the GPU check's checks, in a module that is quick to import."""

import os
import subprocess


def passes(given):
    return {"given": given}


def raises(given):
    yield {"early": 1}
    yield {"late": given / 0}


def crashes(given):
    yield {"early": 1}
    os._exit(given)


def hangs(given, report):
    started = subprocess.Popen(["sleep", "600"], start_new_session=True)
    yield {"started": started.pid, "report_exists": os.path.exists(report)}
    started.wait()
