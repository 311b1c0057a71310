"""A personal service keeps results, and its owner reaches them from a laptop."""

import json
from pathlib import Path

import pytest

from support import eventually, ssh


@pytest.mark.slurm  # for its namespaces
def test_leftovers_are_listed_fetched_and_removed(tmp_path):
    with ssh.site() as site:
        site.config.parent.mkdir()
        site.config.write_text("[jobs]\nkeep_for = 1\n")
        site.connect("--backend", "local")
        assert site.cli("submit", "--", "sh", "-c", "echo made >result").returncode == 0
        (left,) = eventually(lambda: json.loads(site.cli("leftovers", "--json").stdout))
        fetched = site.cli("files", "fetch", f"{left['path']}/work/result", cwd=tmp_path)
        assert (tmp_path / "result").read_text() == "made\n", fetched.stderr
        assert site.cli("leftovers", "--remove", "--all").returncode == 0
        assert not Path(left["path"]).exists()
