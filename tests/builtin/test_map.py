"""From an identity to accounts: the grid-mapfile as sites have it, and rules."""

import pytest

from besgate.config import Config
from besgate.hookspecs import Identity
from besgate.model import ConfigError

MAPFILE = r"""# Written by edg-mkgridmap
"/DC=org/O=Lab/CN=Ann Lee" ann
  "/O=Lab/CN=Ben/Email=ben@lab.org"	ben,shared , other  # since May

"/O=Lab/CN=Jörg" joerg
"/O=Lab/CN=Ren\xC3\xA9e \"Ree\" #2" renee
/O=Lab/USERID=7/CN=host/node1 node
"/O=Lab/CN=Ben/Email=ben@lab.org" more
"campus:1234" cy
"/O=Lab/CN=Pooled" .atlas
/O=Lab/CN=No Quotes/OU=x nq
"/O=Lab/CN=Nobody"
"""
ACCOUNTS = {
    "x509:/DC=org/O=Lab/CN=Ann Lee": ["ann"],
    "x509:/DC=org/O=LAB/CN=ann lee": ["ann"],
    "x509:/DC=org/O=Lab/CN=Ann": [],
    "x509:/O=Lab/CN=Ben/emailAddress=ben@lab.org": ["ben", "shared", "other", "more"],
    "x509:/O=Lab/CN=Jörg": ["joerg"],
    'x509:/O=Lab/CN=Renée "Ree" #2': ["renee"],
    "x509:/O=Lab/UID=7/CN=host/node1": ["node"],
    "campus:1234": ["cy"],
    "campus:/DC=org/O=Lab/CN=Ann Lee": [],
    "x509:/O=Lab/CN=Pooled": [],
    "x509:/O=Lab/CN=No": [],
}


def open_map(**table):
    hooks = Config(plugins={"map": table}).open_hooks()
    hooks.load(lambda _: None)
    return lambda name, /, **claims: hooks.map(Identity(name, claims=claims))


def accounts(grants):
    return [account for grant in grants for account in grant.accounts]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_grid_mapfile(tmp_path, caplog, encoding, line_end):
    (tmp_path / "map").write_bytes(MAPFILE.replace("\n", line_end).encode(encoding))
    grants = open_map(grid_mapfile=str(tmp_path / "map"))
    assert {name: accounts(grants(name)) for name in ACCOUNTS} == ACCOUNTS
    assert [message.split(", ")[1] for message in caplog.messages] == [
        f"line {n}" for n in (10, 11, 12)
    ]


def test_a_subject_in_another_encoding_is_not_guessed_at(tmp_path, caplog):
    (tmp_path / "map").write_text("# für alle\n/CN=Jörg joerg\n/CN=b ben # Müller\n", "latin-1")
    grants = open_map(grid_mapfile=str(tmp_path / "map"))
    assert [accounts(grants(f"x509:/CN={name}")) for name in ("Jörg", "b")] == [[], ["ben"]]
    (warning,) = caplog.messages
    assert "line 2, is left out: its subject is not UTF-8 text; save the file as" in warning


def test_a_changed_mapfile_counts_at_once_and_a_missing_one_maps_nobody(tmp_path):
    (path := tmp_path / "map").write_text("/CN=a ann\n")
    grants = open_map(grid_mapfile=str(path))
    path.write_text('"broken\n/CN=b ben\n')
    assert [accounts(grants(f"x509:/CN={name}")) for name in "ab"] == [[], ["ben"]]
    path.unlink()
    assert accounts(grants("x509:/CN=b")) == []
    with pytest.raises(ConfigError, match="cannot read"):
        open_map(grid_mapfile=str(path))


@pytest.mark.parametrize(
    ("patterns", "claims", "expected"),
    [
        ({"email": "{user}@lab.org"}, {"email": "ann@lab.org"}, ["ann"]),
        ({"email": "{user}@lab.org"}, {"email": "ann@labxorg"}, []),
        ({"email": "{user}@lab.org"}, {"email": "ann@lab.org.evil"}, []),
        ({"email": "{user}@lab.org"}, {"email": "ann@lab.org\n"}, []),
        ({"name": "{user}"}, {"name": "../root"}, []),
        ({"name": "{user}"}, {"name": "-o"}, []),
        ({"name": "{user}"}, {}, []),
        ({"groups": "/hpc/{user}"}, {"groups": ["/staff", "/hpc/lab"]}, ["lab"]),
        ({"a.b": "{user}"}, {"a": {"b": ["ann"]}}, ["ann"]),
        ({"a.b": "{user}"}, {"a.b": "ann"}, ["ann"]),
        ({"a.b": "{user}"}, {"a": "ann"}, []),
        ({"n": "{user}", "email_verified": True}, {"n": "ann", "email_verified": True}, ["ann"]),
        ({"n": "{user}", "email_verified": True}, {"n": "ann", "email_verified": False}, []),
        ({"n": "{user}", "scope": "compute"}, {"n": "ann", "scope": "openid compute"}, ["ann"]),
    ],
)
def test_rules_on_claims(patterns, claims, expected):
    grants = open_map(rules=[{"identity": "campus:*", "claims": patterns, "accounts": ["{user}"]}])
    assert accounts(grants("campus:1", **claims)) == expected
    assert grants("elsewhere:1", **claims) == []


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ({"accounts": ["a"]}, "identity: is required"),
        ({"identity": "*", "accounts": ["{user}"]}, "{user} is in neither"),
        ({"identity": "{u}", "claims": {"a": "{u}"}}, "only once"),
        ({"identity": "*", "claims": {"a": ["x"]}}, "one pattern"),
        ({"identity": "*", "role": "amdin"}, "did you mean 'admin'"),
    ],
)
def test_a_mistake_in_a_rule_is_named(rule, said):
    with pytest.raises(ConfigError, match=r"plugins\.map\.rules\[0\]") as error:
        open_map(rules=[rule])
    assert said in str(error.value)
