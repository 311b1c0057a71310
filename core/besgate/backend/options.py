"""Help for JSDL filters: from a job's fields to options.

Options are a mapping of names to text, in which a flag's value is empty. A dot in a name marks
one member of a list: `l.mem` is `-l mem=VALUE`.
"""

import re
from collections.abc import Collection, Mapping

from attrs import field, frozen

from besgate.model import Resources, UnsupportedFeature


def as_options(values: Mapping[str, object]) -> dict[str, str]:
    """The values as options. True becomes a flag; None, False, 0 and "" are left out."""
    return {name: "" if value is True else str(value) for name, value in values.items() if value}


def changed_options(
    old: Mapping[str, str], new: Mapping[str, str], alterable: Collection[str]
) -> dict[str, str] | None:
    """For `Backend.alter`: the options that are new or have a new value, in order of name.

    None if one of them is not `alterable`, or if an option has been dropped.
    """
    changed = sorted({name for name, _ in old.items() ^ new.items()})
    if all(name in alterable and name in new for name in changed):
        return {name: new[name] for name in changed}
    return None


def check_forms(wanted: Resources, **patterns: str) -> None:
    """Refuse a job unless each of these fields is unset or matches its regular expression.

    Use it for text that a scheduler could read as more than one value, such as a queue with `@`.
    """
    for name, pattern in patterns.items():
        if (text := getattr(wanted, name)) and not re.fullmatch(pattern, text):
            raise UnsupportedFeature(f"{text!r} does not have the form {pattern}", [name])


def check_licences(wanted: Resources, known: Collection[str]) -> None:
    """Refuse a job that asks for a licence that is not one of the site's."""
    if unknown := sorted(name for name in wanted.licences if name not in known):
        message = f"there is no licence {unknown[0]!r}; the site has {', '.join(known) or 'none'}"
        raise UnsupportedFeature(message, ["licences"])


@frozen(kw_only=True)
class NativeOptions:
    """Which of a scheduler's own options a job may pass, in `Job.native`.

    Refuse or leave out those that have a field, hide a job from the service, block the submit
    command or run code outside the job script. Names and values are matched by regular expressions.
    """

    flags: str = "(?!)"
    """The names of those that take no value."""
    valued: str = "(?!)"
    """The names of those that need one."""
    modifiers: Mapping[str, str] = field(factory=dict)
    """Names, and the values that they take, of those that are not passed on as they are, because
    the filter works them into options of its own."""
    others: str = "(?!)"
    """The names of those that the scheduler is left to judge, with a value or without."""
    refused: Mapping[str, str] = field(factory=dict)
    """Names that never pass, whatever else matches them, and why: `{"I": "is interactive"}`."""
    lists: str = "(?!)"
    """The names of the members, such as `W.depend`, whose one value can have commas."""
    harmless: str = "(?!)"
    """The names of those that are for `Translation.harmless`."""

    def harmless_in(self, native: Mapping[str, str]) -> frozenset[str]:
        """The names of those of a job's options that are `harmless`."""
        return frozenset(name for name in native if re.fullmatch(self.harmless, name))

    def modifiers_in(self, native: Mapping[str, str]) -> dict[str, str]:
        """Those of a job's options that are `modifiers`. A wrong value refuses the job."""
        found = {}
        for names, form in self.modifiers.items():
            for name in (name for name in native if re.fullmatch(names, name)):
                if not re.fullmatch(form, native[name]):
                    raise UnsupportedFeature(f"{name!r} must have the form {form}", ["native"])
                found[name] = native[name]
        return found

    def merged(self, options: Mapping[str, str], native: Mapping[str, str]) -> dict[str, str]:
        """The filter's options, then the job's but for the `modifiers`. One that is not allowed,
        or that the filter has set, refuses the job."""
        modifiers = self.modifiers_in(native)
        passed = {name: value for name, value in native.items() if name not in modifiers}
        for name, value in passed.items():
            if name in options:
                problem: str | None = "is already set by one of the job's fields"
            else:
                problem = self._problem(name, value)
            if problem:
                raise UnsupportedFeature(f"{name!r} {problem}", ["native"])
        return {**options, **passed}

    def _problem(self, name: str, value: str) -> str | None:
        if not (name + value).isprintable():
            return "must be on one line"
        for names, reason in self.refused.items():
            if re.fullmatch(names, name):
                return reason
        several = r"\s|,[^,]*=" if re.fullmatch(self.lists, name) else r"[,\s]"
        if "." in name and re.search(several, value):
            return "must be one value"
        if re.fullmatch(self.flags, name):
            return "takes no value" if value else None
        if not re.fullmatch(self.valued, name):
            if re.fullmatch(self.others, name):  # if it is a flag, its value would be an option
                return "cannot have a value that begins with -" if value[:1] == "-" else None
            return "is not an option that besgate can pass on"
        if not value:
            return "needs a value"  # or it would take the next option for one
        return None


def round_up(amount: int, unit: int) -> int:
    """The number of units that hold the amount, so that a job never gets less than it asked for."""
    return -(-amount // unit)


@frozen(kw_only=True)
class Layout:
    """A job's size as equal tasks on equal nodes, however its `Resources` count it."""

    tasks: int
    cpus_per_task: int
    nodes: int | None
    """None leaves the scheduler free to place the tasks on any number of nodes."""
    memory: int | None
    """Bytes for the whole job. Divide it with `round_up`."""
    disk: int | None
    """Bytes of temporary disk space for the whole job."""

    @property
    def cpus(self) -> int:
        return self.tasks * self.cpus_per_task

    @classmethod
    def of(cls, wanted: Resources) -> "Layout":
        """Work it out. Raises `UnsupportedFeature` unless the CPUs divide evenly over tasks and
        nodes."""
        cpus, nodes = wanted.total_cpus, wanted.nodes
        if wanted.cpus_per_node:
            nodes = nodes or round_up(cpus, wanted.cpus_per_node)
            cpus = max(cpus, nodes * wanted.cpus_per_node)
        tasks = wanted.tasks or cpus // (wanted.cpus_per_task or 1)
        if cpus % tasks or tasks % (nodes or 1):
            counts = {"nodes", "tasks", "cpus", "cpus_per_node", "cpus_per_task"}
            raise UnsupportedFeature(
                f"{cpus} CPUs do not divide evenly into {tasks} tasks on {nodes or 1} nodes",
                sorted(counts & wanted.requested()),
            )
        # An amount for each node means something only once the number of nodes is fixed.
        if tasks == 1 or wanted.memory_per_node or wanted.disk_per_node or wanted.gpus_per_node:
            nodes = nodes or 1
        memory = max(
            wanted.memory or 0,
            (wanted.memory_per_node or 0) * (nodes or 1),
            (wanted.memory_per_cpu or 0) * cpus,
        )
        disk = max(wanted.disk or 0, (wanted.disk_per_node or 0) * (nodes or 1))
        return cls(
            tasks=tasks,
            cpus_per_task=cpus // tasks,
            nodes=nodes,
            memory=memory or None,
            disk=disk or None,
        )
