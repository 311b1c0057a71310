"""What the kit adds to pytest's output: a failed case's jobs, and the conformance report."""

from collections import defaultdict
from collections.abc import Generator

import pytest

from besgate.testing.rig import Rig

PROPERTY = "besgate_conformance"
"""A test's user property: the suite's name and the driver. It survives pytest-xdist."""
REMARK = "besgate_remark"
"""Another: what a case that passed has shown, where its name would mislead."""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """This comes before the case's teardown, which lets its jobs go on and cancels them."""
    report = yield
    rig = getattr(item, "funcargs", {}).get("rig")
    if report.failed and report.when == "call" and isinstance(rig, Rig):
        try:
            jobs = rig.describe_jobs()
        except Exception as error:  # in a hook, it would end the whole run
            jobs = f"they cannot be read: {error!r}"
        report.sections.append(("The jobs of this case", jobs or "none was accepted"))
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    suites: dict[str, dict[str, str]] = defaultdict(dict)
    for outcome in ("passed", "skipped", "failed", "error"):  # the worse replaces the better
        for report in terminalreporter.stats.get(outcome, ()):
            properties = dict(getattr(report, "user_properties", ()))
            if suite := properties.get(PROPERTY):
                case = report.nodeid.rpartition("::test_")[2].replace("_", " ")
                why = properties.get(REMARK) if outcome == "passed" else None
                if outcome == "skipped":
                    why = report.longrepr[2].removeprefix("Skipped: ")
                suites[suite][case] = f"{outcome:8}{case}" + (f" ({why})" if why else "")
    for suite, cases in sorted(suites.items()):
        terminalreporter.section(f"besgate conformance: {suite}")
        for case in sorted(cases):
            terminalreporter.write_line(cases[case])
        faults = sum(line.startswith(("failed", "error")) for line in cases.values())
        verdict = f"does NOT conform: {faults}" if faults else "conforms: none"
        terminalreporter.write_line(f"{suite} {verdict} of the {len(cases)} cases run failed")
