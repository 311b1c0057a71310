"""`besgate nodes`, `queues`, `templates` and `accepting`."""

from typing import Any

import click

from besgate.cli.filter_flags import pairs, where_option
from besgate.cli.output import format_size, json_option, print_fields, print_json, print_table, warn
from besgate.cli.parameters import user_option
from besgate.client import Client
from besgate.model import Allowance, Queue, ServiceInfo
from besgate.model.codec import format_duration


def print_service(client: Client, info: ServiceInfo, as_json: bool) -> None:
    if as_json:
        print_json(info)
        return
    backends = {
        f"backend {backend.name}": f"{backend.driver}, {backend.problem or 'healthy'}"
        for backend in info.backends
    }
    service = {"service": info.name, "url": client.url, "version": info.version}
    accepting = f"no: {info.state_problem}" if info.state_problem else info.accepting
    print_fields({**service, "accepting jobs": accepting, **backends})


@click.command("nodes")
@click.option("--compact", is_flag=True, help="Show nodes that are alike as one.")
@click.option("--status", is_flag=True, help="Show each online node's load and jobs.")
@where_option
@json_option
def nodes_command(compact: bool, status: bool, where: tuple[str, ...], as_json: bool) -> None:
    """List the compute nodes."""
    terms = pairs((*where, "compact_resources") if compact else where)
    if status and terms:
        raise click.UsageError("--status goes with neither --compact nor --where")
    if status:
        _print_status(Client().report("node_status"), as_json)
        return
    nodes = Client().nodes(terms)
    if as_json:
        print_json(nodes)
        return
    print_table(
        ("NODE", "BACKEND", "STATE", "CPUS", "MEMORY", "GPUS", "QUEUES"),
        (
            (
                node.name,
                node.backend,
                node.state or ("online" if node.online else "offline"),
                node.cpus,
                node.memory and format_size(node.memory),
                node.gpus,
                ",".join(node.queues),
            )
            for node in nodes
        ),
    )


def _print_status(nodes: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(nodes)
        return
    print_table(
        ("NODE", "CPUS USED", "CPUS FREE", "LOAD %", "MEMORY USED", "MEMORY FREE", "JOBS"),
        (
            (
                *(node[name] for name in ("name", "cpus_used", "cpus_free", "load")),
                *(
                    node[name] and format_size(node[name])
                    for name in ("memory_used", "memory_free")
                ),
                ",".join(map(str, node["jobs"])),
            )
            for node in nodes
        ),
    )


@click.command("templates")
@json_option
def templates_command(as_json: bool) -> None:
    """List the site's applications, for `besgate run --app`."""
    templates = Client().templates()
    if as_json:
        print_json(templates)
        return
    rows = ((t.name, t.version, t.default, t.description) for t in templates)
    print_table(("NAME", "VERSION", "DEFAULT", "DESCRIPTION"), rows)


@click.command("queues")
@click.option(
    "-a", "--all", "everything", is_flag=True, help="Also list those that are closed to you."
)
@user_option
@json_option
def queues_command(everything: bool, user: str | None, as_json: bool) -> None:
    """List the queues that you may use.

    Each row is one way to use a queue: a project, a QOS and their limits. * marks a default.
    """
    queues = Client().queues(all=everything, user=user)
    if as_json:
        print_json(queues)
        return
    rows = [
        _queue_row(queue, allowance)
        for queue in queues
        for allowance in queue.allowances or [Allowance(max_wall_time=queue.max_wall_time)]
    ]
    if not rows:
        warn("there are no queues" + ("" if everything else " that you may use"))
        return
    dull = {"ALLOWED"} if all(queue.allowed for queue in queues) else set()
    dull |= {name for name in rows[0] if all(row[name] is None for row in rows)}
    headings = [name for name in rows[0] if name not in dull]
    print_table(headings, ([row[name] for name in headings] for row in rows))


def _queue_row(queue: Queue, allowance: Allowance) -> dict[str, object]:
    limits = {
        "time": allowance.max_wall_time and format_duration(allowance.max_wall_time),
        "nodes": allowance.max_nodes,
        "cpus": allowance.max_cpus,
        "gpus": allowance.max_gpus,
        "memory": allowance.max_memory and format_size(allowance.max_memory),
        "running": allowance.max_running,
        "submitted": allowance.max_submitted,
        **allowance.other_limits,
    }
    in_words = ", ".join(f"{name} {value}" for name, value in limits.items() if value is not None)
    return {
        "QUEUE": _marked(queue.name, queue.default),
        "BACKEND": queue.backend,
        "OPEN": queue.open,
        "NODES": queue.nodes,
        "ALLOWED": "unknown" if queue.allowed is None else queue.allowed,
        "PROJECT": _marked(allowance.project, allowance.default_project),
        "QOS": _marked(allowance.qos, allowance.default_qos),
        "LIMITS": in_words or None,
    }


def _marked(name: str | None, default: bool) -> str | None:
    return f"{name}*" if name and default else name


@click.command("accepting")
@click.argument("switch", type=click.Choice(["on", "off"]))
@json_option
def accepting_command(switch: str, as_json: bool) -> None:
    """Start or stop accepting new jobs. This is for administrators."""
    client = Client()
    print_service(client, client.set_accepting(switch == "on"), as_json)
