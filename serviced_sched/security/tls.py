"""TLS for the API, its client and the store. A peer's certificate is always verified."""

import logging
import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from serviced_sched.model.errors import BadInput

log = logging.getLogger(__name__)

# OpenSSL's X509_V_ERR_* numbers.
_OUT_OF_DATE = (9, 10)
_UNKNOWN_ISSUER = (2, 7, 18, 19, 20, 21)
_WRONG_NAME = (62, 64)

_MAX_PEM_BYTES = 1024**2


class KeyPair(NamedTuple):
    certificate: Path  # the file may also hold intermediate certificates, after this one
    key: Path


def client_context(ca_file: Path | None, own: KeyPair | None = None) -> ssl.SSLContext:
    """Returns a context that trusts only the CAs in the file or, with no file, the system's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_file:
        _load_certificates(context, ca_file)
    else:
        context.load_default_certs()
    if own:
        _load_pair(context, own)
    return context


def named_context(name: str, cas: str, own: KeyPair | None = None) -> ssl.SSLContext:
    """Returns a client context that asks for this name and verifies it, at any address.

    `cas` holds the trusted certificates, in PEM.
    """
    context = _NamedContext(ssl.PROTOCOL_TLS_CLIENT)
    context.name = name
    context.load_verify_locations(cadata=cas)
    if own:
        _load_pair(context, own)
    return context


class _NamedContext(ssl.SSLContext):
    """Libraries take the name from the URL, and each has a different way to change it, or none."""

    name: str

    def wrap_socket(self, sock: socket.socket, *_: Any, **options: Any) -> ssl.SSLSocket:
        options["server_hostname"] = self.name
        return super().wrap_socket(sock, **options)

    def wrap_bio(
        self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *_: Any, **__: Any
    ) -> ssl.SSLObject:
        return super().wrap_bio(incoming, outgoing, server_hostname=self.name)


def server_context(own: KeyPair, clients_ca_file: Path | None = None) -> ssl.SSLContext:
    """With a CA file, it asks each client for a certificate, and verifies any that it gets."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_pair(context, own)
    if clients_ca_file:
        _load_certificates(context, clients_ca_file)
        context.verify_mode = ssl.CERT_OPTIONAL
    return context


def _load_certificates(context: ssl.SSLContext, path: Path) -> None:
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise BadInput(f"{path}: {_explain_bad_pem(path, 'certificate')}") from None
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None


def _load_pair(context: ssl.SSLContext, own: KeyPair) -> None:
    """OpenSSL opens the certificate and then the key, so a renewal can come between the two."""
    while True:
        before = read_files(own)
        try:
            return _load_pair_once(context, own)
        except BadInput:
            if read_files(own) == before:
                raise


