"""Files as people save them give what the clean file gives, or a message with the fix."""

import pytest

from besgate import Job
from besgate.backend import Rejected
from besgate.client import settings
from besgate.config import load_config
from besgate.jobdir import inputs
from besgate.jsdl import read_description
from besgate.model import ConfigError, InvalidRequest, Substitution
from support import dialects
from support.soap import jsdl

WORD = "café"
JSDL = jsdl(f"<!-- why -->\n<posix:Argument>{WORD}</posix:Argument>", executable="\n echo\n")
JSON = f'{{\n  "executable": "echo",\n  "arguments": ["{WORD}"]\n}}\n'
SCRIPT = f"#!/bin/sh\n# why\necho {WORD}\n"


def declared(encoding):
    return f'<?xml version="1.0" encoding="{encoding}"?>\n{JSDL}'


def job_in(content):
    return read_description(content).job


def argument(content, _):
    job = job_in(content)
    assert job.executable == "echo"
    return job.arguments[0]


def script_word(content, _):
    script = dialects.read(job_in(content), "local").job.script
    assert script.startswith("#!/bin/sh")
    return script.rstrip(" \t\n").rpartition(" ")[2]


def state_name(content, path):
    path.write_bytes(content)
    return load_config(path).state.name


def user_name(content, path):
    path.write_bytes(content)
    return settings.read(path).user


# Each with a function that finds the word in it.
KINDS = {
    "JSDL": (JSDL, argument),
    "JSON": (JSON, argument),
    "script": (SCRIPT, script_word),
    "service": (f'# why\nstate = "{WORD}"  # and how\n[server]\nport = 1\n', state_name),
    "client": (f'[services.a]\nurl = "http://127.0.0.1"\nuser = "{WORD}"\n', user_name),
}
SAVED = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 1).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "padded": lambda text: ("\n \n" + text.replace("\n", " \t\n") + "\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "PowerShell": lambda text: f"\n{text}".replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_read_as_the_clean_file_is(kind, how, tmp_path):
    text, find = KINDS[kind]
    assert find(SAVED[how](text), tmp_path / "file") == WORD


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "script"])
def test_latin_1_is_refused_by_its_line(kind, tmp_path):
    text, find = KINDS[kind]
    line = text.partition(WORD)[0].count("\n") + 1
    with pytest.raises(
        (InvalidRequest, ConfigError), match=f"line {line}\\b.*save the file as UTF-8"
    ):
        find(text.encode("latin-1"), tmp_path / "file")


@pytest.mark.parametrize(
    ("named", "saved_as"),
    [
        ("ISO-8859-1", "latin-1"),
        ("windows-1252", "cp1252"),
        ("UTF-16", "utf-16"),
        ("UTF-8", "utf-16"),
    ],
)
def test_jsdl_that_declares_its_encoding(named, saved_as):
    assert job_in(declared(named).encode(saved_as)).arguments == (WORD,)


@pytest.mark.parametrize("named", ["ISO-8859-1", "UTF-16"])
def test_jsdl_within_json_is_text_whatever_it_declares(service, named):
    reply = service.http("POST", "/api/v1/bulk/jobs", json={"jobs": [declared(named)]})
    (result,) = reply.json()["results"]
    assert service.client.description(result["id"]).arguments == (WORD,)


@pytest.mark.parametrize(
    ("kind", "old", "new", "said"),
    [
        ("JSON", "]\n", "],\n", "line [34] .*remove the comma"),
        ("JSON", '"]', '", ]', "line 3 .*remove the comma"),
        ("JSON", "{", "// why\n{", "line 1 .*remove the comment"),
        ("JSON", "{", "# why\n{", "line 1 .*remove the comment"),
        ("JSON", '"echo",', '"echo", /* why */', "line 2 .*remove the comment"),
        ("JSON", '"echo"', "'echo'", "line 2 .*straight double quotes"),
        ("JSON", "  ", "\xa0 ", "line 2 .*no-break space"),
        ("JSON", "echo", r"C:\Users", "line 2 .*each backslash twice"),
        ("service", '"café"', "\u201ccafé\u201d", "line 2,.*straight double quotes"),
        ("service", "port = 1", "a = { b = 1, }", "line 4,.*remove the comma"),
        ("service", "# why", "; why", "line 1,.*remove the comment"),
        ("client", "café", r"C:\Users\ann", "line 3,.*each backslash twice"),
        (
            "JSDL",
            "<jsdl:JobDef",
            declared("utf-16").partition("\n")[0] + "<jsdl:JobDef",
            "declare UTF-8",
        ),
        ("JSDL", WORD, "a && b", "line 7,.*write & as &amp;"),
        ("JSDL", WORD, "a < b", "line 7,.*write < in text as &lt;"),
        ("JSDL", "\n  ", "\n\xa0 ", "line 1 holds a no-break space"),
    ],
)
def test_a_slip_is_named_with_its_fix(kind, old, new, said, tmp_path):
    text, find = KINDS[kind]
    with pytest.raises((InvalidRequest, ConfigError), match=said):
        find(text.replace(old, new).encode(), tmp_path / "file")


def test_a_byte_order_mark_within_a_script_does_not_hide_what_follows():
    reading = dialects.read(job_in(SCRIPT.replace("# why", "\ufeff# why").encode()), "local")
    assert reading.job.script == SCRIPT
    assert reading.notices == ("invisible characters before the script's # lines were removed",)


def test_a_script_can_begin_with_a_group_of_commands():
    assert job_in(b'# why\n{ "$@"; } >log\n').script


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1", "utf-16"])
def test_a_sweeps_input_is_changed_or_refused_but_never_left_as_it_is(tmp_path, encoding):
    (tmp_path / "work").mkdir()
    (file := tmp_path / "work/in").write_bytes("T=KELVIN °\r\n".encode(encoding))
    job = Job("true", await_uploads=True, substitutions=[Substitution("in", {"KELVIN": "280"})])
    if encoding == "utf-16":
        with pytest.raises(Rejected, match="in is not UTF-8 text"):
            inputs.substitute(tmp_path, job)
    else:
        inputs.substitute(tmp_path, job)
        assert file.read_bytes() == "T=280 °\r\n".encode(encoding)
