"""Mutual TLS 1.3 under the federation's own authority, and finding out why a connection fails."""

import socket
import ssl

from fedids.federation.transports.flare.workspace import Address, Credentials

_PROBE_SECONDS = 10


def tls_context(credentials: Credentials, serving: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # FLARE compares the certificate's common name with the party's instead
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(credentials.root)
    context.load_cert_chain(credentials.certificate, credentials.key)
    return context


def obstacle(address: Address, credentials: Credentials) -> str | None:
    """Say what keeps a party from reaching its coordinator, and what to do.

    FLARE would silently dial again.
    """
    context = tls_context(credentials, serving=False)
    try:
        with socket.create_connection((address.host, address.port), _PROBE_SECONDS) as plain:
            context.wrap_socket(plain).close()
    except OSError as error:
        return explain(error)
    return None


def explain(error: Exception) -> str:
    if isinstance(error, socket.gaierror):
        return "its name is unknown here. Correct `address`, or the DNS."
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there. Start the coordinator, or correct `address`."
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not valid for this federation ({error.verify_message}). "
            "Check `address` and both clocks."
        )
    if isinstance(error, ssl.SSLError) or not isinstance(error, OSError):
        return "what listens there is not a fedids coordinator. Correct `address`."
    return f"{error.strerror or 'no answer'}. Check `address`, and that the firewalls let its port through."
