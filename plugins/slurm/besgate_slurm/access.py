"""What Slurm lets one user do in each partition, from its listings. Pure functions.

The order of the limits is that of Slurm's "Resource Limits": the partition's QOS, the job's, then
the association. The first that sets one decides, and the partition bounds time and nodes.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from attrs import frozen

from besgate.backend import read_count, read_seconds, read_size
from besgate.model import Allowance
from besgate_slurm.replies import records

Row = Mapping[str, str]

_PER_JOB = ("MaxWall", "MaxTRES", "MaxTRESPerNode")
_SHARED = ("GrpTRES", "GrpTRESMins", "GrpJobs", "GrpSubmit")
_PER_ACCOUNT = ("MaxTRESPA", "MaxJobsPA", "MaxSubmitPA")
# What each of `sacctmgr show` is asked for. An association comes with what it inherits.
LISTINGS = {
    "user": ("User", "DefaultAccount"),
    "assoc": (
        *("User", "Account", "ParentName", "Partition", "QOS", "DefaultQOS"),
        *(*_PER_JOB, "MaxJobs", "MaxSubmit", *_SHARED),
    ),
    "qos": (
        *("Name", "Flags", *_PER_JOB, "MinTRES", "MaxTRESPU", "MaxJobsPU", "MaxSubmitPU"),
        *(*_PER_ACCOUNT, *_SHARED),
    ),
}
_OF_PARTITIONS = (
    *("MinNodes", "MaxCPUsPerNode", "MaxCPUsPerSocket"),
    *("MaxMemPerNode", "MaxMemPerCPU", "ReqResv"),
)
_NO_LIMIT = ("", "0", "NO", "UNLIMITED")
_ACCOUNTS_NEST_SINCE = (23, 2)


def setting(config: str, name: str) -> str:
    """From `scontrol show config`."""
    found = re.search(rf"(?m)^{name} *= *(\S*)", config)
    return found[1] if found else ""


def allowances(
    rules: Mapping[str, str], user: str, groups: Sequence[str]
) -> dict[str, list[Allowance]]:
    view, known = _View(rules, user), dict[str, list[Allowance]]()
    for partition in records(rules["partitions"], "PartitionName"):
        if not view.may_enter(partition, groups):
            known[partition["PartitionName"]] = []
        elif view.can_tell(partition):
            known[partition["PartitionName"]] = list(view.allowances(partition))
    return known


def _rows(rules: Mapping[str, str], listing: str, first: str | None = None) -> list[Row]:
    """Those with this first cell. A site has many thousands, and only a few are split."""
    columns, start = LISTINGS[listing], "" if first is None else re.escape(f"{first}|")
    lines = re.findall(rf"\n({start}.*)", "\n" + rules.get(listing, ""))
    rows = (line.split("|") for line in lines)
    return [dict(zip(columns, row, strict=True)) for row in rows if len(row) == len(columns)]


def _names(text: str | None) -> list[str]:
    return [name for name in (text or "").split(",") if name not in ("", "ALL")]


def _admits(partition: Row, kind: str, names: Iterable[str]) -> bool:
    """An Allow list makes the Deny list void."""
    if allowed := _names(partition.get(f"Allow{kind}")):
        return not set(allowed).isdisjoint(names)
    return set(_names(partition.get(f"Deny{kind}"))).isdisjoint(names)


class _View:
    """The rules, as they concern one user."""

    def __init__(self, rules: Mapping[str, str], user: str) -> None:
        self._user, self._config = user, rules["config"]
        self._enforced = _names(setting(self._config, "AccountingStorageEnforce"))
        self._own = _rows(rules, "assoc", user) or _rows(rules, "assoc", user.lower())
        self._accounts = {row["Account"]: row for row in _rows(rules, "assoc", "")}
        self._qos = {row["Name"]: row for row in _rows(rules, "qos")}
        users = _rows(rules, "user", user) or _rows(rules, "user", user.lower())
        self._default_account = next((row["DefaultAccount"] for row in users), None)
        # Every cluster has root's association, unless PrivateData keeps all but ours from us.
        self._is_partial = "assoc" in rules and not _rows(rules, "assoc", "root")
        version = re.findall(r"\d+", setting(self._config, "SLURM_VERSION"))
        self._accounts_nest = tuple(map(int, version)) >= _ACCOUNTS_NEST_SINCE

    def can_tell(self, partition: Row) -> bool:
        by_account = _names(partition.get("AllowAccounts")) or "DenyAccounts" in partition
        needs_parents = self._accounts_nest and by_account
        return not self._is_partial or bool(self._own and not needs_parents)

    def may_enter(self, partition: Row, groups: Sequence[str]) -> bool:
        if self._user == "root":
            return partition.get("DisableRootJobs") != "YES"
        runs_slurm = setting(self._config, "SlurmUser").startswith(f"{self._user}(")
        return partition.get("RootOnly") != "YES" and (
            runs_slurm or _admits(partition, "Groups", groups)
        )

    def allowances(self, partition: Row) -> Iterator[Allowance]:
        for association in self._associations(partition):
            if not self._admits_account(partition, account := association.get("Account", "")):
                continue
            default = self._default_qos(association)
            for name in self._qos_names(association):
                if not name or _admits(partition, "Qos", [name]):
                    yield self._limits(partition, association, self._qos.get(name, {})).allowance(
                        project=account or None,
                        default_project=account == self._default_account,
                        qos=name or None,
                        default_qos=name == default,
                    )

    def _associations(self, partition: Row) -> Sequence[Row]:
        """One for this very partition replaces the account's general one."""
        places = ("", partition["PartitionName"])
        own = {r["Account"]: r for place in places for r in self._own if r["Partition"] == place}
        if own or "associations" in self._enforced:
            return list(own.values())
        return [{"Account": name} for name in _names(partition.get("AllowAccounts"))] or [{}]

    def _admits_account(self, partition: Row, account: str) -> bool:
        if not self._accounts_nest:
            return _admits(partition, "Accounts", [account])
        lineage = (row["Account"] for row in self._lineage(account))
        return "associations" not in self._enforced or _admits(partition, "Accounts", lineage)

    def _lineage(self, account: str) -> Iterator[Row]:
        while row := self._accounts.get(account):
            yield row
            account = row["ParentName"]

    def _qos_names(self, association: Row) -> list[str]:
        if "qos" in self._enforced:
            return _names(association.get("QOS"))
        return list(self._qos) or [""]

    def _default_qos(self, association: Row) -> str:
        names = _names(association.get("QOS"))
        return association.get("DefaultQOS") or (names[0] if len(names) == 1 else "normal")

    def _limits(self, partition: Row, association: Row, qos: Row) -> "_Limits":
        flags = _names(qos.get("Flags"))
        if "limits" not in self._enforced:
            return _Limits(partition, flags, {}, {})
        both = [self._qos.get(partition.get("QoS", ""), {}), qos]
        first, second = reversed(both) if "OverPartQOS" in flags else both
        of_qos = _flat(second) | _flat(first)
        accounts = {
            f"{name} of {row['Account']}": value
            for row in self._lineage(association.get("Account", ""))
            for name, value in _flat(row).items()
            if name.startswith("Grp") and name not in of_qos
        }
        own = _flat(association)
        for name in ("MaxJobs", "MaxSubmit"):
            if (count := own.pop(name, None)) and f"{name}PA" not in of_qos:
                own[f"{name}PU"] = count
        return _Limits(partition, flags, own | of_qos, accounts)


