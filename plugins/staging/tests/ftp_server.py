"""python ftp_server.py PORT DIRECTORY PASSWORD CERTIFICATE"""

import logging
import sys

from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.filesystems import AbstractedFS
from pyftpdlib.handlers import FTPHandler, TLS_FTPHandler
from pyftpdlib.servers import FTPServer


class Boastful(AbstractedFS):
    def getsize(self, path):
        return 1000 if path.endswith("/short") else super().getsize(path)


port, directory, password, certificate = sys.argv[1:]
logging.basicConfig(level=logging.CRITICAL)
handler = TLS_FTPHandler if certificate else FTPHandler
handler.certfile, handler.tls_control_required, handler.tls_data_required = certificate, True, True
handler.authorizer, handler.auth_failed_timeout = DummyAuthorizer(), 0.01
handler.authorizer.add_user("alice", password, directory, perm="elradfmwM")
handler.abstracted_fs = Boastful
FTPServer(("127.0.0.1", int(port)), handler).serve_forever()
