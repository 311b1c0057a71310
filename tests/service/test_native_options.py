"""Who may pass which native options, with a driver that stands for any scheduler's."""

from importlib.metadata import EntryPoint

import attrs
import pytest

from besgate import Job, Resources
from besgate.config import Config
from besgate.hookspecs import Identity, Translation, hookimpl
from besgate.model import Launch, Role, UnsupportedFeature
from besgate.process.login import Login
from besgate.service.access.callers import Caller
from besgate.service.submit.admission import Admission

TEMPLATE = """<JobDefinition xmlns="http://schemas.ggf.org/jsdl/2005/11/jsdl"><JobDescription>
<Application><ApplicationName>app</ApplicationName></Application>
</JobDescription></JobDefinition>"""


class OldDriver:
    @hookimpl
    def besgate_jsdl_filter(self, job):
        return Translation(options=job.native.get("local", {}), honoured={"native", "queue"})


class Driver:
    @hookimpl
    def besgate_jsdl_filter(self, job):
        native = job.native.get("local", {})
        translation = OldDriver().besgate_jsdl_filter(job)
        return attrs.evolve(translation, vetted=set(native), harmless=native.keys() & {"mail"})


class Limiting:
    @hookimpl
    def besgate_limits(self, job):
        return "the queue is small" if job.resources.queue == "small" else None

    @hookimpl
    def besgate_admit(self, job):
        native = {"local": {**job.native.get("local", {}), "ours": "1"}}
        return attrs.evolve(job, native=native)


class Silent:
    @hookimpl
    def besgate_launch(self, submitter):
        return Launch(sandbox=["/bin/false"]) if submitter.owner == "guest" else None


class Saying(Silent):
    @hookimpl
    def besgate_confines(self, submitter):
        return "you are a pupil" if submitter.owner == "pupil" else None


class Gating:
    @hookimpl
    def besgate_activation_filter(self):
        raise NotImplementedError


def admission_with(config, *plugins):
    """As if they were installed, which would take a service for each case."""
    hooks = config.open_hooks()
    for plugin in plugins:
        hooks.entries.append(
            entry := EntryPoint(type(plugin).__name__, __name__, "besgate.plugins")
        )
        hooks._add(entry, plugin)
    hooks._register()
    return Admission(config, hooks, lambda _: None)


def caller(name="unix:ann", account="ann", shell="/bin/sh", claims=(), role=Role.USER, **more):
    login = Login(account, "/home", shell, account)
    identity = Identity(name, claims=dict(claims))
    return Caller(name=name, role=role, identity=identity, accounts={account: login}, **more)


def admitted(admission: Admission, option, who=None, **fields):
    who, job = who or caller(), Job("true", native={"local": {option: "1"}}, **fields)
    return admission.admit(job, who.submitter, who.login)[0]


def refusal(admission, who=None, **fields):
    """Why an option that is not harmless is refused, if it is."""
    assert "mail" in admitted(admission, "mail", who, **fields).translation.options
    try:
        assert "big" in admitted(admission, "big", who, **fields).translation.options
    except UnsupportedFeature as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("who", "is_own"),
    [
        (caller(), True),
        (caller("ann"), True),
        (caller("lab:ann@example.org"), True),
        (caller("lab:8f3a", claims={"preferred_username": "ann"}), True),
        (caller("admin", role=Role.ADMIN), True),
        (caller("bob"), False),
        (caller("x509:/O=Lab/CN=Ann Smith", "pool01"), False),
        (caller(shell="/usr/sbin/nologin"), False),
        (caller(on_behalf_of="ann via portal"), False),
    ],
)
def test_only_harmless_options_pass_on_a_shared_account(who, is_own):
    cause = refusal(admission_with(Config(), Driver()), who)
    assert not cause if is_own else "your own shell account" in cause


def test_a_second_account_is_shared():
    ann = caller()
    ann = attrs.evolve(ann, accounts={**ann.accounts, **caller(account="lab").accounts})
    admission = admission_with(Config(), Driver())
    assert (refusal(admission, ann), "lab is not" in refusal(admission, ann, user="lab")) == (
        "",
        True,
    )


def test_a_limit_restricts_the_users_options_but_not_the_sites():
    admission, small = admission_with(Config(), Driver(), Limiting()), Resources(queue="small")
    assert not refusal(admission)
    assert "native: 'big' is not among" in refusal(admission, resources=small)

    def moved(option):
        job = attrs.evolve(admitted(admission, option).job, backend="local")
        return admission.readmit(job, small, caller().submitter, ()).translation.options

    assert moved("mail").keys() == {"mail", "ours"}
    with pytest.raises(UnsupportedFeature, match="the queue is small"):
        moved("big")


def test_a_template_restricts_the_jobs_that_use_it(tmp_path):
    (tmp_path / "app.jsdl").write_text(TEMPLATE)
    admission = admission_with(
        Config(plugins={"templates": {"directory": str(tmp_path)}}), Driver()
    )
    assert not refusal(admission)
    assert "uses a template" in refusal(admission, application="app")


def test_a_plugin_is_probed_unless_it_says_whom_it_confines():
    guest, pupil = caller("guest", "guest"), caller("pupil", "pupil")
    silent, saying = (admission_with(Config(), Driver(), each) for each in (Silent(), Saying()))
    assert ("sandbox" in refusal(silent, guest), refusal(silent, pupil)) == (True, "")
    assert ("a pupil" in refusal(saying, pupil), refusal(saying, guest)) == (True, "")


def test_an_activation_filter_that_does_not_say_limits_every_job():
    assert "decides when jobs may start" in refusal(admission_with(Config(), Driver(), Gating()))


def test_allow_native_decides_where_it_is_set():
    admission = admission_with(Config(backends={"local": {"allow_native": ["big"]}}), OldDriver())
    assert "big" in admitted(admission, "big", caller("bob")).translation.options
    with pytest.raises(UnsupportedFeature, match="allow_native: big"):
        admitted(admission, "mail")


def test_a_driver_that_vets_nothing_passes_options_only_in_ones_own_service():
    with pytest.raises(UnsupportedFeature, match="does not check what they do"):
        admitted(admission_with(Config(), OldDriver()), "mail")
    own = admission_with(Config(for_oneself=True), OldDriver())
    assert "big" in admitted(own, "big").translation.options
    with pytest.raises(UnsupportedFeature, match="own shell account"):
        admitted(own, "mail", caller("bob"))