def _flat(row: Row) -> dict[str, str]:
    """The limits that are set. `MaxTRES` of `cpu=8,node=2` is `MaxTRES:cpu` and `MaxTRES:node`."""
    limits, is_relative = {}, "Relative" in _names(row.get("Flags"))
    for name in filter(re.compile("Max|Min|Grp").match, row):
        for part in _names(row[name]):
            resource, _, amount = part.rpartition("=")
            if is_relative and resource:  # a share of the whole
                amount = f"{amount.removesuffix('M')}%"
            limits[f"{name}:{resource}" if resource else name] = amount
    return limits


@frozen
class _Limits:
    partition: Row
    flags: Sequence[str]
    """Of the job's QOS."""
    own: Row
    of_accounts: Row

    def allowance(
        self, project: str | None, default_project: bool, qos: str | None, default_qos: bool
    ) -> Allowance:
        shares = {name: value for name, value in self.own.items() if value.endswith("%")}
        own = {name: value for name, value in self.own.items() if name not in shares}
        time = None if "PartitionTimeLimit" in self.flags else self.partition.get("MaxTime")
        nodes = None if "PartitionMaxNodes" in self.flags else self.partition.get("MaxNodes")
        of_partition = {
            name: f"{value}M" if "Mem" in name else value
            for name in _OF_PARTITIONS
            if (value := self.partition.get(name, "")) not in _NO_LIMIT
            and (name, value) != ("MinNodes", "1")
        }
        return Allowance(
            project=project,
            default_project=default_project,
            qos=qos,
            default_qos=default_qos,
            max_wall_time=_least(read_seconds(own.pop("MaxWall", None)), read_seconds(time)),
            max_nodes=_least(_count(own.pop("MaxTRES:node", None)), _count(nodes)),
            max_cpus=_count(own.pop("MaxTRES:cpu", None)),
            max_gpus=_count(own.pop("MaxTRES:gres/gpu", None)),
            max_memory=read_size(own.pop("MaxTRES:mem", None), "m"),
            max_running=read_count(own.pop("MaxJobsPU", None)),
            max_submitted=read_count(own.pop("MaxSubmitPU", None)),
            other_limits={**of_partition, **own, **shares, **self.of_accounts},
        )


def _count(text: str | None) -> int | None:
    """Slurm may print 2048 as `2K`."""
    return read_size(text)


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
