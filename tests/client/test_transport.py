"""The client's connections."""

import http.client
import signal

import pytest


def test_ctrl_c_while_a_reply_is_closed_is_not_lost(service, monkeypatch):
    """It would be if the reply's finalizer closed it: Python drops what a finalizer raises."""

    def interrupted(_response):
        monkeypatch.undo()
        signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr(http.client.HTTPResponse, "close", interrupted)
    with pytest.raises(KeyboardInterrupt):
        [service.client.info() for _ in range(2)]
