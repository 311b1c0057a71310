"""Secret variables in a sandbox, whose command line every user of the node can read."""

import psutil

from support import eventually, sh


def test_they_are_set_inside_and_are_on_no_command_line(service, installed):
    installed("bwrap")
    guest = service.client_for(service.add_user("guest-secrets"))
    job = guest.submit(sh('echo "$KEY"; sleep 60', secret_environment={"KEY": "hush-in-a-box"}))
    assert eventually(lambda: guest.output(job.id)) == b"hush-in-a-box\n"
    commands = [" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])]
    guest.cancel(job.id)
    assert any("bwrap" in command and "$KEY" in command for command in commands)
    assert not any("hush-in-a-box" in command for command in commands)
