"""What needs no service: signatures, the allow-list and the settings. Nothing is connected to."""

import subprocess
import sys
from pathlib import Path

import pytest

from besgate.config import Config
from besgate.model import BesgateError, ConfigError
from besgate_notify import BadSignature, verify
from besgate_notify.records import SubscriptionRecord
from besgate_notify.settings import NotifySettings

# Signed by the Standard Webhooks project's own Python library.
SECRET, BODY = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=", b'{"a": 1}'
SIGNED = {
    "Webhook-Id": "m-1",
    "Webhook-Timestamp": "1700000000",
    "Webhook-Signature": "v1,b2xkZXI= v1,5Zfxut+udcxnHXRGZAJ4HnKrOjqqe1n+nt7uWeCH1lw=",
}


def test_signatures_are_the_standards():
    assert verify(SECRET, SIGNED, BODY, tolerance=1e10) == {"a": 1}
    with pytest.raises(BadSignature, match="not within 300 s"):
        verify(SECRET, SIGNED, BODY)
    for secret, headers, body, cause in (
        (SECRET, SIGNED, b'{"a": 2}', "does not match"),
        (SECRET.replace("AAEC", "BAEC"), SIGNED, BODY, "does not match"),
        (SECRET, SIGNED | {"Webhook-Id": "m-2"}, BODY, "does not match"),
        (SECRET, SIGNED | {"Webhook-Signature": "v1,é"}, BODY, "does not match"),
        (SECRET, SIGNED | {"Webhook-Timestamp": "nan"}, BODY, "webhook-timestamp"),
        (SECRET, {}, BODY, "no webhook-id"),
    ):
        with pytest.raises(BadSignature, match=cause):
            verify(secret, headers, body, tolerance=1e10)


def test_the_allow_list(receiver):
    base, port = receiver.url, receiver.server_port
    settings = NotifySettings(allow=(f"{base}/in",))
    for url in (f"{base}/in", f"{base}/in/a%20b?to=/../x", f"HTTP://127.0.0.1:{port}/in/"):
        assert settings.destination(url).port == port
    steps_up = "..", "%2e%2E", ".%2e", "..;x", "%252e%252e", "..%2fout", "..%5cout", "..%20"
    for cause, urls in {
        "allow-list": [
            *(base, f"{base}/inner", f"{base}/out/in", f"{base}?/in", f"{base}//in"),
            *(f"https://127.0.0.1:{port}/in", "http://127.0.0.1/in", f"{base[:-1]}/in"),
            f"http://127.0.0.1.invalid:{port}/in",
        ],
        "dot segment": [f"{base}/in/{step}/out" for step in steps_up],
        "must be http": [
            *(f"{base}@127.0.0.1/in", f"http://me:secret@127.0.0.1:{port}/in", f"{base}/in#x"),
            *(
                f"{base}/in/\\..",
                f"{base}/in/\r\nX: y",
                f"{base}/in\n",
                f"{base}/in/é",
                "file:///in",
            ),
        ],
        "port": ["http://127.0.0.1:65536/in"],
        "longer": [f"{base}/in/{'a' * 2000}"],
    }.items():
        for url in urls:
            with pytest.raises(BesgateError, match=cause):
                settings.destination(url)
    with pytest.raises(BesgateError, match="allow-list"):
        NotifySettings().destination(f"{base}/in")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"allow": ["127.0.0.1"]}, r"allow\[0\]: the URL must be http"),
        ({"allow": ["http://127.0.0.1/?a"]}, "no query"),
        ({"ca": "absent.pem"}, "absent.pem gives no certificates"),
        ({"ca": "~/absent.pem"}, f"ca: {Path.home()}/absent.pem gives"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_bad_settings_are_named(table, cause):
    with pytest.raises(ConfigError, match=cause):
        Config(plugins={"notify": table}).open_hooks()


def test_the_command_loads_no_server_code():
    code = "import sys, besgate_notify.commands; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "besgate.client" in loaded
    assert not loaded & {"besgate.hookspecs", "lxml", "httpcore2"}


def test_a_record_keeps_the_keys_that_it_was_stored_with():
    stored = {
        "id": "1",
        "wish": {"owner": "ann", "url": "https://example.org/", "job": 7},
        **dict.fromkeys(("account", "service_url", "secret", "key"), "x"),
        **dict.fromkeys(("created_at", "expires_at", "cursor"), 0),
    }
    again = SubscriptionRecord.from_stored(stored).stored()
    assert again.keys() >= stored.keys()
    assert again["wish"].items() >= stored["wish"].items()
