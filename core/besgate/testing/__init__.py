"""The conformance kit. Load it with `pytest_plugins = ["besgate.testing"]`.

Subclass `BackendSuite`, and give it one fixture, `scheduler`. The suite then drives your backend
through a real service, and a conformance report follows the results. `StateModelSuite`,
`JsdlFilterSuite`, `JobTermSuite` and `StagingSuite` check a state model, a JSDL filter, a filter
term and a staging protocol.

The suites' cases, and the fixtures that they make for themselves, may change in any release.
"""

import pytest

pytest.register_assert_rewrite(
    "besgate.testing.backend_suite",
    "besgate.testing.control_cases",
    "besgate.testing.filter_suite",
    "besgate.testing.likeness_cases",
    "besgate.testing.plugin_cases",
    "besgate.testing.reservation_cases",
    "besgate.testing.rig",
    "besgate.testing.workflow_cases",
    "besgate.testing.service",
    "besgate.testing.staging_suite",
    "besgate.testing.state_model_suite",
    "besgate.testing.term_suite",
)

from besgate.testing.aids import eventually  # noqa: E402
from besgate.testing.backend_suite import BackendSuite  # noqa: E402
from besgate.testing.filter_suite import JsdlFilterSuite  # noqa: E402
from besgate.testing.readings import undeclared_reads  # noqa: E402
from besgate.testing.report import (  # noqa: E402, F401
    pytest_runtest_makereport,
    pytest_terminal_summary,
)
from besgate.testing.scheduler import CommandScheduler, Scheduler  # noqa: E402
from besgate.testing.staging_suite import FileServer, StagingSuite  # noqa: E402
from besgate.testing.state_model_suite import StateModelSuite  # noqa: E402
from besgate.testing.term_suite import JobTermSuite  # noqa: E402

__all__ = [
    "BackendSuite",
    "CommandScheduler",
    "FileServer",
    "JobTermSuite",
    "JsdlFilterSuite",
    "Scheduler",
    "StagingSuite",
    "StateModelSuite",
    "eventually",
    "undeclared_reads",
]
