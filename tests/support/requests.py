"""What a submit command's words ask a scheduler for, read by its manual and not by our plugins.

Two spellings of one request read the same. Names, files, arrays and variables are left out, as
the job script sees to those.
"""

import math
import re
import shlex

PREFIXES = {"slurm": "#SBATCH", "sge": "#$", "pbspro": "#PBS", "torque": "#PBS", "lsf": "#BSUB"}


def directives(driver, header):
    """The words of all of a header's directives."""
    prefix = PREFIXES[driver]
    lines = [line[len(prefix) :] for line in header.splitlines() if line.startswith(prefix)]
    return [word for line in lines for word in shlex.split(line, comments=True)]


def request(driver, words):
    return {"slurm": _sbatch, "sge": _grid_engine, "lsf": _bsub}.get(driver, _pbs)(words)


def _options(words):
    """Each word that begins with a dash, and the words after it."""
    found = []
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            found.append([word])
        else:
            found[-1].append(word)
    return [(name, " ".join(values)) for name, *values in found]


def _without(asked, names):
    return {name: value for name, value in asked.items() if name not in names.split()}


def _seconds(clock):
    return sum(int(part) * 60**n for n, part in enumerate(reversed(clock.split(":"))))


_SBATCH = {
    "-A": "account", "-a": "array", "-C": "constraint", "-c": "cpus-per-task", "-d": "dependency",
    "-e": "error", "-J": "job-name", "-m": "distribution", "-N": "nodes", "-n": "ntasks",
    "-o": "output", "-p": "partition", "-q": "qos", "-t": "time", "-x": "exclude",
    "-M": "clusters", "--cluster": "clusters",
    "--out": "output", "--tasks": "ntasks-per-node", "--tasks-per-node": "ntasks-per-node",
}  # fmt: skip


def _sbatch(words):
    asked = {}
    for word, following in _options(words):
        name, value = word.partition("=")[::2] if word[1] == "-" else (word[:2], word[2:])
        name, value = _SBATCH.get(name, name[2:]), value or following
        if name == "mail-type" and name in asked:
            value = f"{asked[name]},{value}"
        asked[name] = value
    if "time" in asked:
        days, _, clock = asked["time"].rpartition("-")
        missing = 2 - clock.count(":") if days else ":" not in clock
        asked["time"] = math.ceil(_seconds(clock + ":0" * missing) / 60) + int(days or 0) * 1440
    for name in asked.keys() & {"mem", "mem-per-cpu", "tmp"}:
        number, unit = re.fullmatch(r"(\d+)([KMGT]?)B?", asked[name].upper()).groups()
        asked[name] = int(number) * 1024 ** ("KMGT".index(unit or "M") - 1)
    if "gpus-per-node" in asked and "gres" not in asked:
        asked["gres"] = "gpu:" + asked.pop("gpus-per-node")
    if "licenses" in asked:
        asked["licenses"] = re.sub(r":1\b", "", asked["licenses"])
    if (each := int(asked.get("ntasks-per-node", 0))) and asked.get("nodes", "1").isdecimal():
        asked.setdefault("ntasks", str(int(asked.get("nodes", 1)) * each))
        asked.setdefault("nodes", str(math.ceil(int(asked["ntasks"]) / each)))
    return _without(asked, "job-name output error open-mode array export requeue no-requeue")


def _grid_engine(words):
    asked = {"-r": "n"}
    for name, value in _options(words):
        if name == "-l":
            for resource, _, amount in (each.partition("=") for each in value.split(",")):
                asked[resource] = amount or "true"
        else:
            asked[name] = value[0] if name == "-r" else value
    if "h_rt" in asked:
        asked["h_rt"] = _seconds(asked["h_rt"])
    if size := re.fullmatch(r"([\d.]+)([mgMG])", asked.get("h_vmem", "")):
        unit = {"m": 10**6, "g": 10**9, "M": 2**20, "G": 2**30}[size[2]]
        asked["h_vmem"] = math.ceil(float(size[1]) * unit / 2**20)
    return _without(asked, "-N -o -e -j -S -cwd -wd -t -tc -V -v")


def _pbs(words):
    asked = {"-r": "n"}
    for name, value in _options(words):
        if name == "-l":
            asked |= dict(each.partition("=")[::2] for each in value.split(","))
        else:
            asked[name] = value
    if "walltime" in asked:
        asked["walltime"] = _seconds(asked["walltime"])
    return _without(asked, "-N -o -e -j -S -J -t -V -v -f")


def _bsub(words):
    asked = {}
    for name, value in _options(words):
        asked |= dict(re.findall(r"(\w+)\[(.*?)\]", value)) if name == "-R" else {name: value}
    if "-W" in asked:
        asked["-W"] = _seconds(asked["-W"])  # minutes, here
    return _without(asked, "-J -o -oo -e -eo -L -rn")