def _load_pair_once(context: ssl.SSLContext, own: KeyPair) -> None:
    def refuse_passphrase() -> NoReturn:  # OpenSSL would ask on the terminal
        raise BadInput(f"{own.key}: is encrypted; decrypt it with `openssl pkey -in OLD -out NEW`")

    # Load the certificate alone first, since an error in loading both does not name the file.
    _load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), own.certificate)
    try:
        context.load_cert_chain(*own, password=refuse_passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            problem = f"is not the key of {own.certificate}; give the pair that was made together"
        elif error.reason:
            problem = (
                f"cannot be used with {own.certificate}: {_format_reason(error)}; make a new pair"
            )
        else:
            problem = _explain_bad_pem(own.key, "private key")
        raise BadInput(f"{own.key}: {problem}") from None
    except OSError as error:
        raise BadInput(f"{own.key}: cannot be read: {error.strerror}") from None


def _explain_bad_pem(path: Path, kind: str) -> str:
    """Returns why a file is not a valid PEM file.

    OpenSSL gives the same error for the wrong file and for one that was damaged by pasting or
    joining.
    """
    with suppress(OSError):
        is_small = path.is_file() and path.stat().st_size <= _MAX_PEM_BYTES
        if is_small and f"{kind.upper()}-----".encode() in path.read_bytes():
            return (
                f"holds a {kind} whose text is damaged; copy it again whole, with no indentation, "
                "and with a line feed after each line, the END line too"
            )
    return (
        f"holds no {kind}; give a PEM file, with a BEGIN {kind.upper()} line, "
        "and neither DER, PKCS #12 nor UTF-16"
    )


def tls_error_behind(error: BaseException | None) -> ssl.SSLError | None:
    """Returns the TLS error that caused a library's exception, if either side refused."""
    transient = (ssl.SSLEOFError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    return error if isinstance(error, ssl.SSLError) and not isinstance(error, transient) else None


def peer_lacks_tls(error: ssl.SSLError) -> bool:
    """Returns whether a handshake failed because the other side does not speak TLS at all."""
    is_alert = "ALERT" in (error.reason or "")
    return not is_alert and not isinstance(error, ssl.SSLCertVerificationError)


def is_wrong_name(error: ssl.SSLError) -> bool:
    return isinstance(error, ssl.SSLCertVerificationError) and error.verify_code in _WRONG_NAME


def is_unknown_issuer(error: ssl.SSLError) -> bool:
    return isinstance(error, ssl.SSLCertVerificationError) and error.verify_code in _UNKNOWN_ISSUER


def explain_tls_error(error: ssl.SSLError, host: str, ca_setting: str) -> tuple[str, str]:
    """Returns why a handshake with `host` failed, as words to follow its name, and the fix."""
    if peer_lacks_tls(error):
        return (
            f"does not speak TLS ({_format_reason(error)})",
            "check the port, or turn TLS on there",
        )
    if not isinstance(error, ssl.SSLCertVerificationError):
        return f"refused the TLS handshake ({_format_reason(error)})", "see its log"
    if is_wrong_name(error):
        fix = f"use a name that the certificate lists, or issue one that lists {host}"
        return f"has a certificate that is not for {host}", fix
    if error.verify_code in _OUT_OF_DATE:
        fix = "renew it, or set this machine's clock"
        return f"has a certificate that is out of date ({error.verify_message})", fix
    if is_unknown_issuer(error):
        fix = f"give that CA's certificate in {ca_setting}"
        return f"has a certificate from an unknown CA ({error.verify_message})", fix
    return f"has a certificate that is not valid ({error.verify_message})", "issue a new one"


def _format_reason(error: ssl.SSLError) -> str:
    return (error.reason or "unknown error").replace("_", " ").lower()


def speaks_tls(host: str, port: int, timeout: float) -> bool:
    """Returns whether a port that closes plain connections speaks TLS.

    The probe trusts no CA, so it never completes a handshake.
    """
    try:
        with socket.create_connection((host, port), timeout) as connection:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.wrap_socket(connection, server_hostname=host).close()
    except OSError as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    return True


def renewing_context(pair: KeyPair) -> ssl.SSLContext:
    """Returns a server context that reloads the certificate when its files are replaced.

    The two files never change at the same moment, so each handshake uses the latest valid pair.
    """
    seen = read_files(pair)
    first = latest = server_context(pair)

    def choose(connection: ssl.SSLObject, *_: object) -> None:
        nonlocal seen, latest
        if (contents := read_files(pair)) != seen:
            seen = contents
            try:
                latest = server_context(pair)
                log.info("serving the new certificate in %s", pair.certificate)
            except BadInput as error:
                log.error("still serving the old certificate: %s", error)
        connection.context = latest

    first.sni_callback = choose  # called even if no name is sent
    return first


def read_files(paths: Iterable[Path]) -> list[bytes]:
    """Returns the contents, to tell whether they have changed, or nothing if one is unreadable."""
    with suppress(OSError):
        return [_read_start(path) for path in paths]
    return []


def _read_start(path: Path) -> bytes:
    if not path.is_file():  # A pipe can be read only once, and a device may never end.
        return b""
    with path.open("rb") as file:
        return file.read(_MAX_PEM_BYTES)
