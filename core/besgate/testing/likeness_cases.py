"""The backend suite's cases for what makes a job like one of the scheduler's own command."""

from pathlib import Path

import pytest

from besgate.backend import Capability
from besgate.model import Surroundings, UnsupportedFeature
from besgate.model.surroundings import pack_variables
from besgate.process.login import Login
from besgate.testing.aids import Gate, sh
from besgate.testing.rig import Rig

_SECRET = "s3cret of the shell"


class LikenessCases:
    def test_surroundings(self, rig: Rig) -> None:
        variables = {"PATH": "/bin:/usr/bin", "KEY": _SECRET, "LINES_OF": "a\n'b'", "odd.name": "1"}
        # Were these to reach the job script, it would take them for its own.
        variables |= {rig.backend.id_variable or "ID": "0", "besgate_status": "7"}
        shell = Surroundings(
            account=Login.current().user,
            variables=pack_variables(variables),
            limits={"nofile": 123},
            umask=0o027,
        )
        script = 'printf "%s|" "$KEY" "$LINES_OF" "$(umask)" "$(ulimit -n)"'
        job = rig.run(sh(script, surroundings=shell))
        seen = rig.client.output(job.id).decode().split("|")
        assert job.outcome == "succeeded", job.reason
        if rig.forwards or not rig.backend.shares_files:
            assert (seen[0], "not your shell's" in " ".join(job.notices)) == ("", True)
            return rig.refused("way to pass on a shell's surroundings")
        assert seen == [_SECRET, "a\n'b'", "0027", "123", ""]
        directory = rig.handle(job).directory
        rig.until("its variables to be removed", lambda: not (directory / "environment").exists())
        files = (path for path in directory.iterdir() if path.is_file() and path.name != "stdout")
        assert [path for path in files if _SECRET.encode() in path.read_bytes()] == []
        return None

    def test_secret_variables(self, rig: Rig) -> None:
        wanted = sh('printf %s "$KEY" | tr a-z A-Z', secret_environment={"KEY": _SECRET})
        try:
            job = rig.run(wanted)
        except UnsupportedFeature:
            assert rig.forwards
            return rig.refused("way to keep a variable secret")
        assert rig.client.output(job.id).decode() == _SECRET.upper(), job.reason
        if not rig.forwards:
            directory = rig.handle(job).directory
            rig.until("its secrets to be removed", lambda: not (directory / "secrets").exists())
            files = filter(Path.is_file, directory.iterdir())
            assert [path for path in files if _SECRET.encode() in path.read_bytes()] == []
        return None

    def test_signal_for_the_script_alone(self, rig: Rig) -> None:
        first = "trap 'echo caught' USR1; trap 'exit 0' USR2; kill -s USR1 $PPID; sleep 1"
        job = rig.run(sh(f"{first}; kill -s USR2 $PPID; while :; do sleep 0.1; done"))
        assert (job.outcome, rig.client.output(job.id)) == ("succeeded", b"caught\n"), job.reason

    def test_own_indices(self, rig: Rig, tmp_path: Path) -> None:
        rig.needs(Capability.OWN_INDICES)
        name, indices = rig.backend.index_variable, [4, 7, 10, 13]
        gates = [Gate(tmp_path, str(index)) for index in indices]
        job = Gate(tmp_path, f"{{{name}}}").job(sweep={name: indices}, max_concurrent=2)
        sweep = rig.client.submit(job)
        rig.until("two members to start", lambda: sum(gate.starts for gate in gates) >= 2)
        members = [rig.reach(n, "Queued", "Held", "Executing") for n in sweep.member_ids]
        handles = list(map(rig.handle, members))
        assert [handle.index for handle in handles] == indices
        assert len({handle.submitted.tag for handle in handles}) == 1
        rig.run(sh("true"))  # by when a third would have started
        assert sum(gate.starts for gate in gates) == 2, "the scheduler does not throttle the array"
        for gate in gates:
            gate.open()
        assert rig.ended(sweep, rig.scheduler.patience).outcome == "succeeded"
        assert [gate.starts for gate in gates] == [1] * len(gates)

    def test_indices_that_no_scheduler_has(self, rig: Rig) -> None:
        rig.needs(Capability.OWN_INDICES)
        name, indices = rig.backend.index_variable, ["0", "1", "999999999"]
        job = sh(f'printf %s "${name}"', sweep={name: indices}, max_concurrent=2)
        sweep = rig.run(job, rig.scheduler.patience)
        assert [rig.client.output(member).decode() for member in sweep.member_ids] == indices
        assert sweep.outcome == "succeeded"

    def test_requeue_in_the_scheduler(self, rig: Rig) -> None:
        rig.needs(Capability.OWN_REQUEUE)
        job = rig.running("exit 3")
        rig.scheduler.requeue(job.native_id or "")
        rig.gate.wait_for_start(2, rig.scheduler.patience + rig.scheduler.overrun)
        rig.gate.open()
        ended = rig.ended(job)
        assert (ended.exit_code, ended.attempts, rig.gate.starts) == (3, 1, 2), ended.reason

    def test_last_messages_are_in_the_log(self, rig: Rig) -> None:
        job = rig.running()
        rig.scheduler.cancel(job.native_id or "")
        rig.ended(job)
        if rig.forwards or not (messages := rig.backend.last_messages(rig.handle(job))):
            pytest.skip("the scheduler writes nothing to the log of a job that is cancelled")
        assert rig.client.output(job.id, "stderr").decode().count(messages) == 1
