"""The certificate that the gateway shows its clients."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from control_plane.errors import BadInput


@dataclass(frozen=True)
class ServerTls:
    certificate: Path
    key: Path

    def __post_init__(self) -> None:
        try:
            self.context()
        except ssl.SSLError as error:
            problem = (
                "they do not match" if "MISMATCH" in str(error) else "they are not PEM, or have a password"
            )
            raise BadInput(f"cannot use --tls-cert and --tls-key: {problem}") from None
        except OSError as error:
            raise BadInput(f"cannot read {self.certificate} or {self.key}: {error.strerror}") from None

    def context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        # With a password given, an encrypted key fails here instead of prompting.
        context.load_cert_chain(self.certificate, self.key, "")
        return context

    def grpc_credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([(self.key.read_bytes(), self.certificate.read_bytes())])
