"""What the launcher runs as the service's account: `serve`, or `doctor SECONDS ACCOUNT`."""

import gc
import os
import sys

from besgate.cli.output import warn
from besgate.config import Config
from besgate.model import BesgateError
from besgate.process import channel


def main(command: str, *arguments: str) -> int:
    config = channel.read_settings(sys.stdin.buffer.readline(), Config)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if command == "doctor":
        from besgate.admin import doctor

        return doctor.report(config, float(arguments[0]), arguments[1])
    from besgate.admin.serve import serve as run_service

    run_service(config)
    return 0


if __name__ == "__main__":
    gc.set_threshold(50_000)
    try:
        sys.exit(main(*sys.argv[1:]))
    except (BesgateError, OSError) as error:
        warn(str(error))
        sys.exit(1)
