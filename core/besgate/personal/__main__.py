"""The process that `finder` starts. It prints why it cannot serve, for `finder` to pass on."""

import gc
import sys

from besgate.model import BesgateError
from besgate.personal.config import personal_config
from besgate.state.lease import StateInUse


def main() -> int:
    try:
        config = personal_config()
        from besgate.admin.serve import serve as run_service

        run_service(config, personal=True)
    except StateInUse:
        pass  # two were started at once, and the other serves both
    except (BesgateError, OSError) as error:
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    gc.set_threshold(50_000)
    sys.exit(main())
