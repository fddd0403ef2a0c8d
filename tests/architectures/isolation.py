"""Calls a function in a forked process, which shares this one's imports and has limits on its time and memory."""

import json
import os
import resource
import signal
import sys
import traceback

SECONDS, BYTES = 60, 3 << 30


def reports_of(generate, *args, seconds=SECONDS):
    """Merges the dicts that `generate(*args)` yields. If the process is stopped, the last one so far stands."""
    reading, writing = os.pipe()
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
            resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.alarm(20 * seconds)
            for report in generate(*args):
                os.write(writing, json.dumps(report).encode() + b"\n")
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)
    with open(reading) as lines:
        merged = {key: value for line in lines for key, value in json.loads(line).items()}
    _, status, usage = os.wait4(child, 0)
    return merged | {"exit": os.waitstatus_to_exitcode(status), "seconds": round(usage.ru_utime + usage.ru_stime, 2)}
