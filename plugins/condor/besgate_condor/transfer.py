"""What HTCondor is told, and what a node does, where a pool shares no file system."""

import os

from besgate.backend import Submission

OUT_OF_REACH = r"the node cannot reach the job's directory through condor_chirp: .*"

# Chirp is served by the job's shadow, which runs as the user in the job's directory.
COURIER = """\
    usr=${_CONDOR_BIN:-/usr/bin}/..
    PATH=$usr/libexec/condor:$usr/libexec:$usr/lib/condor/libexec:$PATH
    case $1 in
    link) exec condor_chirp link -s "$2" "$3" ;;
    remove) exec condor_chirp remove "$2" ;;
    append) said=$(condor_chirp put -mode cwa -perm 600 - "$2" 2>&1) && exit ;;
    read)
        { said=$(LC_ALL=C condor_chirp fetch "$2" - 2>&1 >&3); } 3>&1 && exit
        case $said in
        *'getfile: No such file'* | *'Error: 2 ('*) exit 2 ;;
        *'File too large'*) exit 0 ;; # HTCondor 25 says so of an empty one, and none here is large
        esac
        ;;
    esac
    echo "the node cannot reach the job's directory through condor_chirp:" $said >&2
    exit 1"""

PACKING = rf"""courier() (
{COURIER}
)
inventory() {{ find "$@" -type f -printf '%i %s %C@ %p\0' | sort -z; }}
pack() {{
    mapfile -t outputs <outputs
    # One entry that HTCondor cannot read, or that is no plain file, would fail the whole transfer.
    find "${{outputs[@]}}" -type d ! -perm -u+rwx -exec chmod u+rwx {{}} \; \
        -o -type f ! -perm -u+r -exec chmod u+r {{}} \;
    # This runs outside any sandbox, so it follows no link out of the job's own files.
    find "${{outputs[@]}}" -type l -xtype f -print0 | while IFS= read -rd '' name; do
        target=$(realpath --relative-to=. "$name")
        grep -qxF -- "${{target%%/*}}" outputs && cp -L "$name" copy && mv -f copy "$name"
    done
    find "${{outputs[@]}}" ! -type f ! -type d -printf 'left on the node: %p\n' -delete
    # An input that has not changed is at home already.
    inventory "${{outputs[@]}}" | comm -z12 - .before | cut -zd' ' -f4- | xargs -0r rm -f
    # HTCondor cannot write over one that is read-only, as a sweep's shared uploads are.
    [[ $stopped ]] || while IFS= read -rd '' name; do
        [[ ! -e $name || $name == *$'\n'* ]] || courier remove "$name"
    done <.read-only
    for name in "${{outputs[@]}}"; do [[ ! -e $name ]] || mv "$name" results; done
}}
inventory * >.before
find . -type f ! -perm -u+w -printf '%P\0' >.read-only
mkdir results
trap '[[ ! -e outputs ]] || pack' EXIT

"""
"""The start of the wrapper. A copy of a job that has lost the claim sends nothing back."""


def commands(submission: Submission, output: str) -> dict[str, str]:
    """Paths are relative, as a comma in one would split a list."""
    # Members have their directories beside their array's.
    own = f"../{submission.handle.directory.name}/" if submission.array_size else ""
    return {
        "should_transfer_files": "yes",
        "when_to_transfer_output": "on_exit",
        "transfer_executable": "true",
        "initialdir": "$(besgate_home)",
        "transfer_input_files": ", ".join((own + submission.script.name, *submission.inputs)),
        "transfer_output_files": "results/",
        "output": own + output,
        "error": own + output,
        "want_io_proxy": "true",
    }


def queue(submission: Submission) -> str:
    homes = (os.path.relpath(home, submission.handle.directory) for home in submission.homes)
    return "\n".join(("queue besgate_home from (", *homes, ")"))
